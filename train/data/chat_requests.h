/* Chats as transformers is to get them, where czero cannot render them itself. The row's reader has
 * settled their turns and what is learnt. All else in the row goes along as it was written. */
#ifndef CZ_TRAIN_DATA_CHAT_REQUESTS_H
#define CZ_TRAIN_DATA_CHAT_REQUESTS_H

#include "train/data/loader.h"
#include "train/tokenizer/chat.h"

/* Whether a message has content in parts, or tool calls. Its "content" then need be no string. */
bool cz_is_rich_message(const cJSON *message);

typedef struct cz_chat_extras {
    cJSON *json;   /* The caller deletes it. NULL if roles and contents are all that the row has. */
    size_t nbytes; /* Of the text in that. */
    const char *need; /* What of it no known template renders, or NULL. */
} cz_chat_extras;

/* For the row that the loader has just read. */
cz_status cz_chat_extras_read(const cz_loader *l, const cJSON *row, cz_chat_extras *out,
                              cz_error *err);

/* Appends an object, which borrows the chat's texts, to a list. Returns the list, or deletes it and
 * returns NULL if memory runs out. Accepts NULL. */
cJSON *cz_chat_request_add(cJSON *requests, const cz_conversation *chat,
                           const cz_chat_extras *extras);

/* Deletes the list, and leaves its text for cz_prepared_chats_encode() in `*out`, to be freed. */
cz_status cz_chat_requests_print(cJSON *requests, char **out, cz_error *err);

#endif
