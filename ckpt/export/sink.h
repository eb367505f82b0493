/* The writing half of an export: converts pieces of tensors, sums them and puts them in place. */
#ifndef CZ_CKPT_EXPORT_SINK_H
#define CZ_CKPT_EXPORT_SINK_H

#include "ckpt/export/plan.h"
#include "core/numbers.h"

/* A batch stays in the cache between its reading and its writing. */
#define CZ_EXPORT_BATCH_NBYTES (512 * CZ_KIB)
#define CZ_EXPORT_BATCH_MAX_PIECES 1024

#define CZ_SINK_MAX_OPEN_FILES 4

typedef struct cz_export_batch_piece {
    cz_out_tensor *tensor;
    size_t begin;
    size_t numel;
    const void *data; /* In the type of the tensor's entry. */
} cz_export_batch_piece;

typedef struct cz_export_batch {
    cz_export_batch_piece pieces[CZ_EXPORT_BATCH_MAX_PIECES];
    size_t n_pieces;
    /* At most CZ_EXPORT_BATCH_NBYTES: each piece aligned, in the wider of its two types. */
    size_t nbytes;
    _Alignas(64) char data[CZ_EXPORT_BATCH_NBYTES];
} cz_export_batch;

/* Start it zeroed but for the first two fields. Of several files, none may be open. */
typedef struct cz_sink {
    const cz_out_plan *plan;
    bool will_sync;
    size_t n_overflows;

    cz_file *open_files[CZ_SINK_MAX_OPEN_FILES];
    size_t n_opened;
    struct cz_extent {
        cz_file *file;
        size_t offset;
        size_t nbytes;
    } unsynced; /* The latest run of writes that the disk was not told of. */
    _Alignas(64) char converted[CZ_EXPORT_BATCH_NBYTES];
} cz_sink;

cz_status cz_sink_write(cz_sink *sink, const cz_export_batch *batch, cz_error *err);

#endif
