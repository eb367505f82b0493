#include "core/memory.h"

#include <malloc.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "core/numbers.h"
#include "core/parallel.h"
#include "core/quantities.h"

#define ALIGNMENT_NBYTES 64
#define MAPPED_MIN_NBYTES CZ_MIB
#define THREADED_MIN_NBYTES (2 * CZ_HUGE_PAGE_NBYTES)

static cz_status out_of_memory(size_t count, size_t item_nbytes, cz_error *err)
{
    return cz_fail(err, CZ_ERR_MEMORY,
                   "out of memory: could not allocate another %s; free some memory, or use a "
                   "smaller batch or a higher ZeRO stage",
                   cz_bytes_text((double)count * (double)item_nbytes).text);
}

void *cz_calloc(size_t count, size_t item_nbytes, cz_error *err)
{
    void *items = calloc(cz_max(count, 1), item_nbytes);
    if (!items)
        out_of_memory(count, item_nbytes, err);
    return items;
}

cz_status cz_reserve(void *pointer_address, size_t *capacity, size_t count, size_t item_nbytes,
                     cz_error *err)
{
    if (count <= *capacity)
        return CZ_OK;
    const size_t grown = cz_max(cz_max(count, 2 * *capacity), 8);
    void *items;
    memcpy(&items, pointer_address, sizeof items);
    items = reallocarray(items, grown, item_nbytes);
    if (!items)
        return out_of_memory(grown, item_nbytes, err);
    memcpy(pointer_address, &items, sizeof items);
    *capacity = grown;
    return CZ_OK;
}

/* Maps `nbytes` at a multiple of the huge page size, by trimming a larger mapping. */
static void *map_aligned(size_t nbytes)
{
    const size_t kept_nbytes = cz_round_up(nbytes, (size_t)sysconf(_SC_PAGESIZE));
    char *mapping = mmap(NULL, kept_nbytes + CZ_HUGE_PAGE_NBYTES, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED)
        return NULL;
    const size_t lead = cz_round_up((uintptr_t)mapping, CZ_HUGE_PAGE_NBYTES) - (uintptr_t)mapping;
    if (lead > 0)
        munmap(mapping, lead);
    munmap(mapping + lead + kept_nbytes, CZ_HUGE_PAGE_NBYTES - lead);
    madvise(mapping + lead, kept_nbytes, MADV_HUGEPAGE); /* A hint: failing is harmless. */
    return mapping + lead;
}

cz_status cz_pages_alloc(size_t nbytes, void **out, cz_error *err)
{
    *out = NULL;
    if (nbytes < MAPPED_MIN_NBYTES) {
        if (posix_memalign(out, ALIGNMENT_NBYTES, cz_max(nbytes, 1)) != 0)
            *out = NULL;
    } else if (nbytes <= PTRDIFF_MAX) {
        *out = map_aligned(nbytes);
    }
    return *out ? CZ_OK : out_of_memory(nbytes, 1, err);
}

void cz_pages_free(void *pages, size_t nbytes)
{
    if (nbytes < MAPPED_MIN_NBYTES)
        free(pages);
    else if (pages)
        munmap(pages, nbytes);
}

void cz_pages_touch(void *pages, size_t nbytes)
{
    const size_t page_nbytes = (size_t)sysconf(_SC_PAGESIZE);
    char *bytes = pages;
#pragma omp parallel for schedule(static) if (nbytes >= THREADED_MIN_NBYTES && cz_has_threads())
    for (size_t offset = 0; offset < nbytes; offset += page_nbytes)
        bytes[offset] = 0;
}

void cz_zero_threaded(void *dst, size_t nbytes)
{
    if (nbytes < THREADED_MIN_NBYTES) {
        memset(dst, 0, nbytes);
        return;
    }
#pragma omp parallel for schedule(static) if (cz_has_threads())
    for (size_t offset = 0; offset < nbytes; offset += CZ_HUGE_PAGE_NBYTES)
        memset((char *)dst + offset, 0, cz_min(CZ_HUGE_PAGE_NBYTES, nbytes - offset));
}

/* Where a sanitizer or a preloaded library has replaced malloc(), the first malloc_trim() is what
 * sets up glibc's own heap, and a second thread that enters meanwhile crashes. */
void cz_return_freed_memory(void)
{
#ifdef __GLIBC__
    static pthread_mutex_t one_at_a_time = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&one_at_a_time);
    malloc_trim(0);
    pthread_mutex_unlock(&one_at_a_time);
#endif
}

void cz_copy_past_caches(void *dst, const void *src, size_t nbytes)
{
    char *to = dst;
    const char *from = src;
    size_t done = 0;
#ifdef __SSE2__
    done = cz_min(nbytes, cz_round_up((uintptr_t)to, ALIGNMENT_NBYTES) - (uintptr_t)to);
    memcpy(to, from, done);
    for (; nbytes - done >= ALIGNMENT_NBYTES; done += ALIGNMENT_NBYTES) {
#pragma GCC unroll 4
        for (size_t i = 0; i < ALIGNMENT_NBYTES; i += sizeof(__m128i))
            _mm_stream_si128((void *)(to + done + i),
                             _mm_loadu_si128((const void *)(from + done + i)));
    }
    _mm_sfence();
#endif
    memcpy(to + done, from + done, nbytes - done);
}
