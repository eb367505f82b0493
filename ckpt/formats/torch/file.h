/* A file that torch.save() wrote, in its zip container or the older one. */
#ifndef CZ_CKPT_FORMATS_TORCH_FILE_H
#define CZ_CKPT_FORMATS_TORCH_FILE_H

#include "ckpt/formats/torch/tensor.h"
#include "ckpt/formats/torch/value.h"
#include "ckpt/table/table.h"
#include "core/fs.h"

typedef struct cz_torch_file cz_torch_file;

/* Whether a file that starts with these bytes is in either container. */
bool cz_torch_has_magic(const char start[8]);

/* Reads the file's directory and its pickle, and none of the tensors' data. Errors name `path`. */
cz_status cz_torch_open(const cz_fs *fs, const char *path, cz_torch_file **out, cz_error *err);
void cz_torch_close(cz_torch_file *file); /* Accepts NULL. */

const char *cz_torch_path(const cz_torch_file *file);
/* The zip's top folder, or "". Given a path, torch.save() takes it from the file's name. */
const char *cz_torch_archive_name(const cz_torch_file *file);

/* The object that was saved. It lasts until it is dropped, which frees all but a few words for each
 * storage, and leaves the tensors that were described readable. */
const cz_value *cz_torch_root(const cz_torch_file *file);
void cz_torch_drop_values(cz_torch_file *file);

/* Fails, naming `name`, unless the value is a dense tensor of a type that czero reads and lies
 * within its storage. */
cz_status cz_torch_describe(const cz_torch_file *file, const cz_value *value, const char *name,
                            cz_torch_tensor *out, cz_error *err);

/* Reads elements [begin, begin + numel), counted row by row, in the tensor's own type. */
cz_status cz_torch_read(cz_torch_file *file, const cz_torch_tensor *tensor, size_t begin,
                        size_t numel, void *dst, cz_error *err);

/* As cz_table_allows_threads(). */
bool cz_torch_allows_threads(const cz_torch_file *file, const cz_torch_tensor *tensor);

/* A CRC covers a whole storage. Between these two calls, each storage that reads touch is checked:
 * as they go, at no further cost if they take it from front to back, and otherwise by the second
 * call. Storages that no read touches are left alone. */
void cz_torch_begin_checks(cz_torch_file *file);
cz_status cz_torch_finish_checks(cz_torch_file *file, cz_error *err);

/* Checks every record, and adds to the audit's `nbytes` and `n_unchecked`. A fault is a failure. */
cz_status cz_torch_verify(cz_torch_file *file, cz_audit *audit, cz_error *err);

/* Gives up the descriptor and any buffers until the next read. */
void cz_torch_park(cz_torch_file *file);

#endif
