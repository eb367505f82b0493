#include "tools/zero_train/launch.h"

#include <errno.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "core/files.h"
#include "core/folders.h"
#include "core/memory.h"
#include "core/numbers.h"
#include "tools/zero_train/parent_socket.h"
#include "tools/zero_train/supervise.h"
#include "tools/zero_train/task_count.h"

#define ARGUMENT_VARIABLE "CZ_LAUNCH_ARG_%d"
#define COLUMNS_VARIABLE "CZ_LAUNCH_COLUMNS"
#define DEFAULT_COLUMNS 80
#define MIN_FILE_LIMIT_NBYTES (8 * CZ_MIB)

static cz_label argument_variable(int index)
{
    cz_label name;
    snprintf(name.text, sizeof name.text, ARGUMENT_VARIABLE, index);
    return name;
}

cz_status cz_launcher_command_line(cz_command_line *out, cz_error *err)
{
    *out = (cz_command_line){0};
    while (getenv(argument_variable(out->argc).text))
        out->argc++;
    if (out->argc == 0)
        return CZ_OK;
    CZ_TRY(CZ_NEW(out->argv, (size_t)out->argc + 1, err));
    for (int i = 0; i < out->argc; i++)
        out->argv[i] = getenv(argument_variable(i).text);
    const char *columns = getenv(COLUMNS_VARIABLE);
    out->columns = columns ? strtoull(columns, NULL, 10) : 0;
    return CZ_OK;
}

/* Open MPI shares memory through files of a few MiB, and mpirun may hang if it cannot make them. */
static cz_status check_file_limit(cz_error *err)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) != 0 || limit.rlim_cur >= MIN_FILE_LIMIT_NBYTES)
        return CZ_OK;
    return cz_fail(
        err, CZ_ERR_IO,
        "--nproc needs files of up to %s for Open MPI, but the limit on file size is %s; "
        "raise it (ulimit -f), or leave --nproc out",
        cz_bytes_text(MIN_FILE_LIMIT_NBYTES).text, cz_bytes_text((double)limit.rlim_cur).text);
}

/* Jobs of one user would otherwise share a folder, which one may remove as another enters it. */
static cz_status make_session_folder(char path[PATH_MAX], cz_error *err)
{
    const char *base = getenv("TMPDIR");
    base = base && base[0] ? base : "/tmp";
    snprintf(path, PATH_MAX, "%s/czero-XXXXXX", base);
    if (mkdtemp(path))
        return CZ_OK;
    return cz_fail(err, CZ_ERR_IO, "--nproc cannot make a folder in %s: %s; set TMPDIR to another",
                   base, strerror(errno));
}

/* Open MPI saves a copy by reading another rank's memory, and does not ask first whether a
 * container forbids that. A child needs the same permission to read its parent as a sibling. */
static bool may_read_other_processes(void)
{
    const pid_t parent = getpid();
    const pid_t child = fork();
    if (child == 0) {
        char byte = 0;
        const struct iovec place = {&byte, sizeof byte};
        _exit(process_vm_readv(parent, &place, 1, &place, 1, 0) > 0 ? EXIT_SUCCESS : EXIT_FAILURE);
    }
    int status = 0;
    return child > 0 && waitpid(child, &status, 0) == child && WIFEXITED(status) &&
           WEXITSTATUS(status) == EXIT_SUCCESS;
}

