/* Chats that czero cannot render, tokenized by transformers a batch at a time.
 *
 * Each batch is kept, under a hash of its chats, the template and the tokenizer's files, and Python
 * starts only when one is missing. The process that starts it holds a lock, and others with
 * the same data take its batches as they appear. */
#ifndef CZ_TRAIN_PREPARE_CHATS_H
#define CZ_TRAIN_PREPARE_CHATS_H

#include "core/text.h"
#include "train/log.h"
#include "train/tokenizer/tokenizer.h"

typedef struct cz_prepared_chats cz_prepared_chats;

/* `repo` has the tokenizer, whose template `jinja` replaces unless it is NULL. `need` is why czero
 * cannot do the work, as cz_python_start() takes it. All but `need` are borrowed. */
cz_status cz_prepared_chats_open(cz_repo *repo, const char *jinja, const char *need,
                                 const cz_log *log, cz_prepared_chats **out, cz_error *err);
void cz_prepared_chats_close(cz_prepared_chats *chats); /* Accepts NULL. */

typedef struct cz_chat_batch {
    const char *json; /* A list of `count` objects, from cz_chat_requests_print(). */
    size_t count;
    cz_token_list *tokens; /* These two as cz_chat_encode_each() replaces them. */
    cz_token_list *labels;
    int32_t stop_id; /* Gets the token that ends an answer, if there is one. */
    size_t failed;   /* Gets the chat that was refused, or `count` if that is not known. */
} cz_chat_batch;

cz_status cz_prepared_chats_encode(cz_prepared_chats *chats, cz_chat_batch *batch, cz_error *err);

#endif
