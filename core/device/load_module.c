#include "core/device/load_module.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "core/library.h"
#include "core/own_files.h"

#define MODULE_NAME "libczero_cuda.so"

static cz_status load(const char *path, bool is_named, const cz_module **out, size_t *n_gpus,
                      cz_error *err)
{
    const cz_module *(*get_module)(void);
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library || cz_library_bind(library, &(cz_symbol){CZ_MODULE_EXPORT, &get_module}, 1))
        return cz_fail(err, is_named ? CZ_ERR_CONFIG : CZ_ERR_NOT_FOUND,
                       "czero's CUDA module cannot be loaded: %s; %s", dlerror(),
                       is_named ? "check CZ_CUDA_MODULE"
                                : "install a czero that was built with the CUDA Toolkit, 12 or 13");
    *out = get_module();
    if (strcmp((*out)->version, cz_version()) != 0)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "%s is from czero %s, but this is czero %s; install both from one build",
                       path, (*out)->version, cz_version());
    return (*out)->count(n_gpus, err);
}

/* Both functions return a CUresult, which is 0 for success. */
static bool has_gpu(void *driver)
{
    int (*init)(unsigned);
    int (*get_count)(int *);
    const cz_symbol symbols[] = {{"cuInit", &init}, {"cuDeviceGetCount", &get_count}};
    int count = 0;
    return !cz_library_bind(driver, symbols, CZ_LENGTH(symbols)) && init(0) == 0 &&
           get_count(&count) == 0 && count > 0;
}

cz_status cz_load_module(const cz_module **out, size_t *n_gpus, cz_error *err)
{
    const char *named = getenv("CZ_CUDA_MODULE");
    if (named && named[0])
        return load(named, true, out, n_gpus, err);

    void *driver = dlopen("libcuda.so.1", RTLD_LAZY);
    if (!driver)
        return cz_fail(err, CZ_ERR_NOT_FOUND,
                       "there is no NVIDIA driver (libcuda.so.1); install one, or start the "
                       "container with its GPUs");
    char found[PATH_MAX];
    const cz_status status = load(cz_find_own_library(MODULE_NAME, found), false, out, n_gpus, err);
    if (status != CZ_ERR_NOT_FOUND || !has_gpu(driver))
        return status;
    const cz_error cause = err ? *err : (cz_error){0};
    return cz_fail(err, CZ_ERR_UNSUPPORTED,
                   "there is a GPU, but %s, or train on the CPU (--device cpu)", cause.message);
}