static cz_status prepare_environment(int argc, char *const *argv, const char *session_folder,
                                     cz_error *err)
{
    /* Open MPI's settings for ranks on one machine. Those that the user has set stay. Versions 4
     * and 5 each ignore the other's, whereas either would refuse the other's flags. */
    static const char *const defaults[][2] = {
        {"OMPI_MCA_pml", "ob1"}, /* Shared memory alone: probing for networks takes a while. */
        {"OMPI_MCA_btl", "self,vader"},
        {"OMPI_MCA_mpi_yield_when_idle", "1"}, /* There may be more ranks than cores. */
        {"OMPI_MCA_orte_execute_quiet", "1"},  /* The ranks report their own failures. */
        {"PRTE_MCA_prte_execute_quiet", "1"},
    };
    cz_forget_launcher();
    /* Also if we are killed, version 4 removes this folder, and version 5 empties it. */
    bool failed = !getenv("OMPI_MCA_orte_tmpdir_base") &&
                  setenv("OMPI_MCA_orte_top_session_dir", session_folder, false) != 0;
    failed |= setenv("PRTE_MCA_prte_tmpdir_base", session_folder, false) != 0;
    for (size_t i = 0; i < CZ_LENGTH(defaults); i++)
        failed |= setenv(defaults[i][0], defaults[i][1], false) != 0;
    if (!may_read_other_processes()) {
        failed |= setenv("OMPI_MCA_btl_vader_single_copy_mechanism", "none", false) != 0;
        failed |= setenv("OMPI_MCA_smsc", "^cma", false) != 0;
    }
    for (int i = 0; i < argc; i++)
        failed |= setenv(argument_variable(i).text, argv[i], true) != 0;
    if (isatty(STDERR_FILENO)) {
        struct winsize window = {0};
        char columns[16];
        ioctl(STDERR_FILENO, TIOCGWINSZ, &window);
        snprintf(columns, sizeof columns, "%d", window.ws_col ? window.ws_col : DEFAULT_COLUMNS);
        failed |= setenv(COLUMNS_VARIABLE, columns, true) != 0;
    }
    return failed ? cz_fail(err, CZ_ERR_MEMORY, "out of memory while starting the ranks") : CZ_OK;
}

/* In the child. After SIGTERM or SIGINT, mpirun would kill the ranks before they have saved. So it
 * gets a process group of its own, and keeps our signals blocked for a scheduler that signals
 * every process of the job. SIGHUP still ends it. */
_Noreturn static void become_mpirun(size_t n_ranks, char *program, pid_t parent)
{
    char count[24];
    snprintf(count, sizeof count, "%zu", n_ranks);
    char *arguments[] = {
        CZ_MPIRUN,
        "--allow-run-as-root",
        "--oversubscribe",
        "--bind-to",
        "none",
        "--stdin",
        "none",
        "--host",
        "localhost",
        "-n",
        count,
        program,
        NULL,
    };
    setpgid(0, 0);
    signal(SIGHUP, SIG_DFL);
    signal(SIGTTOU, SIG_IGN);
    sigset_t blocked = cz_supervised_signals();
    sigdelset(&blocked, SIGCHLD);
    sigprocmask(SIG_SETMASK, &blocked, NULL);
    prctl(PR_SET_PDEATHSIG, SIGHUP);
    if (getppid() != parent)
        _exit(CZ_EXIT_NO_MPIRUN);
    execvp(arguments[0], arguments);
    arguments[0] = "mpirun";
    execvp(arguments[0], arguments);
    _exit(CZ_EXIT_NO_MPIRUN);
}

static cz_status run_mpirun(size_t n_ranks, char *program, int listener, int *exit_status,
                            cz_error *err)
{
    const pid_t parent = getpid();
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    const pid_t child = fork();
    if (child < 0)
        return cz_fail(err, CZ_ERR_COMM, "cannot start mpirun: %s; end some other processes",
                       strerror(errno));
    if (child == 0)
        become_mpirun(n_ranks, program, parent);
    return cz_supervise(child, listener, n_ranks, exit_status, err);
}

cz_status cz_launch_ranks(size_t n_ranks, int argc, char *const *argv, int *exit_status,
                          cz_error *err)
{
    char program[PATH_MAX] = "";
    char session_folder[PATH_MAX];
    if (readlink("/proc/self/exe", program, sizeof program - 1) < 0)
        return cz_errno_status(errno, "read", "/proc/self/exe", err);
    CZ_TRY(check_file_limit(err));
    const sigset_t signals = cz_supervised_signals();
    sigprocmask(SIG_BLOCK, &signals, NULL);
    signal(SIGCHLD, SIG_DFL);
    CZ_TRY(make_session_folder(session_folder, err));

    int listener = -1;
    cz_status status = prepare_environment(argc, argv, session_folder, err);
    if (status == CZ_OK)
        status = cz_parent_socket_listen(&listener, err);
    if (status == CZ_OK)
        status = run_mpirun(n_ranks, program, listener, exit_status, err);
    if (listener >= 0)
        close(listener);
    cz_remove_tree(cz_system_fs(), session_folder, NULL);
    return status;
}
