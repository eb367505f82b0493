#include "train/model/sample.h"

#include "core/dtype.h"
#include "core/error.h"
#include "core/numbers.h"

#define N_PIECES 16
#define PIECE_NUMEL (CZ_SAMPLE_NUMEL / N_PIECES)

cz_status cz_sample_read(cz_table *table, const cz_entry *entry, cz_dtype dtype, cz_sample *out,
                         cz_error *err)
{
    const size_t numel = cz_shape_numel(&entry->shape);
    out->numel = cz_min(numel, CZ_SAMPLE_NUMEL);
    const size_t n_skipped = numel - out->numel;
    for (size_t done = 0; done < out->numel; done += PIECE_NUMEL) {
        const size_t begin = done + n_skipped * (done / PIECE_NUMEL) / (N_PIECES - 1);
        const size_t count = cz_min(PIECE_NUMEL, out->numel - done);
        float piece[PIECE_NUMEL];
        CZ_TRY(cz_table_read(table, entry, begin, count, dtype, piece, err));
        cz_convert(out->values + done, CZ_FP32, piece, dtype, count);
    }
    return CZ_OK;
}
