/* Bytes that are written once and then read at random: in memory up to a limit, and past it in an
 * unnamed file that is mapped. The mapping is only read, so a full disk fails a write. */
#ifndef CZ_TRAIN_DATA_SPILL_BUFFER_H
#define CZ_TRAIN_DATA_SPILL_BUFFER_H

#include "core/files.h"

/* Start it with the first two fields, and the rest zeroed. */
typedef struct cz_spill_buffer {
    const char *dir; /* Borrowed until the buffer is sealed. NULL: $TMPDIR, or else /var/tmp. */
    size_t max_held_nbytes;
    size_t nbytes;
    const void *bytes; /* Once it is sealed. */
    char *held;        /* The bytes that are not in the file. */
    size_t held_nbytes;
    size_t capacity;
    cz_file *file;
    void *mapping;
} cz_spill_buffer;

/* Adds `nbytes`, which the caller fills at `*out` before the next call. */
cz_status cz_spill_buffer_extend(cz_spill_buffer *buffer, size_t nbytes, void **out, cz_error *err);
cz_status cz_spill_buffer_seal(cz_spill_buffer *buffer, cz_error *err);
void cz_spill_buffer_clear(cz_spill_buffer *buffer);

const char *cz_spill_buffer_folder(const cz_spill_buffer *buffer);

#endif
