#include "train/output/token_rows.h"

#include <stdlib.h>

#include "core/files.h"
#include "core/numbers.h"

#define PIECE_NBYTES CZ_MIB

/* Each comes after a comma. printf would take longer than tokenizing does. */
static cz_status append_ids(cz_string *text, const int32_t *ids, size_t count, cz_error *err)
{
    for (size_t i = 0; i < count; i++) {
        char spelling[16];
        char *const end = spelling + sizeof spelling;
        char *at = end;
        int32_t rest = ids[i] == CZ_NO_TARGET ? 100 : ids[i];
        do {
            *--at = (char)('0' + rest % 10);
            rest /= 10;
        } while (rest > 0);
        if (ids[i] == CZ_NO_TARGET)
            *--at = '-';
        *--at = ',';
        CZ_TRY(cz_string_append(text, at, (size_t)(end - at), err));
    }
    return CZ_OK;
}

/* A token's label is the target of the token before it. */
static cz_status append_rows(cz_string *text, const cz_batch *batch, cz_error *err)
{
    for (size_t r = 0; r < batch->n_rows; r++) {
        const size_t start = batch->row_starts[r];
        const size_t n_later = batch->row_starts[r + 1] - start - 1;
        CZ_TRY(cz_string_format(text, err, "{\"input_ids\":[%d", batch->tokens[start]));
        CZ_TRY(append_ids(text, batch->tokens + start + 1, n_later, err));
        CZ_TRY(cz_string_format(text, err, "],\"labels\":[-100"));
        CZ_TRY(append_ids(text, batch->targets + start, n_later, err));
        CZ_TRY(cz_string_format(text, err, "]}\n"));
    }
    return CZ_OK;
}

cz_status cz_write_token_rows(const cz_dataset *dataset, const char *path, cz_error *err)
{
    const cz_dataset_info *info = cz_dataset_describe(dataset);
    cz_batch batch = {0};
    cz_string text = {0};
    cz_file *file = NULL;
    size_t offset = 0;
    cz_status status;

    CZ_TRY_CLEANUP(cz_batch_init(&batch, 1, info->max_row_tokens, err));
    CZ_TRY_CLEANUP(cz_file_replace(cz_system_fs(), path, &file, err));
    for (size_t i = 0; i < info->n_rows; i++) {
        cz_dataset_fill(dataset, (cz_row_range){.begin = i, .end = i + 1}, &batch);
        CZ_TRY_CLEANUP(append_rows(&text, &batch, err));
        if (text.length >= PIECE_NBYTES || i + 1 == info->n_rows) {
            CZ_TRY_CLEANUP(cz_file_write(file, offset, text.data, text.length, err));
            offset += text.length;
            text.length = 0;
        }
    }
    status = cz_file_commit(file, true, err);

cleanup:
    cz_file_close(file);
    free(text.data);
    cz_batch_clear(&batch);
    return status;
}
