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

typedef struct cz_conversation {
    const cz_message *messages;
    size_t n_messages;
    const bool *is_learnt; /* For each message. NULL: the assistant's turns are. */
} cz_conversation;

/* Encodes the conversations on all of the rank's threads, and replaces the two lists of each. A
 * label is its token in the assistant's turns, up to and with the token that ends each turn, and
 * elsewhere CZ_NO_TOKEN. Roles other than system, user and assistant are refused. After a failure,
 * `*failed` is the conversation that was refused, or `count` if that is not known. */
cz_status cz_chat_encode_each(cz_chat *chat, const cz_conversation *conversations, size_t count,
                              cz_token_list *tokens, cz_token_list *labels, size_t *failed,
                              cz_error *err);

#endif
