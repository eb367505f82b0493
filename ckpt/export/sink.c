#include "ckpt/export/sink.h"

#include <math.h>

#include "core/crc.h"
#include "core/dtype.h"

/* Of a conversion, which is checked while it is in the L1 cache. */
#define BLOCK_NUMEL 4096
/* The disk is handed runs of at least this size. */
#define WRITEBACK_NBYTES (8 * CZ_MIB)

typedef struct cz_extent extent;

/* Pieces that follow each other both in memory and in a file, and so take one write. */
typedef struct run {
    extent to;
    const char *data;
} run;

static size_t count_half_infinities(const uint16_t *values, uint16_t infinity, size_t numel)
{
    uint16_t count = 0; /* As narrow as the values, which suits vectors, and enough for a block. */
    for (size_t i = 0; i < numel; i++)
        count = (uint16_t)(count + ((values[i] & 0x7fff) == infinity));
    return count;
}

static size_t count_infinities(const void *values, cz_dtype dtype, size_t numel)
{
    if (dtype == CZ_BF16 || dtype == CZ_FP16)
        return count_half_infinities(values, dtype == CZ_BF16 ? 0x7f80 : 0x7c00, numel);
    const float *floats = values;
    const double *doubles = values;
    size_t count = 0;
    for (size_t i = 0; i < numel; i++)
        count += (dtype == CZ_FP32 ? isinf(floats[i]) : isinf(doubles[i])) != 0;
    return count;
}

/* Returns how many finite values became infinite. */
static size_t convert(void *dst, cz_dtype to, const void *src, cz_dtype from, size_t numel)
{
    const bool can_overflow = cz_dtype_nbytes(to) <= cz_dtype_nbytes(from);
    size_t n_overflows = 0;
    for (size_t begin = 0; begin < numel; begin += BLOCK_NUMEL) {
        const size_t count = cz_min(BLOCK_NUMEL, numel - begin);
        const void *before = cz_element(src, from, begin);
        void *after = cz_element(dst, to, begin);
        cz_convert(after, to, before, from, count);
        const size_t n_infinite = can_overflow ? count_infinities(after, to, count) : 0;
        if (n_infinite > 0)
            n_overflows += n_infinite - count_infinities(before, from, count);
    }
    return n_overflows;
}

static void add_to_crc(cz_out_tensor *tensor, size_t offset, const void *data, size_t nbytes)
{
    const size_t following_nbytes = tensor->nbytes - offset - nbytes;
    tensor->crc ^= cz_crc32_part(cz_crc32(0, data, nbytes), following_nbytes);
}

/* Parks the file that was opened longest ago, if this one is not open yet. */
static cz_status make_room_for(cz_sink *sink, cz_file *file, cz_error *err)
{
    for (size_t i = 0; i < CZ_SINK_MAX_OPEN_FILES; i++) {
        if (sink->open_files[i] == file)
            return CZ_OK;
    }
    cz_file **slot = &sink->open_files[sink->n_opened++ % CZ_SINK_MAX_OPEN_FILES];
    if (*slot)
        CZ_TRY(cz_file_park_draft(*slot, err));
    *slot = file;
    return CZ_OK;
}

static bool follows(const extent *next, const extent *first)
{
    return next->file == first->file && next->offset == first->offset + first->nbytes;
}

/* Small runs are left to the final sync, since their pages will be written to again. */
static void start_writeback(cz_sink *sink, const extent *written)
{
    extent *unsynced = &sink->unsynced;
    const bool continues = follows(written, unsynced);
    if (continues)
        unsynced->nbytes += written->nbytes;
    if (unsynced->nbytes >= (continues ? WRITEBACK_NBYTES : CZ_EXPORT_BATCH_NBYTES)) {
        cz_file_start_sync(unsynced->file, unsynced->offset, unsynced->nbytes);
        unsynced->offset += unsynced->nbytes;
        unsynced->nbytes = 0;
    }
    if (!continues)
        *unsynced = *written;
}

static cz_status write_run(cz_sink *sink, const run *r, cz_error *err)
{
    if (r->to.nbytes == 0)
        return CZ_OK;
    CZ_TRY(make_room_for(sink, r->to.file, err));
    CZ_TRY(cz_file_write(r->to.file, r->to.offset, r->data, r->to.nbytes, err));
    if (sink->will_sync)
        start_writeback(sink, &r->to);
    return CZ_OK;
}

static cz_status extend_run(cz_sink *sink, run *pending, const run *next, cz_error *err)
{
    if (follows(&next->to, &pending->to) && next->data == pending->data + pending->to.nbytes) {
        pending->to.nbytes += next->to.nbytes;
        return CZ_OK;
    }
    CZ_TRY(write_run(sink, pending, err));
    *pending = *next;
    return CZ_OK;
}

/* The piece in its output type. If that takes room in `converted`, it is added to `*used_nbytes`.
 */
static const char *encode(cz_sink *sink, const cz_export_batch_piece *piece, size_t *used_nbytes)
{
    cz_out_tensor *tensor = piece->tensor;
    if (tensor->dtype == tensor->entry->dtype)
        return piece->data;
    const size_t width = cz_dtype_nbytes(tensor->dtype);
    const size_t start = cz_round_up(*used_nbytes, width);
    *used_nbytes = start + piece->numel * width;
    const size_t n_overflows = convert(sink->converted + start, tensor->dtype, piece->data,
                                       tensor->entry->dtype, piece->numel);
    sink->n_overflows += n_overflows;
    tensor->has_overflowed |= n_overflows > 0;
    return sink->converted + start;
}

cz_status cz_sink_write(cz_sink *sink, const cz_export_batch *batch, cz_error *err)
{
    run pending = {0};
    size_t converted_nbytes = 0;
    for (size_t i = 0; i < batch->n_pieces; i++) {
        const cz_export_batch_piece *piece = &batch->pieces[i];
        const size_t width = cz_dtype_nbytes(piece->tensor->dtype);
        const size_t offset = piece->begin * width;
        const size_t nbytes = piece->numel * width;
        const char *data = encode(sink, piece, &converted_nbytes);
        if (sink->plan->format->needs_crcs)
            add_to_crc(piece->tensor, offset, data, nbytes);
        for (const cz_out_tensor *copy = piece->tensor; copy; copy = copy->next_copy) {
            cz_file *file = sink->plan->files[copy->file_index].file;
            const run next = {{file, copy->offset + offset, nbytes}, data};
            CZ_TRY(extend_run(sink, &pending, &next, err));
        }
    }
    return write_run(sink, &pending, err);
}
