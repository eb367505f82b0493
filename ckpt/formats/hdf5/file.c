#include "ckpt/formats/hdf5/file.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#if H5_VERSION_GE(1, 13, 0)
#include <H5FDdevelop.h>
#endif

#include "core/dtype.h"
#include "core/memory.h"
#include "core/numbers.h"

#define PAGE_NBYTES 4096
/* As the file stores it. In memory, the cached structure takes several times that. */
#define CACHE_NBYTES (512 * CZ_KIB)

/* A file driver that passes HDF5's I/O to the file seam. HDF5 cannot recover from a write that
 * fails while it closes a file, so the driver notes a failure here and tells it all went well. */
typedef struct backing {
    cz_file *file;
    cz_status status;
    cz_error *err;
    size_t end_of_address; /* When the file was closed. */
} backing;

typedef struct driver_file {
    H5FD_t base; /* HDF5 requires this to come first. */
    backing *to;
    haddr_t end_of_address;
} driver_file;

static H5FD_t *driver_open(const char *name, unsigned flags, hid_t access, haddr_t max_address)
{
    (void)name, (void)flags, (void)max_address;
    backing *const *to = H5Pget_driver_info(access);
    driver_file *file = NULL;
    if (to && (*to)->status == CZ_OK)
        (*to)->status = CZ_NEW(file, 1, (*to)->err);
    if (!file)
        return NULL;
    file->to = *to;
    return &file->base;
}

static herr_t driver_close(H5FD_t *file)
{
    const driver_file *own = (const driver_file *)file;
    own->to->end_of_address = own->end_of_address;
    free(file);
    return 0;
}

static haddr_t driver_get_eoa(const H5FD_t *file, H5FD_mem_t type)
{
    (void)type;
    return ((const driver_file *)file)->end_of_address;
}

static herr_t driver_set_eoa(H5FD_t *file, H5FD_mem_t type, haddr_t address)
{
    (void)type;
    ((driver_file *)file)->end_of_address = address;
    return 0;
}

static haddr_t driver_get_eof(const H5FD_t *file, H5FD_mem_t type)
{
    (void)type;
    return cz_file_nbytes(((const driver_file *)file)->to->file);
}

static herr_t driver_read(H5FD_t *file, H5FD_mem_t type, hid_t transfer, haddr_t address,
                          size_t nbytes, void *dst)
{
    (void)type, (void)transfer;
    backing *to = ((driver_file *)file)->to;
    const size_t end = cz_min(address + nbytes, cz_file_nbytes(to->file));
    memset(dst, 0, nbytes);
    if (to->status == CZ_OK && address < end)
        to->status = cz_file_read(to->file, address, dst, end - address, to->err);
    return 0;
}

static herr_t driver_write(H5FD_t *file, H5FD_mem_t type, hid_t transfer, haddr_t address,
                           size_t nbytes, const void *src)
{
    (void)type, (void)transfer;
    backing *to = ((driver_file *)file)->to;
    if (to->status == CZ_OK)
        to->status = cz_file_write(to->file, address, src, nbytes, to->err);
    return 0;
}

static const H5FD_class_t driver_class = {
#if H5_VERSION_GE(1, 13, 2)
    .version = H5FD_CLASS_VERSION,
    .value = 511, /* From the range that HDF5 leaves for unregistered drivers. */
#endif
    .name = "czero",
    .maxaddr = INT64_MAX,
    .fc_degree = H5F_CLOSE_STRONG,
    .fapl_size = sizeof(backing *),
    .open = driver_open,
    .close = driver_close,
    .get_eoa = driver_get_eoa,
    .set_eoa = driver_set_eoa,
    .get_eof = driver_get_eof,
    .read = driver_read,
    .write = driver_write,
};

/* HDF5 has no 16-bit floats built in, but can describe them. */
static hid_t make_half_type(size_t exponent_bits)
{
    const hid_t type = H5Tcopy(H5T_IEEE_F32LE);
    const size_t mantissa_bits = 15 - exponent_bits;
    if (H5Tset_fields(type, 15, mantissa_bits, exponent_bits, 0, mantissa_bits) >= 0 &&
        H5Tset_size(type, 2) >= 0 && H5Tset_ebias(type, (1U << (exponent_bits - 1)) - 1) >= 0)
        return type;
    H5Tclose(type);
    return H5I_INVALID_HID;
}

static hid_t make_bool_type(void)
{
    const hid_t type = H5Tenum_create(H5T_STD_I8LE);
    if (H5Tenum_insert(type, "FALSE", &(int8_t){0}) >= 0 &&
        H5Tenum_insert(type, "TRUE", &(int8_t){1}) >= 0)
        return type;
    H5Tclose(type);
    return H5I_INVALID_HID;
}

hid_t cz_hdf5_make_type(cz_dtype dtype)
{
    switch (dtype) {
    case CZ_FP32:
        return H5Tcopy(H5T_IEEE_F32LE);
    case CZ_BF16:
        return make_half_type(8);
    case CZ_FP16:
        return make_half_type(5);
    case CZ_FP64:
        return H5Tcopy(H5T_IEEE_F64LE);
    case CZ_INT64:
        return H5Tcopy(H5T_STD_I64LE);
    case CZ_INT32:
        return H5Tcopy(H5T_STD_I32LE);
    case CZ_INT16:
        return H5Tcopy(H5T_STD_I16LE);
    case CZ_INT8:
        return H5Tcopy(H5T_STD_I8LE);
    case CZ_UINT8:
        return H5Tcopy(H5T_STD_U8LE);
    case CZ_BOOL:
        return make_bool_type();
    }
    return H5I_INVALID_HID;
}

