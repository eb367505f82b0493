#include "train/tokenizer/tokens.h"

#include "core/memory.h"

cz_status cz_token_list_append(cz_token_list *tokens, const int32_t *ids, size_t count,
                               cz_error *err)
{
    if (tokens->count + count > tokens->capacity)
        CZ_TRY(CZ_RESERVE(tokens->ids, tokens->capacity, tokens->count + count, err));
    for (size_t i = 0; i < count; i++)
        tokens->ids[tokens->count++] = ids[i];
    return CZ_OK;
}
