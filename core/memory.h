/* Host allocation that reports failure. Everything but pages is released with free(). */
#ifndef CZ_CORE_MEMORY_H
#define CZ_CORE_MEMORY_H

#include <stdlib.h>

#include "core/error.h"

/* Zeroed room for `count` items, even for none. NULL, with `err` filled, on failure. */
void *cz_calloc(size_t count, size_t item_nbytes, cz_error *err);

/* Points `pointer` at `count` zeroed items: `CZ_TRY(CZ_NEW(rows, n_rows, err));`. */
#define CZ_NEW(pointer, count, err)                                                                \
    (((pointer) = cz_calloc((count), sizeof *(pointer), (err))) ? CZ_OK : CZ_ERR_MEMORY)

/* Grows the array `*pointer_address`, by doubling, to hold at least `count` items. New room is not
 * zeroed. A failure leaves the array as it was. */
cz_status cz_reserve(void *pointer_address, size_t *capacity, size_t count, size_t item_nbytes,
                     cz_error *err);

#define CZ_RESERVE(pointer, capacity, count, err)                                                  \
    cz_reserve(&(pointer), &(capacity), (count), sizeof *(pointer), (err))

/* Gives the system back the small blocks that free() has kept. Any thread may call it. */
void cz_return_freed_memory(void);

#define CZ_HUGE_PAGE_NBYTES ((size_t)2 << 20)

/* Uninitialized memory for tensors, aligned to 64 bytes. A large block uses huge pages where the
 * system allows, and goes straight back to it when freed. */
cz_status cz_pages_alloc(size_t nbytes, void **out, cz_error *err);
void cz_pages_free(void *pages, size_t nbytes); /* Accepts NULL. */

/* Has all threads take the page faults of a new block, which stays uninitialized. */
void cz_pages_touch(void *pages, size_t nbytes);

/* memset() to 0. All threads share a large block, and with it the page faults of a new one. */
void cz_zero_threaded(void *dst, size_t nbytes);

/* memcpy() for a part of far more than the caches hold. The C library goes by the size of one call,
 * and below its threshold reads the destination before it writes, which takes twice the time. */
void cz_copy_past_caches(void *dst, const void *src, size_t nbytes);

#endif
