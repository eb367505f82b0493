/* Conversations as the ids that apply_chat_template() gives, for the templates that czero knows. */
#ifndef CZ_TRAIN_TOKENIZER_CHAT_H
#define CZ_TRAIN_TOKENIZER_CHAT_H

#include "train/tokenizer/chat_template.h"
#include "train/tokenizer/tokenizer.h"

typedef struct cz_chat cz_chat;

/* Reads the template beside the tokenizer, which must outlive the chat. A missing or unknown one is
 * refused, with the lines of Python that tokenize the rows instead. */
cz_status cz_chat_open(cz_tokenizer *tokenizer, cz_chat **out, cz_error *err);
void cz_chat_close(cz_chat *chat); /* Accepts NULL. */

/* The same with a known template of the caller's, which is copied. */
cz_status cz_chat_open_as(cz_tokenizer *tokenizer, const cz_chat_template *known, cz_chat **out,
                          cz_error *err);

/* Fails with `cause`, such as "the row has tools", and those lines of Python. */
cz_status cz_chat_refuse(const char *cause, cz_error *err);

typedef struct cz_message {
    const char *role;
    const char *content;
} cz_message;

/* Replaces both lists. A label is its token in the assistant's turns, up to and with the token that
 * ends each, and elsewhere CZ_NO_TOKEN. Roles other than system, user and assistant are refused.
 * Threads may share a chat as far as they may share its tokenizer. */
cz_status cz_chat_encode(cz_chat *chat, const cz_message *messages, size_t n_messages,
                         cz_token_list *tokens, cz_token_list *labels, cz_error *err);

typedef struct cz_conversation {
    const cz_message *messages;
    size_t n_messages;
    const bool *is_learnt; /* For each message. NULL: the assistant's turns are. */
} cz_conversation;

/* The same for many, each into its own two lists, on all of the rank's threads. After a failure,
 * `*failed` is the one that was refused, or `count` if it is not known. */
cz_status cz_chat_encode_each(cz_chat *chat, const cz_conversation *conversations, size_t count,
                              cz_token_list *tokens, cz_token_list *labels, size_t *failed,
                              cz_error *err);

#endif
