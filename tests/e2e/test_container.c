/* --nproc under the limits of a container. They cannot be lifted, so no other test is here. */
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include "core/numbers.h"
#include "tests/e2e/results.h"
#include "tests/support/support.h"

/* For this process and all that it starts. */
static void forbid_reading_other_processes(void)
{
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    const struct sock_fprog filter = {CZ_LENGTH(rules), rules};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 ||
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) != 0)
        skip();
}

static outcome train_on_two_ranks(const char *out)
{
    return run_command(WITH(from_scratch(out), "--nproc", "2", "--zero_stage", "3"), 0);
}

static void ranks_need_not_read_each_others_memory(void **state)
{
    (void)state;
    const char *free_out = scratch_folder();
    const char *confined_out = scratch_folder();
    train_on_two_ranks(free_out);
    forbid_reading_other_processes();
    /* Open MPI would print "Read -1, expected 4096, errno = 1" for each large message. */
    assert_int_equal(count_occurrences(train_on_two_ranks(confined_out).err, "errno"), 0);
    assert_same_file(consolidate(free_out), consolidate(confined_out));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ranks_need_not_read_each_others_memory),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
