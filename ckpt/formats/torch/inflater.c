#include "ckpt/formats/torch/inflater.h"

#include <zlib.h>

#include "core/memory.h"
#include "core/numbers.h"

#define N_CURSORS 8
#define BUFFER_NBYTES (32 * CZ_KIB)

typedef struct inflate_cursor {
    z_stream stream;
    size_t record_offset; /* Tells records apart. 0 if the cursor is in none. */
    size_t n_fed;
    size_t position;
    uint64_t last_use;
    unsigned char input[BUFFER_NBYTES];
} inflate_cursor;

struct cz_inflater {
    inflate_cursor *cursors[N_CURSORS];
    uint64_t n_uses;
    unsigned char skipped[BUFFER_NBYTES];
};

void cz_inflater_free(cz_inflater *inflater)
{
    for (size_t i = 0; inflater && i < N_CURSORS && inflater->cursors[i]; i++) {
        inflateEnd(&inflater->cursors[i]->stream);
        free(inflater->cursors[i]);
    }
    free(inflater);
}

static cz_status out_of_memory(cz_error *err)
{
    return cz_fail(err, CZ_ERR_MEMORY, "out of memory while inflating; free some memory");
}

/* The cursor that is nearest before `offset`, or NULL. */
static inflate_cursor *find_cursor(cz_inflater *inflater, const cz_storage_record *record,
                                   size_t offset)
{
    inflate_cursor *best = NULL;
    for (size_t i = 0; i < N_CURSORS && inflater->cursors[i]; i++) {
        inflate_cursor *at = inflater->cursors[i];
        if (at->record_offset == record->offset && at->position <= offset &&
            (!best || at->position > best->position))
            best = at;
    }
    return best;
}

/* Puts a new cursor, or else the one that has rested longest, at the start of a record. */
static cz_status start_cursor(cz_inflater *inflater, const cz_storage_record *record,
                              inflate_cursor **out, cz_error *err)
{
    inflate_cursor **slot = &inflater->cursors[0];
    for (size_t i = 1; i < N_CURSORS && *slot; i++) {
        if (!inflater->cursors[i] || inflater->cursors[i]->last_use < (*slot)->last_use)
            slot = &inflater->cursors[i];
    }
    if (!*slot) {
        inflate_cursor *added = NULL;
        CZ_TRY(CZ_NEW(added, 1, err));
        if (inflateInit2(&added->stream, -MAX_WBITS) != Z_OK) {
            free(added);
            return out_of_memory(err);
        }
        *slot = added;
    }
    inflate_cursor *at = *slot;
    inflateReset(&at->stream);
    at->stream.avail_in = 0;
    at->record_offset = record->offset;
    at->n_fed = 0;
    at->position = 0;
    *out = at;
    return CZ_OK;
}

static cz_status advance(inflate_cursor *at, cz_file *file, const cz_storage_record *record,
                         unsigned char *dst, size_t nbytes, cz_error *err)
{
    z_stream *stream = &at->stream;
    for (size_t done = 0; done < nbytes;) {
        if (stream->avail_in == 0) {
            const size_t n_read = cz_min(BUFFER_NBYTES, record->packed_nbytes - at->n_fed);
            CZ_TRY(cz_file_read(file, record->offset + at->n_fed, at->input, n_read, err));
            at->n_fed += n_read;
            stream->next_in = at->input;
            stream->avail_in = (uInt)n_read;
        }
        stream->next_out = dst + done;
        stream->avail_out = (uInt)cz_min(nbytes - done, CZ_GIB);
        const int code = inflate(stream, Z_NO_FLUSH);
        done = (size_t)(stream->next_out - dst);
        if (code == Z_MEM_ERROR)
            return out_of_memory(err);
        if (code != Z_OK && !(code == Z_STREAM_END && done == nbytes))
            return cz_fail(
                err, CZ_ERR_FORMAT,
                "%s is damaged: the data from byte %zu cannot be inflated" CZ_TORCH_DAMAGED,
                cz_file_path(file), record->offset);
    }
    at->position += nbytes;
    return CZ_OK;
}

cz_status cz_inflate(cz_inflater **inflater, cz_file *file, const cz_storage_record *record,
                     size_t offset, void *dst, size_t nbytes, cz_error *err)
{
    if (!*inflater)
        CZ_TRY(CZ_NEW(*inflater, 1, err));
    inflate_cursor *at = find_cursor(*inflater, record, offset);
    if (!at)
        CZ_TRY(start_cursor(*inflater, record, &at, err));
    at->last_use = ++(*inflater)->n_uses;

    cz_status status = CZ_OK;
    while (status == CZ_OK && at->position < offset) {
        const size_t n_skipped = cz_min(BUFFER_NBYTES, offset - at->position);
        status = advance(at, file, record, (*inflater)->skipped, n_skipped, err);
    }
    if (status == CZ_OK)
        status = advance(at, file, record, dst, nbytes, err);
    if (status != CZ_OK)
        at->record_offset = 0;
    return status;
}
