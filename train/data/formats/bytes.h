/* A file's bytes from start to end, inflated if it starts as gzip does. */
#ifndef CZ_TRAIN_DATA_FORMATS_BYTES_H
#define CZ_TRAIN_DATA_FORMATS_BYTES_H

#include "core/files.h"

typedef struct cz_bytes cz_bytes;

cz_status cz_bytes_open(const cz_fs *fs, const char *path, size_t piece_nbytes, cz_bytes **out,
                        cz_error *err);
void cz_bytes_close(cz_bytes *bytes); /* Accepts NULL. */

/* Appends `nbytes`, or fewer only at the end. */
cz_status cz_bytes_read(cz_bytes *bytes, size_t nbytes, cz_string *out, cz_error *err);

bool cz_bytes_are_inflated(const cz_bytes *bytes);
double cz_bytes_fraction_read(const cz_bytes *bytes);

#endif
