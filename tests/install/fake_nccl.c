/* An NCCL that can only tell its version, which is FAKE_NCCL_VERSION. */
#include <stdlib.h>

#include <czero/core.h>

#include "core/comm/nccl/abi.h"

static int tell_version(int *version)
{
    const char *text = getenv("FAKE_NCCL_VERSION");
    *version = text ? (int)strtol(text, NULL, 10) : 0;
    return ncclSuccess;
}

#define EXPORT(result, name, ...)                                                                  \
    CZ_API int nccl##name(int *) __attribute__((alias("tell_version")));

CZ_NCCL_FUNCTIONS(EXPORT)
