/* HDF5 on the file seam. The library handles a file's structure; the data moves by offset. */
#ifndef CZ_CKPT_FORMATS_HDF5_FILE_H
#define CZ_CKPT_FORMATS_HDF5_FILE_H

#include <hdf5.h>

#include "core/files.h"

/* The most groups around a dataset. */
#define CZ_HDF5_MAX_DEPTH 32

/* Work on an open HDF5 file. It is the only place to call the library from: there it is locked,
 * and prints no errors. */
typedef struct cz_hdf5_job {
    bool (*run)(hid_t file, void *state); /* False if a call of the library failed. */
    void *state;
    bool keeps_order;   /* A new file lists its names in the order made, not by alphabet. */
    size_t file_nbytes; /* Is set to the size that a new file must reach. */
} cz_hdf5_job;

/* Runs the job on a new, empty file, or on one that is open for reading. */
cz_status cz_hdf5_create(cz_file *file, cz_hdf5_job *job, cz_error *err);
cz_status cz_hdf5_read(cz_file *file, cz_hdf5_job *job, cz_error *err);

/* The type as h5py spells it, to be closed by the caller. Negative on failure. */
hid_t cz_hdf5_make_type(cz_dtype dtype);

/* Reserves a dataset's room without writing to it. An empty one gets the offset 0. */
bool cz_hdf5_add_dataset(hid_t file, const char *name, hid_t type, const cz_shape *shape,
                         size_t *offset);

#endif
