#include "train/ops/cuda/linear/cublas_table.h"

#include <dlfcn.h>
#include <stdio.h>

#include "core/device/cuda/libraries.h"
#include "core/library.h"
#include "core/numbers.h"

#ifdef CZ_LIBRARIES_ARE_LINKED /* The simulator's. */

#define ADDRESS(name) cublas##name,

cz_cublas_table cz_cublas = {CZ_CUBLAS_FUNCTIONS(ADDRESS)};

cz_status cz_cublas_load(cz_error *err)
{
    (void)err;
    return CZ_OK;
}

#else

/* Since CUDA 13, the package's name has no version. */
#define PACKAGE (CUBLAS_VER_MAJOR == 12 ? "nvidia-cublas-cu12" : "nvidia-cublas")
#define REMEDY                                                                                     \
    "run `pip install -U '%s==%d.*'`, or `apt install libcublas-%d-%d` from NVIDIA, or name its "  \
    "folder in CZ_CUDA_LIBRARY_PATH, or train on the CPU (--device cpu)"
#define REMEDY_VALUES PACKAGE, CUBLAS_VER_MAJOR, CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10
#define SYMBOL(name) {"cublas" #name, &cz_cublas.name},

cz_cublas_table cz_cublas;

/* cuBLAS brings the cuBLASLt that lies beside it. */
static cz_status load(cz_error *err)
{
    static const cz_symbol symbols[] = {CZ_CUBLAS_FUNCTIONS(SYMBOL)};
    char name[32];
    snprintf(name, sizeof name, "libcublas.so.%d", CUBLAS_VER_MAJOR);
    void *library = cz_cuda_open_library(name);
    if (!library)
        return cz_fail(err, CZ_ERR_UNSUPPORTED, "training on a GPU needs cuBLAS: %s; " REMEDY,
                       dlerror(), REMEDY_VALUES);
    const char *missing = cz_library_bind(library, symbols, CZ_LENGTH(symbols));
    if (missing)
        return cz_fail(err, CZ_ERR_UNSUPPORTED, "%s has no %s; " REMEDY, cz_library_path(library),
                       missing, REMEDY_VALUES);
    return CZ_OK;
}

cz_status cz_cublas_load(cz_error *err)
{
    static cz_once once = CZ_ONCE_INIT;
    return cz_run_once(&once, load, err);
}

#endif
