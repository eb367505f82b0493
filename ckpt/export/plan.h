/* What an export writes: which tensors, as which type, into which file and where in it. */
#ifndef CZ_CKPT_EXPORT_PLAN_H
#define CZ_CKPT_EXPORT_PLAN_H

#include "ckpt/table/table.h"
#include "core/files.h"

typedef struct cz_out_tensor {
    const cz_entry *entry;
    const struct cz_out_tensor *same_as; /* NULL, or an earlier tensor whose bytes this one uses. */
    struct cz_out_tensor *next_copy;     /* A tied one that needs the same bytes again. */
    size_t file_index;
    size_t offset; /* Of its data in the file. The format sets it. */
    size_t nbytes;
    cz_dtype dtype;
    uint32_t crc; /* Of its data, if the format needs it. */
    bool has_overflowed;
} cz_out_tensor;

typedef struct cz_out_file {
    cz_file *file;
    cz_out_tensor *tensors; /* In the table's order. */
    size_t n_tensors;
} cz_out_file;

/* A format writes everything but the tensors' data. */
typedef struct cz_out_format {
    bool shares_ties;
    bool needs_crcs;
    size_t tensor_overhead_nbytes; /* About what a tensor takes beside its name and data. */
    /* Sets the offset of each tensor that has bytes of its own, and grows the file to its whole
     * size. */
    cz_status (*lay_out)(cz_out_file *out, cz_error *err);
    /* Optional. Runs once the data is written. */
    cz_status (*finish)(cz_out_file *out, cz_error *err);
} cz_out_format;

extern const cz_out_format cz_out_safetensors;
extern const cz_out_format cz_out_torch;
extern const cz_out_format cz_out_hdf5;

typedef struct cz_out_plan {
    cz_table *table;
    const cz_out_format *format;
    cz_out_tensor *tensors; /* File by file. */
    size_t n_tensors;
    cz_out_tensor **by_entry; /* NULL for an entry that is not written. */
    cz_out_file *files;       /* At least one. */
    size_t n_files;
    size_t read_nbytes;   /* Of the data, with ties counted once. */
    size_t data_nbytes;   /* Of the data, as stored. */
    size_t header_nbytes; /* An estimate of all else in the files. */
} cz_out_plan;

/* Leaves the files and the offsets to be filled in. Clear the plan also after a failure. */
cz_status cz_out_plan_make(cz_table *table, const cz_out_format *format,
                           const cz_export_options *options, cz_out_plan *plan, cz_error *err);
/* Closes the files too. */
void cz_out_plan_clear(cz_out_plan *plan);

#endif
