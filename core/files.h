/* Reading and writing files through the file seam, with errors that name the path and a remedy.
 * A missing path gives CZ_ERR_NOT_FOUND. */
#ifndef CZ_CORE_FILES_H
#define CZ_CORE_FILES_H

#include "core/fs.h"
#include "core/text.h"

typedef struct cz_file cz_file;

/* Opens a regular file for reading. A folder is refused, and so is a pipe, which could block. */
cz_status cz_file_open(const cz_fs *fs, const char *path, cz_file **out, cz_error *err);
/* Creates a new file. It is a draft: closing it removes it, unless it was committed. */
cz_status cz_file_create(const cz_fs *fs, const char *path, cz_file **out, cz_error *err);
/* Creates a draft under a temporary name. Committing it replaces `path`, atomically. */
cz_status cz_file_replace(const cz_fs *fs, const char *path, cz_file **out, cz_error *err);
/* Creates a file in the folder `dir` that has no name, and so cannot outlive the process. */
cz_status cz_file_create_unnamed(const cz_fs *fs, const char *dir, cz_file **out, cz_error *err);

/* Waits until what was written to a draft is on the disk. */
cz_status cz_file_sync(cz_file *file, cz_error *err);

/* Removes the drafts and unnamed files that killed processes left in a folder, as far as it can.
 * Nothing else may be writing there. */
void cz_remove_drafts(const cz_fs *fs, const char *dir);

/* Keeps a draft; with `sync`, once it is on the disk. Only closing it is left. */
cz_status cz_file_commit(cz_file *file, bool sync, cz_error *err);
void cz_file_close(cz_file *file); /* Accepts NULL. */

/* Gives up the descriptor of a file that is open for reading. The next read opens it again. */
void cz_file_park(cz_file *file);
/* The same for a draft, which any later use opens again. A failed write may only show here. */
cz_status cz_file_park_draft(cz_file *file, cz_error *err);

const char *cz_file_path(const cz_file *file);
size_t cz_file_nbytes(const cz_file *file);
int cz_file_handle(const cz_file *file); /* With cz_system_fs(), a descriptor, unless parked. */

/* Whether several threads may call cz_file_read() at once, until the file is next parked. */
bool cz_file_allows_threads(const cz_file *file);

/* These move exactly `nbytes`. A file that ends early gives CZ_ERR_FORMAT. */
cz_status cz_file_read(cz_file *file, size_t offset, void *dst, size_t nbytes, cz_error *err);
cz_status cz_file_write(cz_file *file, size_t offset, const void *src, size_t nbytes,
                        cz_error *err);

/* Grows a draft to `nbytes`, with zeros. Writes into room that is claimed at once are faster. */
cz_status cz_file_reserve(cz_file *file, size_t nbytes, cz_error *err);
/* Lets the disk start on a range that was just written, so that a later sync waits less. */
void cz_file_start_sync(cz_file *file, size_t offset, size_t nbytes);

/* Reads a whole file into an empty string, or refuses it at once if it is larger than the limit.
 * The caller frees `out->data`, which is NULL after a failure. */
cz_status cz_read_bytes(const cz_fs *fs, const char *path, size_t max_nbytes, cz_string *out,
                        cz_error *err);
/* The same, and then decodes it as cz_decode_text() does. */
cz_status cz_read_text(const cz_fs *fs, const char *path, size_t max_nbytes, cz_string *out,
                       cz_error *err);

/* Replaces a whole file, atomically and durably. */
cz_status cz_write_bytes(const cz_fs *fs, const char *path, const void *src, size_t nbytes,
                         cz_error *err);

#endif
