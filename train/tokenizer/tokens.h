/* Lists of token ids. */
#ifndef CZ_TRAIN_TOKENIZER_TOKENS_H
#define CZ_TRAIN_TOKENIZER_TOKENS_H

#include "core/error.h"

#define CZ_NO_TOKEN (-1)

/* A list that grows. Start it zeroed and free `ids`. */
typedef struct cz_token_list {
    int32_t *ids;
    size_t count;
    size_t capacity;
} cz_token_list;

cz_status cz_token_list_append(cz_token_list *tokens, const int32_t *ids, size_t count,
                               cz_error *err);

#endif
