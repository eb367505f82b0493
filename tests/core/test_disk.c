#include <errno.h>
#include <fcntl.h>
#include <liburing.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "core/device/disk.h"
#include "core/worker.h"
#include "tests/core/small_disk.h"
#include "tests/support/support.h"

#define BLOCK CZ_DISK_ALIGNMENT_NBYTES
#define MAX_NBYTES (5 * CZ_MIB) /* More than a bounce buffer, or a piece of a transfer, holds. */
#define SKIPPED 77

/* ---- The linker sends the disk's calls through these, which hinder them on request ---- */

static bool hinders;
static test_rng hindrance = {7, 0};

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
ssize_t __real_pread(int handle, void *dst, size_t nbytes, off_t offset);
ssize_t __wrap_pread(int handle, void *dst, size_t nbytes, off_t offset);
ssize_t __real_pwrite(int handle, const void *src, size_t nbytes, off_t offset);
ssize_t __wrap_pwrite(int handle, const void *src, size_t nbytes, off_t offset);
int __real_io_uring_submit(struct io_uring *ring);
int __wrap_io_uring_submit(struct io_uring *ring);

static size_t shortened(size_t nbytes)
{
    return hinders ? BLOCK * (1 + rng_below(&hindrance, nbytes / BLOCK)) : nbytes;
}

static bool is_interrupted(void)
{
    if (!hinders || !rng_chance(&hindrance, 0.3))
        return false;
    errno = rng_chance(&hindrance, 0.5) ? EINTR : EAGAIN;
    return true;
}

ssize_t __wrap_pread(int handle, void *dst, size_t nbytes, off_t offset)
{
    return is_interrupted() ? -1 : __real_pread(handle, dst, shortened(nbytes), offset);
}

ssize_t __wrap_pwrite(int handle, const void *src, size_t nbytes, off_t offset)
{
    return is_interrupted() ? -1 : __real_pwrite(handle, src, shortened(nbytes), offset);
}

int __wrap_io_uring_submit(struct io_uring *ring)
{
    for (unsigned i = ring->sq.sqe_head; hinders && i != ring->sq.sqe_tail; i++) {
        struct io_uring_sqe *entry = &ring->sq.sqes[i & *ring->sq.kring_mask];
        entry->len = (unsigned)shortened(entry->len);
        if (rng_chance(&hindrance, 0.2))
            entry->fd = -1;
    }
    return is_interrupted() ? -errno : __real_io_uring_submit(ring);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

/* ---- Helpers ---- */

static const cz_disk *open_disk(const char *dir)
{
    const cz_disk *disk = NULL;
    assert_ok(cz_disk_open(dir, &disk, &err));
    return disk;
}

static cz_buffer allocate(const cz_disk *disk, size_t nbytes)
{
    cz_buffer buffer = {0};
    assert_ok(cz_buffer_alloc(&disk->device, nbytes, &buffer, &err));
    return buffer;
}

static char *aligned_scratch(size_t nbytes)
{
    char *memory = scratch_alloc(nbytes + BLOCK, 1);
    return memory + cz_round_up((uintptr_t)memory, BLOCK) - (uintptr_t)memory;
}

static char *random_scratch(size_t nbytes)
{
    char *memory = aligned_scratch(nbytes);
    for (size_t i = 0; i < nbytes / sizeof(uint64_t); i++)
        memcpy(memory + i * sizeof(uint64_t), &(uint64_t){cz_mix(1, i)}, sizeof(uint64_t));
    return memory;
}

static void start(const cz_disk *disk, cz_transfer transfer, size_t tag)
{
    assert_ok(disk->start(disk->device.context, &transfer, tag, &err));
}

static void assert_holds(const cz_buffer *buffer, const char *expected)
{
    static char *actual;
    if (!actual)
        actual = aligned_scratch(MAX_NBYTES);
    assert_ok(
        cz_copy_now(buffer->device, actual, buffer->data, buffer->nbytes, CZ_DEVICE_TO_HOST, &err));
    assert_true(memcmp(actual, expected, buffer->nbytes) == 0);
}

/* The descriptor of the disk's file. */
static int handle_in(const char *dir)
{
    const char *name = strrchr(dir, '/');
    for (int handle = 0; handle < 256; handle++) {
        char target[PATH_MAX] = "";
        if (readlink(scratch_format("/proc/self/fd/%d", handle), target, sizeof target - 1) > 0 &&
            strstr(target, name))
            return handle;
    }
    test_fail("no file is open in %s", dir);
}

static struct stat stat_of_file_in(const char *dir)
{
    struct stat status;
    assert_int_equal(fstat(handle_in(dir), &status), 0);
    return status;
}

/* Runs a test that changes its process for good in a child, and returns how the child ended. */
static int status_of_child(void (*test)(const char *dir), const char *dir)
{
    const pid_t child = fork();
    assert_true(child >= 0);
    if (child == 0) {
        setenv("CMOCKA_TEST_ABORT", "1", 1);
        test(dir);
        _exit(0);
    }
    int status = 0;
    assert_int_equal(waitpid(child, &status, 0), child);
    return status;
}

static void run_in_child(void (*test)(const char *dir))
{
    const int status = status_of_child(test, scratch_folder());
    if (WIFEXITED(status) && WEXITSTATUS(status) == SKIPPED)
        skip();
    assert_int_equal(status, 0);
}

/* Makes a system call fail: always, or if the low word of that argument has one of `bits`. */
static void forbid(unsigned call, size_t argument, unsigned bits, unsigned code)
{
    const size_t place = offsetof(struct seccomp_data, args) + argument * sizeof(uint64_t);
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, (unsigned)place),
        BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, bits, 0, bits != 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | code),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    const struct sock_fprog program = {.len = CZ_LENGTH(rules), .filter = rules};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 ||
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) != 0)
        _exit(SKIPPED);
}

