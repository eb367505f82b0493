/* Writing a table's weights as a file or a model folder, in bounded memory. */
#ifndef CZ_CKPT_EXPORT_EXPORT_H
#define CZ_CKPT_EXPORT_EXPORT_H

#include <czero/ckpt.h>
#include <signal.h>

#include "ckpt/table/table.h"
#include "core/fs.h"

/* Whether the path ends as one of the single files does. Any other is a folder. */
bool cz_export_is_file(const char *path);

/* What cz_export_options does not say. Zero gives the defaults. */
typedef struct cz_export_extras {
    /* A folder's weights go by PEFT's names, adapter_model.*, and are never cut into shards. */
    bool is_adapter;
    /* Fail if narrowing makes a parameter infinite. A buffer may be a mask, which stays one. */
    bool refuses_overflow;
    /* More files for a folder, written as they are, and together with the weights. A name has at
     * most one folder in it. */
    const cz_attachment *files;
    size_t n_files;
    /* Optional. Called on the caller's thread, first before the work starts, and then about
     * twice a MiB. */
    void (*progress)(void *context, size_t done_nbytes, size_t total_nbytes);
    void *context;
    /* Optional. Once it is nonzero, as a signal handler may make it, the export removes its draft
     * and fails with CZ_ERR_IO. */
    const volatile sig_atomic_t *stop;
} cz_export_extras;

typedef struct cz_export_report {
    size_t n_files; /* Of weights. */
    size_t nbytes;  /* Of those files. */
    /* Finite values that narrowing made infinite. */
    size_t n_overflows;
    size_t n_overflowed_tensors;
    const char *first_overflowed; /* A name in the table. */
    /* Safetensors files that would have been loaded in place of a folder's new .bin files, and now
     * end in ".old". */
    size_t n_set_aside;
} cz_export_report;

/* cz_table_export() on any file system. `extras` and `report` may be NULL. */
cz_status cz_export(const cz_fs *fs, cz_table *table, const char *path,
                    const cz_export_options *options, const cz_export_extras *extras,
                    cz_export_report *report, cz_error *err);

/* Whether an export of any release wrote this file, if it has a matrix among its first tensors. */
bool cz_is_exported_safetensors(const cz_fs *fs, const char *path);

#endif
