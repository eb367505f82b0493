/* Pinned host memory. The calling thread's current GPU must be `index`. */
#ifndef CZ_CORE_DEVICE_CUDA_PINNED_H
#define CZ_CORE_DEVICE_CUDA_PINNED_H

#include "core/error.h"

/* Uninitialized. Any refusal is CZ_ERR_MEMORY. A forked child must not touch the memory. */
cz_status cz_cuda_alloc_pinned(size_t index, size_t nbytes, void **out, cz_error *err);

/* No queued work may still use it. */
void cz_cuda_free_pinned(size_t index, void *memory, size_t nbytes);

#endif