/* ---- The disk against plain arrays ---- */

typedef struct model {
    const cz_disk *disk;
    test_rng rng;
    cz_buffer buffers[3];
    char *twins[3];
    const char *noise;
    char *landing;
} model;

/* At most `limit`: often tiny, and often whole blocks. */
static size_t draw_size(test_rng *rng, size_t limit)
{
    const size_t most = rng_chance(rng, 0.4) ? cz_min(limit, 3 * BLOCK) : limit;
    const size_t size = rng_below(rng, most + 1);
    return rng_chance(rng, 0.4) ? size - size % BLOCK : size;
}

static void reallocate(model *m, size_t index)
{
    cz_buffer_free(&m->buffers[index]);
    m->buffers[index] = allocate(m->disk, draw_size(&m->rng, MAX_NBYTES));
    assert_int_equal((uintptr_t)m->buffers[index].data % BLOCK, 0);
    memset(m->twins[index], 0, m->buffers[index].nbytes);
}

/* Writes the first part of an allocation while it reads the rest. */
static void transfer_both_ways(model *m, size_t index)
{
    const size_t n_blocks = m->buffers[index].nbytes / BLOCK;
    const size_t written = BLOCK * rng_below(&m->rng, n_blocks + 1);
    const size_t read = BLOCK * n_blocks - written;
    const size_t tags[] = {rng_below(&m->rng, CZ_DISK_N_TAGS), rng_below(&m->rng, CZ_DISK_N_TAGS)};
    const char *src = m->noise + BLOCK * rng_below(&m->rng, 3);
    char *data = m->buffers[index].data;

    start(m->disk, (cz_transfer){data, src, written, CZ_HOST_TO_DEVICE}, tags[0]);
    start(m->disk, (cz_transfer){m->landing, data + written, read, CZ_DEVICE_TO_HOST}, tags[1]);
    assert_ok(m->disk->finish(m->disk->device.context, tags[1], &err));
    assert_true(memcmp(m->landing, m->twins[index] + written, read) == 0);
    assert_ok(m->disk->finish(m->disk->device.context, tags[0], &err));
    memcpy(m->twins[index], src, written);
}

static void do_something(model *m)
{
    const cz_device *device = &m->disk->device;
    const size_t index = rng_below(&m->rng, CZ_LENGTH(m->buffers));
    const size_t other = (index + 1) % CZ_LENGTH(m->buffers);
    const size_t offset = draw_size(&m->rng, m->buffers[index].nbytes);
    const size_t shift = draw_size(&m->rng, 2 * BLOCK);
    size_t nbytes = draw_size(&m->rng, m->buffers[index].nbytes - offset);
    char *data = (char *)m->buffers[index].data + offset;
    char *twin = m->twins[index] + offset;
    char *landing = m->landing + shift;

    switch (rng_below(&m->rng, 9)) {
    case 0:
        reallocate(m, index);
        break;
    case 1:
        assert_ok(device->zero(device->context, data, nbytes, NULL, &err));
        memset(twin, 0, nbytes);
        break;
    case 2:
        transfer_both_ways(m, index);
        break;
    case 3:
        nbytes = cz_min(nbytes, m->buffers[other].nbytes);
        assert_ok(
            cz_copy_now(device, data, m->buffers[other].data, nbytes, CZ_DEVICE_TO_DEVICE, &err));
        memcpy(twin, m->twins[other], nbytes);
        break;
    case 4:
    case 5:
        landing[nbytes] = 'x';
        assert_ok(device->read_aside(device->context, landing, data, nbytes, NULL, &err));
        assert_true(memcmp(landing, twin, nbytes) == 0 && landing[nbytes] == 'x');
        break;
    default:
        assert_ok(cz_copy_now(device, data, m->noise + shift, nbytes, CZ_HOST_TO_DEVICE, &err));
        memcpy(twin, m->noise + shift, nbytes);
    }
    assert_holds(&m->buffers[index], m->twins[index]);
}

