#include "core/memory.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "core/device/device.h"
#include "tests/support/support.h"

/* AddressSanitizer calls this. It would otherwise abort where the C library returns NULL. */
/* NOLINTNEXTLINE(bugprone-reserved-identifier) */
__attribute__((visibility("default"))) const char *__asan_default_options(void);
const char *__asan_default_options(void)
{
    return "allocator_may_return_null=1";
}

static void new_items_are_zeroed_even_if_there_are_none(void **state)
{
    (void)state;
    uint64_t *items = NULL;
    assert_ok(CZ_NEW(items, 0, &err));
    free(items);
    assert_ok(CZ_NEW(items, 3, &err));
    assert_memory_equal(items, (uint64_t[3]){0}, 3 * sizeof *items);
    free(items);
    assert_fails(CZ_NEW(items, (size_t)1 << 61, &err), CZ_ERR_MEMORY, "out of memory", "16.0 EiB");
    free(items);
}

static void an_array_grows_by_doubling_and_survives_a_failure(void **state)
{
    (void)state;
    size_t *items = NULL;
    size_t capacity = 0;
    size_t n_growths = 0;
    for (size_t i = 0; i < 1000; i++) {
        const size_t before = capacity;
        assert_ok(CZ_RESERVE(items, capacity, i + 1, &err));
        n_growths += capacity != before;
        items[i] = i;
    }
    assert_in_range(n_growths, 1, 11);
    assert_fails(CZ_RESERVE(items, capacity, SIZE_MAX / 4, &err), CZ_ERR_MEMORY, "out of memory");
    assert_in_range(capacity, 1000, 2000);
    for (size_t i = 0; i < 1000; i++)
        assert_int_equal(items[i], i);
    free(items);
}

static void pages_are_aligned_and_whole(void **state)
{
    (void)state;
    const size_t sizes[] = {0, 1, CZ_MIB - 1, CZ_MIB, 2 * CZ_MIB, 5 * CZ_MIB + 1};
    for (size_t i = 0; i < CZ_LENGTH(sizes); i++) {
        void *pages = NULL;
        assert_ok(cz_pages_alloc(sizes[i], &pages, &err));
        assert_non_null(pages);
        assert_int_equal((uintptr_t)pages % 64, 0);
        memset(pages, 1, sizes[i]);
        cz_pages_free(pages, sizes[i]);
        cz_pages_free(NULL, sizes[i]);
    }
}

static void threads_zero_exactly_their_bytes(void **state)
{
    (void)state;
    const size_t sizes[] = {0, 5, 2 * CZ_HUGE_PAGE_NBYTES, 3 * CZ_HUGE_PAGE_NBYTES + 7};
    for (size_t i = 0; i < CZ_LENGTH(sizes); i++) {
        char *bytes = scratch_alloc(sizes[i] + 2, 1);
        memset(bytes, 1, sizes[i] + 2);
        cz_zero_threaded(bytes + 1, sizes[i]);
        assert_int_equal(bytes[0], 1);
        assert_ptr_equal(memchr(bytes + 1, 1, sizes[i] + 1), bytes + 1 + sizes[i]);
    }
}

static void touched_pages_are_resident(void **state)
{
    (void)state;
    const size_t nbytes = 3 * CZ_HUGE_PAGE_NBYTES + 1;
    const size_t n_pages = cz_divide_up(nbytes, (size_t)sysconf(_SC_PAGESIZE));
    unsigned char *is_resident = scratch_alloc(n_pages, 1);
    void *pages = NULL;
    assert_ok(cz_pages_alloc(nbytes, &pages, &err));
    cz_pages_touch(pages, nbytes);
    assert_int_equal(mincore(pages, nbytes, is_resident), 0);
    for (size_t i = 0; i < n_pages; i++)
        assert_true(is_resident[i] & 1);
    cz_pages_free(pages, nbytes);
}

static void a_copy_past_the_caches_moves_exactly_its_bytes(void **state)
{
    (void)state;
    unsigned char src[256];
    for (size_t i = 0; i < sizeof src; i++)
        src[i] = (unsigned char)(i + 1);
    for (size_t offset = 0; offset < 64; offset++) {
        for (size_t nbytes = 0; nbytes < 200; nbytes++) {
            unsigned char dst[300] = {0};
            unsigned char expected[300] = {0};
            cz_copy_past_caches(dst + offset, src + 3, nbytes);
            memcpy(expected + offset, src + 3, nbytes);
            assert_memory_equal(dst, expected, sizeof dst);
        }
    }
}

static void too_many_pages_are_refused(void **state)
{
    (void)state;
    const size_t sizes[] = {(size_t)1 << 60, PTRDIFF_MAX, SIZE_MAX};
    for (size_t i = 0; i < CZ_LENGTH(sizes); i++) {
        cz_buffer buffer;
        assert_fails(cz_buffer_alloc(cz_cpu_device(), sizes[i], &buffer, &err), CZ_ERR_MEMORY,
                     "EiB");
        assert_null(buffer.data);
        cz_buffer_free(&buffer);
    }
}

static void the_cpu_device_copies_and_zeroes(void **state)
{
    (void)state;
    const cz_device *cpu = cz_cpu_device();
    cz_buffer buffer;
    char text[4];
    assert_ok(cz_buffer_alloc(cpu, 4, &buffer, &err));
    assert_ok(cpu->copy(cpu->context, buffer.data, "abcd", 4, CZ_HOST_TO_DEVICE, NULL, &err));
    assert_ok(cpu->zero(cpu->context, buffer.data, 2, NULL, &err));
    assert_ok(cpu->copy(cpu->context, text, buffer.data, 4, CZ_DEVICE_TO_HOST, NULL, &err));
    assert_memory_equal(text, "\0\0cd", 4);
    cz_buffer_free(&buffer);
    assert_null(buffer.data);
}

static void *return_memory_together(void *n_waiting)
{
    atomic_fetch_sub((atomic_int *)n_waiting, 1);
    while (atomic_load((atomic_int *)n_waiting) > 0)
        sched_yield();
    cz_return_freed_memory();
    return NULL;
}

/* Only a process's first call can go wrong, and only under ASan, in a few tries of a hundred. */
static void threads_may_return_memory_at_once(void **state)
{
    (void)state;
    for (size_t i = 0; i < 500; i++) {
        const pid_t child = fork();
        if (child == 0) {
            atomic_int n_waiting = 2;
            pthread_t other;
            signal(SIGSEGV, SIG_DFL);
            if (pthread_create(&other, NULL, return_memory_together, &n_waiting) != 0)
                _exit(1);
            return_memory_together(&n_waiting);
            _exit(pthread_join(other, NULL));
        }
        int wait_status = -1;
        assert_int_equal(waitpid(child, &wait_status, 0), child);
        assert_int_equal(wait_status, 0);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(new_items_are_zeroed_even_if_there_are_none),
        cmocka_unit_test(an_array_grows_by_doubling_and_survives_a_failure),
        cmocka_unit_test(pages_are_aligned_and_whole),
        cmocka_unit_test(threads_zero_exactly_their_bytes),
        cmocka_unit_test(touched_pages_are_resident),
        cmocka_unit_test(a_copy_past_the_caches_moves_exactly_its_bytes),
        cmocka_unit_test(too_many_pages_are_refused),
        cmocka_unit_test(the_cpu_device_copies_and_zeroes),
        cmocka_unit_test(threads_may_return_memory_at_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