bool cz_hdf5_add_dataset(hid_t file, const char *name, hid_t type, const cz_shape *shape,
                         size_t *offset)
{
    hsize_t dims[CZ_MAX_DIMS] = {0};
    for (size_t i = 0; i < shape->n_dims; i++)
        dims[i] = shape->dims[i];
    const hid_t space = H5Screate_simple((int)shape->n_dims, dims, NULL);
    const hid_t creation = H5Pcreate(H5P_DATASET_CREATE);
    hid_t dataset = H5I_INVALID_HID;
    if (H5Pset_alloc_time(creation, H5D_ALLOC_TIME_EARLY) >= 0 &&
        H5Pset_fill_time(creation, H5D_FILL_TIME_NEVER) >= 0 &&
        H5Pset_obj_track_times(creation, false) >= 0)
        dataset = H5Dcreate2(file, name, type, space, H5P_DEFAULT, creation, H5P_DEFAULT);
    const haddr_t address = cz_shape_numel(shape) > 0 ? H5Dget_offset(dataset) : 0;
    *offset = address;
    const bool closed = H5Dclose(dataset) >= 0;
    H5Pclose(creation);
    H5Sclose(space);
    return closed && address != HADDR_UNDEF;
}

/* Left alone, the cache grows with the number of datasets. */
static bool limit_cache(hid_t access)
{
    H5AC_cache_config_t cache = {.version = H5AC__CURR_CACHE_CONFIG_VERSION};
    if (H5Pget_mdc_config(access, &cache) < 0)
        return false;
    cache.set_initial_size = true;
    cache.initial_size = cache.min_size = cache.max_size = CACHE_NBYTES;
    return H5Pset_mdc_config(access, &cache) >= 0;
}

static hid_t create_file(const char *path, hid_t access, bool keeps_order)
{
    const hid_t creation = H5Pcreate(H5P_FILE_CREATE);
    hid_t file = H5I_INVALID_HID;
    /* The 1.10 format is the oldest whose structure carries checksums throughout. */
    if (H5Pset_obj_track_times(creation, false) >= 0 &&
        H5Pset_link_creation_order(creation, keeps_order ? H5P_CRT_ORDER_TRACKED : 0) >= 0 &&
        H5Pset_libver_bounds(access, H5F_LIBVER_V110, H5F_LIBVER_V110) >= 0 &&
        H5Pset_alignment(access, PAGE_NBYTES, PAGE_NBYTES) >= 0)
        file = H5Fcreate(path, H5F_ACC_TRUNC, creation, access);
    H5Pclose(creation);
    return file;
}

/* HDF5 calls fail harmlessly on the invalid id that an earlier failure left. */
static bool open_and_run(backing *to, bool creates, const cz_hdf5_job *job)
{
    const char *path = cz_file_path(to->file);
    const hid_t driver = H5FDregister(&driver_class);
    const hid_t access = H5Pcreate(H5P_FILE_ACCESS);
    hid_t file = H5I_INVALID_HID;
    if (H5Pset_driver(access, driver, &to) >= 0 && limit_cache(access))
        file = creates ? create_file(path, access, job->keeps_order)
                       : H5Fopen(path, H5F_ACC_RDONLY, access);
    const bool done = file >= 0 && job->run(file, job->state);
    const bool closed = H5Fclose(file) >= 0;
    H5Pclose(access);
    H5FDunregister(driver);
    return done && closed;
}

static bool run_quietly(backing *to, bool creates, const cz_hdf5_job *job)
{
    /* Not every build of HDF5 is thread-safe. */
    static pthread_mutex_t library_lock = PTHREAD_MUTEX_INITIALIZER;
    H5E_auto2_t print_errors = NULL;
    void *print_context = NULL;

    pthread_mutex_lock(&library_lock);
    H5Eget_auto2(H5E_DEFAULT, &print_errors, &print_context);
    H5Eset_auto2(H5E_DEFAULT, NULL, NULL);
    const bool ok = open_and_run(to, creates, job);
    H5Eset_auto2(H5E_DEFAULT, print_errors, print_context);
    pthread_mutex_unlock(&library_lock);
    return ok;
}

cz_status cz_hdf5_create(cz_file *file, cz_hdf5_job *job, cz_error *err)
{
    backing to = {.file = file, .err = err};
    const bool ok = run_quietly(&to, true, job);
    CZ_TRY(to.status);
    if (!ok)
        return cz_fail(err, CZ_ERR_IO,
                       "HDF5 could not lay out %s; check that memory is free and that the HDF5 "
                       "library is the one that czero was built with",
                       cz_file_path(file));
    job->file_nbytes = to.end_of_address;
    return CZ_OK;
}

cz_status cz_hdf5_read(cz_file *file, cz_hdf5_job *job, cz_error *err)
{
    backing to = {.file = file, .err = err};
    const bool ok = run_quietly(&to, false, job);
    CZ_TRY(to.status);
    if (!ok)
        return cz_fail(err, CZ_ERR_FORMAT,
                       "%s is damaged, cut short or no HDF5 file; copy or write it again",
                       cz_file_path(file));
    return CZ_OK;
}
