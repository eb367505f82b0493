/* cudaHostAlloc() clears and locks small pages on one thread. Registering huge pages that all
 * threads have touched is ten times as fast. */
#include "core/device/cuda/pinned.h"

#include <cuda_runtime_api.h>
#include <sys/mman.h>

#include "core/memory.h"
#include "core/numbers.h"
#include "core/quantities.h"

static bool has_attribute(size_t index, enum cudaDeviceAttr attribute)
{
    int value = 0;
    return cudaDeviceGetAttribute(&value, attribute, (int)index) == cudaSuccess && value != 0;
}

static bool registers(size_t index, size_t nbytes)
{
    return nbytes >= CZ_HUGE_PAGE_NBYTES &&
           has_attribute(index, cudaDevAttrHostRegisterSupported) &&
           has_attribute(index, cudaDevAttrCanUseHostPointerForRegisteredMem);
}

static cudaError_t register_new_pages(size_t nbytes, void **out)
{
    if (cz_pages_alloc(nbytes, out, NULL) != CZ_OK)
        return cudaErrorMemoryAllocation;
    /* At each fork(), as by a data loader, Linux would copy all pinned pages. Before version 5.9 it
     * would share them, and the parent's next write would go to a copy that the GPU cannot see. */
    madvise(*out, nbytes, MADV_DONTFORK);
    cz_pages_touch(*out, nbytes);
    const cudaError_t code = cudaHostRegister(*out, nbytes, cudaHostRegisterDefault);
    if (code != cudaSuccess)
        cz_pages_free(*out, nbytes);
    return code;
}

cz_status cz_cuda_alloc_pinned(size_t index, size_t nbytes, void **out, cz_error *err)
{
    const cudaError_t code = registers(index, nbytes)
                                 ? register_new_pages(nbytes, out)
                                 : cudaHostAlloc(out, cz_max(nbytes, 1), cudaHostAllocDefault);
    if (code == cudaSuccess)
        return CZ_OK;
    /* Systems refuse with various codes. A fault of the GPU will show again in the next call. */
    cudaGetLastError();
    *out = NULL;
    return cz_fail(err, CZ_ERR_MEMORY, "cannot pin %s of host memory: %s",
                   cz_bytes_text((double)nbytes).text, cudaGetErrorString(code));
}

void cz_cuda_free_pinned(size_t index, void *memory, size_t nbytes)
{
    if (!registers(index, nbytes)) {
        cudaFreeHost(memory);
        return;
    }
    cudaHostUnregister(memory);
    cz_pages_free(memory, nbytes);
}
