#include "core/device/cuda/libraries.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MODE (RTLD_NOW | RTLD_LOCAL)

void *cz_cuda_open_library(const char *name)
{
    void *loaded = dlopen(name, MODE | RTLD_NOLOAD);
    if (loaded)
        return loaded;
    for (const char *rest = getenv("CZ_CUDA_LIBRARY_PATH"); rest && *rest;) {
        char path[PATH_MAX];
        const size_t length = strcspn(rest, ":");
        snprintf(path, sizeof path, "%.*s/%s", (int)length, rest, name);
        if (length > 0 && access(path, F_OK) == 0)
            return dlopen(path, MODE);
        rest += length + (rest[length] == ':');
    }
    return dlopen(name, MODE);
}