/* Takes the disk over. */
static void compare_with_arrays(const cz_disk *disk, uint64_t seed)
{
    const char *seeds = getenv("CZ_TEST_SEEDS");
    model m = {
        .disk = disk,
        .rng = {seed, 0},
        .noise = random_scratch(MAX_NBYTES + 2 * BLOCK),
        .landing = aligned_scratch(MAX_NBYTES + 3 * BLOCK),
    };
    for (size_t i = 0; i < CZ_LENGTH(m.buffers); i++) {
        m.twins[i] = scratch_alloc(MAX_NBYTES, 1);
        reallocate(&m, i);
    }
    const size_t n_operations = 150 * (seeds ? strtoul(seeds, NULL, 10) : 1);
    for (size_t i = 0; i < n_operations; i++)
        do_something(&m);
    for (size_t i = 0; i < CZ_LENGTH(m.buffers); i++) {
        assert_holds(&m.buffers[i], m.twins[i]);
        cz_buffer_free(&m.buffers[i]);
    }
    disk->close(disk->device.context);
}

static void it_holds_what_arrays_would(void **state)
{
    (void)state;
    compare_with_arrays(open_disk(scratch_folder()), 1);
}

static void hindered(const char *dir)
{
    hinders = true;
    compare_with_arrays(open_disk(dir), 2);
}

static void short_and_interrupted_transfers_go_on(void **state)
{
    (void)state;
    run_in_child(hindered);
}

static void without_io_uring(const char *dir)
{
    forbid(SYS_io_uring_setup, 0, 0, EPERM);
    const cz_disk *disk = open_disk(dir);
    assert_non_null(disk->warning);
    assert_contains(disk->warning, "io_uring is not available (Operation not permitted)");
    compare_with_arrays(disk, 3);
}

static void it_works_and_warns_without_io_uring(void **state)
{
    (void)state;
    run_in_child(without_io_uring);
}

static void on_a_poor_file_system(const char *dir)
{
    forbid(SYS_openat, 2, O_TMPFILE & ~O_DIRECTORY, EOPNOTSUPP);
    forbid(SYS_fcntl, 2, O_DIRECT, EINVAL);
    forbid(SYS_fallocate, 0, 0, EOPNOTSUPP);
    const cz_disk *disk = open_disk(dir);
    assert_string_equal(list_folder(dir), "");
    assert_non_null(disk->warning);
    if (!strstr(disk->warning, "io_uring"))
        assert_contains(disk->warning, "has no direct I/O");
    compare_with_arrays(disk, 4);
}

static void it_works_without_direct_io_fallocate_and_unnamed_files(void **state)
{
    (void)state;
    run_in_child(on_a_poor_file_system);
}

static void without_holes(const char *dir)
{
    forbid(SYS_fallocate, 1, FALLOC_FL_PUNCH_HOLE, EOPNOTSUPP);
    compare_with_arrays(open_disk(dir), 5);
}

static void room_that_cannot_be_given_back_is_zeroed_for_its_next_use(void **state)
{
    (void)state;
    run_in_child(without_holes);
}

/* ---- Threads ---- */

typedef struct job {
    const cz_disk *disk;
    char *dst;
    const char *src;
    size_t nbytes;
    cz_status status;
} job;

static void start_each_block(void *state)
{
    job *j = state;
    for (size_t done = 0; done < j->nbytes && j->status == CZ_OK; done += BLOCK) {
        const cz_transfer transfer = {j->dst + done, j->src + done, BLOCK, CZ_HOST_TO_DEVICE};
        j->status = j->disk->start(j->disk->device.context, &transfer, 0, NULL);
    }
}

