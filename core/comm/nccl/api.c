#include "core/comm/nccl/api.h"

#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include "core/device/cuda/libraries.h"
#include "core/library.h"
#include "core/numbers.h"

#ifdef CZ_LIBRARIES_ARE_LINKED /* The simulator's, which need not have every function. */

#define DECLARE(result, name, ...)                                                                 \
    __attribute__((weak, visibility("hidden"))) result nccl##name(__VA_ARGS__);
#define ADDRESS(result, name, ...) nccl##name,

CZ_NCCL_FUNCTIONS(DECLARE)

cz_nccl_api cz_nccl = {CZ_NCCL_FUNCTIONS(ADDRESS)};

cz_status cz_nccl_load(cz_error *err)
{
    (void)err;
    return CZ_OK;
}

#else

#define LIBRARY "libnccl.so.2"
#define REMEDY                                                                                     \
    "run `pip install -U nvidia-nccl-cu%d`, or `apt install libnccl2` from NVIDIA, or name its "   \
    "folder in CZ_CUDA_LIBRARY_PATH"
#define CUDA_MAJOR (CUDART_VERSION / 1000)
#define SYMBOL(result, name, ...) {"nccl" #name, &cz_nccl.name},

cz_nccl_api cz_nccl;

static cz_status load(cz_error *err)
{
    static const cz_symbol symbols[] = {CZ_NCCL_FUNCTIONS(SYMBOL)};
    void *library = cz_cuda_open_library(LIBRARY);
    if (!library)
        return cz_fail(err, CZ_ERR_UNSUPPORTED, "several GPUs need NCCL: %s; " REMEDY, dlerror(),
                       CUDA_MAJOR);
    const char *missing = cz_library_bind(library, symbols, CZ_LENGTH(symbols));
    int version = 0;
    if (cz_nccl.GetVersion && cz_nccl.GetVersion(&version) == ncclSuccess &&
        version < CZ_OLDEST_NCCL) {
        const int major_unit = version < 10000 ? 1000 : 10000; /* It changed with 2.9. */
        return cz_fail(err, CZ_ERR_UNSUPPORTED,
                       "%s is NCCL %d.%d.%d, but czero needs 2.%d or newer; " REMEDY,
                       cz_library_path(library), version / major_unit, version % major_unit / 100,
                       version % 100, CZ_OLDEST_NCCL / 100 % 100, CUDA_MAJOR);
    }
    if (missing)
        return cz_fail(err, CZ_ERR_UNSUPPORTED, "%s has no %s; " REMEDY, cz_library_path(library),
                       missing, CUDA_MAJOR);
    return CZ_OK;
}

cz_status cz_nccl_load(cz_error *err)
{
    static cz_once once = CZ_ONCE_INIT;
    return cz_run_once(&once, load, err);
}

#endif
