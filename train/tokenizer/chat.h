/* Conversations as the ids that apply_chat_template() gives, for the templates that czero knows.
 *
 * What only transformers can render gives CZ_ERR_UNSUPPORTED, with a message that just names it,
 * such as `the role "tool"`. */
#ifndef CZ_TRAIN_TOKENIZER_CHAT_H
#define CZ_TRAIN_TOKENIZER_CHAT_H

#include "train/tokenizer/chat_template.h"
#include "train/tokenizer/tokenizer.h"

#define CZ_CHAT_TEMPLATE_FILE "chat_template.jinja"

typedef struct cz_chat cz_chat;

/* Reads a template's file as Python does. The caller frees `jinja`, also after a failure. */
cz_status cz_chat_read_template(const char *path, cz_string *jinja, cz_error *err);
/* The same for the template among a tokenizer's files. If there is none, its `data` stays NULL. */
cz_status cz_chat_find_template(cz_repo *repo, cz_string *jinja, cz_error *err);

/* Takes `jinja`, or if that is NULL the template beside the tokenizer, which must outlive the chat.
 * A missing one is an error. */
cz_status cz_chat_open(cz_tokenizer *tokenizer, const char *jinja, cz_chat **out, cz_error *err);
void cz_chat_close(cz_chat *chat); /* Accepts NULL. */

/* The same with a known template of the caller's, which is copied. */
cz_status cz_chat_open_as(cz_tokenizer *tokenizer, const cz_chat_template *known, cz_chat **out,
                          cz_error *err);

int32_t cz_chat_end_id(const cz_chat *chat); /* The token that ends a turn. */

typedef struct cz_message {
    const char *role;
    const char *content;
} cz_message;

typedef struct cz_conversation {
    const cz_message *messages;
    size_t n_messages;
    const bool *is_learnt; /* For each message. NULL: the assistant's turns are. */
    /* Then a turn is learnt with its header and all that the template adds, except what a prompt
     * of the first `n_prompt_messages` would hold before the model writes. */
    bool learns_whole_turns;
    size_t n_prompt_messages;
} cz_conversation;

/* Encodes the conversations on all of the rank's threads, and replaces the two lists of each. A
 * label is its token in the turns that are learnt, up to and with the token that ends each, and
 * elsewhere CZ_NO_TOKEN. Roles other than system, user and assistant are refused. After a failure,
 * `*failed` is the conversation that was refused, or `count` if that is not known. */
cz_status cz_chat_encode_each(cz_chat *chat, const cz_conversation *conversations, size_t count,
                              cz_token_list *tokens, cz_token_list *labels, size_t *failed,
                              cz_error *err);

#endif