/* They are also more than the queue holds. */
static void transfers_outlive_the_thread_that_started_them(void **state)
{
    (void)state;
    const cz_disk *disk = open_disk(scratch_folder());
    cz_buffer buffer = allocate(disk, MAX_NBYTES);
    job j = {disk, buffer.data, random_scratch(MAX_NBYTES), MAX_NBYTES, CZ_OK};
    cz_worker worker = {0};
    cz_worker_start(&worker, start_each_block, &j);
    cz_worker_join(&worker);
    assert_int_equal(j.status, CZ_OK);
    assert_ok(disk->finish(disk->device.context, 0, &err));
    assert_holds(&buffer, j.src);
    cz_buffer_free(&buffer);
    disk->close(disk->device.context);
}

#define STRIPE_NBYTES ((size_t)16)

static void write_every_other_stripe(void *state)
{
    job *j = state;
    for (size_t done = 0; done < j->nbytes && j->status == CZ_OK; done += 2 * STRIPE_NBYTES)
        j->status = cz_copy_now(&j->disk->device, j->dst + done, j->src + done, STRIPE_NBYTES,
                                CZ_HOST_TO_DEVICE, NULL);
}

static void two_threads_may_write_parts_of_one_block(void **state)
{
    (void)state;
    const cz_disk *disk = open_disk(scratch_folder());
    cz_buffer buffer = allocate(disk, BLOCK);
    job even = {disk, buffer.data, random_scratch(BLOCK), BLOCK, CZ_OK};
    job odd = {disk, even.dst + STRIPE_NBYTES, even.src + STRIPE_NBYTES, BLOCK, CZ_OK};
    cz_worker worker = {0};
    cz_worker_start(&worker, write_every_other_stripe, &odd);
    write_every_other_stripe(&even);
    cz_worker_join(&worker);
    assert_true(even.status == CZ_OK && odd.status == CZ_OK);
    assert_holds(&buffer, even.src);
    cz_buffer_free(&buffer);
    disk->close(disk->device.context);
}

/* ---- Room, and failures ---- */

static void freed_room_is_given_back_and_used_again(void **state)
{
    (void)state;
    const char *dir = scratch_folder();
    const cz_disk *disk = open_disk(dir);
    cz_buffer old = allocate(disk, CZ_MIB);
    for (size_t i = 0; i < 20; i++) {
        const cz_buffer new = allocate(disk, CZ_MIB);
        cz_buffer_free(&old);
        old = new;
    }
    assert_int_equal(stat_of_file_in(dir).st_size, 2 * CZ_MIB);
    cz_buffer_free(&old);
    assert_true((size_t)stat_of_file_in(dir).st_blocks * 512 < CZ_MIB);
    disk->close(disk->device.context);
}

static void on_a_small_disk(const char *dir)
{
    if (!mount_small_disk(dir))
        _exit(SKIPPED);
    const cz_disk *disk = open_disk(dir);
    assert_non_null(disk->warning); /* It is a tmpfs. */
    assert_contains(disk->warning, scratch_format("%s lies in RAM", dir));
    cz_buffer first = allocate(disk, 3 * CZ_MIB);
    cz_buffer second = {0};
    assert_fails(cz_buffer_alloc(&disk->device, 2 * CZ_MIB, &second, &err), CZ_ERR_IO, dir,
                 "is full", "at least 5.0 MiB", "4.0 MiB is free", "nvme_path");
    cz_buffer_free(&first);
    second = allocate(disk, 4 * CZ_MIB);
    assert_holds(&second, aligned_scratch(4 * CZ_MIB));
}

static void a_full_disk_shows_at_the_allocation(void **state)
{
    (void)state;
    const char *dir = scratch_folder();
    const cz_disk *disk = open_disk(dir);
    cz_buffer buffer = {0};
    assert_fails(cz_buffer_alloc(&disk->device, SIZE_MAX, &buffer, &err), CZ_ERR_IO, dir,
                 "nvme_path");
    disk->close(disk->device.context);
    run_in_child(on_a_small_disk);
}

static void with_a_limit_on_files(const char *dir)
{
    const cz_disk *disk = open_disk(dir);
    const cz_buffer buffer = allocate(disk, 2 * CZ_MIB);
    const char *src = aligned_scratch(2 * CZ_MIB);
    assert_int_equal(setrlimit(RLIMIT_FSIZE, &(struct rlimit){CZ_MIB, CZ_MIB}), 0);

    cz_buffer more = {0};
    assert_fails(cz_buffer_alloc(&disk->device, CZ_MIB, &more, &err), CZ_ERR_IO, dir, "3.0 MiB",
                 "1.0 MiB", "ulimit -f");

    signal(SIGXFSZ, SIG_IGN);
    assert_fails(cz_copy_now(&disk->device, buffer.data, src, 2 * CZ_MIB, CZ_HOST_TO_DEVICE, &err),
                 CZ_ERR_IO, "cannot write", dir, strerror(EFBIG));
    start(disk, (cz_transfer){buffer.data, src, 2 * CZ_MIB, CZ_HOST_TO_DEVICE}, 0);
    assert_fails(disk->finish(disk->device.context, 0, &err), CZ_ERR_IO, "cannot write", dir,
                 strerror(EFBIG));
}

