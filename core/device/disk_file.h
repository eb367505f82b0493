/* The unnamed file behind a disk. It goes past the page cache where the file system allows, and
 * hides the alignment that this demands. Failures are CZ_ERR_IO, and name the folder. */
#ifndef CZ_CORE_DEVICE_DISK_FILE_H
#define CZ_CORE_DEVICE_DISK_FILE_H

#include "core/error.h"

typedef struct cz_disk_file cz_disk_file;

cz_status cz_disk_file_create(const char *dir, cz_disk_file **out, cz_error *err);
void cz_disk_file_close(cz_disk_file *file); /* Accepts NULL. */

int cz_disk_file_handle(const cz_disk_file *file);
bool cz_disk_file_is_direct(const cz_disk_file *file);

/* These two are for one thread, and take aligned ranges. A claimed range holds zeros. */
cz_status cz_disk_file_claim(cz_disk_file *file, size_t offset, size_t nbytes, cz_error *err);
void cz_disk_file_release(cz_disk_file *file, size_t offset, size_t nbytes);

/* These two are for any thread, and take any alignment. A `src` of NULL stands for zeros. */
cz_status cz_disk_file_read(cz_disk_file *file, size_t offset, void *dst, size_t nbytes,
                            cz_error *err);
cz_status cz_disk_file_write(cz_disk_file *file, size_t offset, const void *src, size_t nbytes,
                             cz_error *err);

#endif
