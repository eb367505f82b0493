/* A driver that counts FAKE_GPUS, and is too old for any CUDA runtime. */
#include <stdlib.h>

#include <czero/core.h>

CZ_API int cuInit(unsigned flags);
CZ_API int cuDeviceGetCount(int *count);

int cuInit(unsigned flags)
{
    return flags != 0;
}

int cuDeviceGetCount(int *count)
{
    const char *text = getenv("FAKE_GPUS");
    *count = text ? (int)strtol(text, NULL, 10) : 0;
    return 0;
}