static void a_refused_write_is_an_error(void **state)
{
    (void)state;
    run_in_child(with_a_limit_on_files);
}

static void a_failed_read_is_an_error_of_its_tag_alone(void **state)
{
    (void)state;
    const char *dir = scratch_folder();
    const cz_disk *disk = open_disk(dir);
    void *context = disk->device.context;
    cz_buffer buffer = allocate(disk, MAX_NBYTES);
    char *dst = aligned_scratch(MAX_NBYTES + BLOCK);
    assert_int_equal(ftruncate(handle_in(dir), CZ_MIB), 0);

    assert_fails(
        cz_copy_now(&disk->device, dst + 2, buffer.data, MAX_NBYTES, CZ_DEVICE_TO_HOST, &err),
        CZ_ERR_IO, "cannot read", dir, "cut short", "nvme_path");
    start(disk, (cz_transfer){dst + BLOCK, buffer.data, MAX_NBYTES, CZ_DEVICE_TO_HOST}, 1);
    start(disk, (cz_transfer){dst, buffer.data, BLOCK, CZ_DEVICE_TO_HOST}, 2);
    assert_ok(disk->finish(context, 2, &err));
    assert_fails(disk->finish(context, 1, &err), CZ_ERR_IO, "cannot read", dir, "cut short");
    assert_ok(disk->finish(context, 1, &err));
    cz_buffer_free(&buffer);
    disk->close(context);
}

static void killed_at_work(const char *dir)
{
    const cz_disk *disk = open_disk(dir);
    const cz_buffer buffer = allocate(disk, CZ_MIB);
    start(disk, (cz_transfer){buffer.data, aligned_scratch(CZ_MIB), CZ_MIB, CZ_HOST_TO_DEVICE}, 0);
    raise(SIGKILL);
}

static void it_makes_its_folder_and_leaves_it_empty_even_if_killed(void **state)
{
    (void)state;
    const char *dir = scratch_format("%s/a/b", scratch_folder());
    assert_int_equal(status_of_child(killed_at_work, dir), SIGKILL);
    assert_string_equal(list_folder(dir), "");
}

static void a_path_that_is_no_folder_is_refused(void **state)
{
    (void)state;
    const char *path = scratch_file("file", "");
    const cz_disk *disk = NULL;
    assert_fails(cz_disk_open(path, &disk, &err), CZ_ERR_IO, "nvme_path", path);
    assert_null(disk);
}

static void without_permission(const char *dir)
{
    forbid(SYS_openat, 2, O_EXCL, EACCES); /* A folder's mode would not stop root. */
    const cz_disk *disk = NULL;
    assert_fails(cz_disk_open(dir, &disk, &err), CZ_ERR_IO, "nvme_path",
                 scratch_format("a file in %s: Permission denied", dir));
}

static void a_folder_that_takes_no_file_is_named(void **state)
{
    (void)state;
    run_in_child(without_permission);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(it_holds_what_arrays_would),
        cmocka_unit_test(short_and_interrupted_transfers_go_on),
        cmocka_unit_test(it_works_and_warns_without_io_uring),
        cmocka_unit_test(it_works_without_direct_io_fallocate_and_unnamed_files),
        cmocka_unit_test(room_that_cannot_be_given_back_is_zeroed_for_its_next_use),
        cmocka_unit_test(transfers_outlive_the_thread_that_started_them),
        cmocka_unit_test(two_threads_may_write_parts_of_one_block),
        cmocka_unit_test(freed_room_is_given_back_and_used_again),
        cmocka_unit_test(a_full_disk_shows_at_the_allocation),
        cmocka_unit_test(a_refused_write_is_an_error),
        cmocka_unit_test(a_failed_read_is_an_error_of_its_tag_alone),
        cmocka_unit_test(it_makes_its_folder_and_leaves_it_empty_even_if_killed),
        cmocka_unit_test(a_path_that_is_no_folder_is_refused),
        cmocka_unit_test(a_folder_that_takes_no_file_is_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
