#include "tools/zero_train/supervise.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "core/memory.h"
#include "core/numbers.h"
#include "core/system.h"
#include "tools/zero_train/parent_socket.h"
#include "tools/zero_train/signals.h"
#include "tools/zero_train/world.h"

/* mpirun ends a job in two seconds. One that takes much longer is stuck, and is killed. */
#define PATIENCE_SECONDS 10
#define TICK_MILLISECONDS 500

typedef struct member {
    pid_t pid;
    int line; /* Negative once it has ended. */
    int rank;
    bool has_reported; /* Its exit status. */
} member;

typedef struct job {
    pid_t mpirun;
    bool has_ended;
    bool was_stuck; /* And we have killed it. */
    int wait_status;

    int listener;
    int signals;
    size_t n_ranks;
    size_t n_members;
    member *members;      /* [n_ranks], in the order in which they connected. */
    struct pollfd *polls; /* [2 + n_ranks] */

    int stop_signal; /* The first that came, or 0. */
    bool owes_save;  /* SIGUSR1 came before any rank. */
    double deadline; /* Set once the job cannot end well. */
    const member *casualty;
    size_t n_reports;
    int exit_status; /* The first that a rank reported, other than 0. */
} job;

sigset_t cz_supervised_signals(void)
{
    static const int numbers[] = {SIGCHLD, SIGINT, SIGTERM, SIGUSR1, SIGTSTP};
    sigset_t set;
    sigemptyset(&set);
    for (size_t i = 0; i < CZ_LENGTH(numbers); i++)
        sigaddset(&set, numbers[i]);
    return set;
}

static void signal_ranks(const job *j, int number)
{
    for (size_t i = 0; i < j->n_members; i++) {
        if (j->members[i].line >= 0)
            kill(j->members[i].pid, number);
    }
}

/* One rank tells the others. If each were told, they might hear in two steps, and save twice. */
static void ask_for_save(job *j)
{
    if (!j->owes_save || j->n_members == 0)
        return;
    j->owes_save = false;
    if (j->members[0].line >= 0)
        kill(j->members[0].pid, SIGUSR1);
}

/* Returns whether all was well until now. */
static bool give_up(job *j)
{
    const bool was_well = j->deadline == 0;
    if (was_well)
        j->deadline = cz_seconds() + PATIENCE_SECONDS;
    return was_well;
}

/* Ctrl-Z reaches only the terminal's process group, and the ranks are not in it. */
static void suspend(const job *j)
{
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGTSTP);
    signal_ranks(j, SIGSTOP);
    raise(SIGTSTP);
    sigprocmask(SIG_UNBLOCK, &set, NULL);
    sigprocmask(SIG_BLOCK, &set, NULL);
    signal_ranks(j, SIGCONT);
}

static void stop(job *j, int number)
{
    if (cz_signals_note_stop(number)) {
        j->stop_signal = number;
        give_up(j);
        signal_ranks(j, SIGKILL);
    } else if (j->stop_signal == 0) {
        j->stop_signal = number;
        if (j->n_members < j->n_ranks)
            give_up(j);
        signal_ranks(j, number);
    }
}

static void take_signals(job *j)
{
    struct signalfd_siginfo info;
    while (read(j->signals, &info, sizeof info) == (ssize_t)sizeof info) {
        const int number = (int)info.ssi_signo;
        if (number == SIGTERM || number == SIGINT) {
            stop(j, number);
        } else if (number == SIGTSTP) {
            suspend(j);
        } else if (number == SIGUSR1) {
            j->owes_save = true;
            ask_for_save(j);
        }
    }
}

static void admit_ranks(job *j)
{
    while (j->n_members < j->n_ranks) {
        member *m = &j->members[j->n_members];
        m->line = cz_parent_socket_accept(j->listener, &m->pid);
        if (m->line < 0)
            return;
        m->rank = -1;
        j->n_members++;
        if (j->stop_signal != 0)
            kill(m->pid, j->stop_signal);
        else
            ask_for_save(j);
    }
}

static void take_note(job *j, member *m, cz_parent_socket_note note)
{
    if (note.event == CZ_RANK_STARTS) {
        m->rank = note.value;
        return;
    }
    m->has_reported = true;
    j->n_reports++;
    if (j->exit_status == 0 && !j->casualty)
        j->exit_status = note.value;
    if (note.event == CZ_RANK_ABANDONS)
        give_up(j);
}

static void hear(job *j, member *m)
{
    while (m->line >= 0) {
        cz_parent_socket_note note;
        const ssize_t nbytes = recv(m->line, &note, sizeof note, 0);
        if (nbytes == (ssize_t)sizeof note) {
            take_note(j, m, note);
            continue;
        }
        if (nbytes < 0 && errno == EAGAIN)
            return;
        close(m->line);
        m->line = -1;
        if (!m->has_reported && give_up(j))
            j->casualty = m;
    }
}

static void watch(job *j)
{
    while (!j->has_ended) {
        j->polls[0] = (struct pollfd){j->signals, POLLIN, 0};
        j->polls[1] = (struct pollfd){j->n_members < j->n_ranks ? j->listener : -1, POLLIN, 0};
        for (size_t i = 0; i < j->n_members; i++)
            j->polls[2 + i] = (struct pollfd){j->members[i].line, POLLIN, 0};
        poll(j->polls, 2 + j->n_members, j->deadline > 0 ? TICK_MILLISECONDS : -1);

        admit_ranks(j);
        take_signals(j);
        j->has_ended = waitpid(j->mpirun, &j->wait_status, WNOHANG) != 0;
        for (size_t i = 0; i < j->n_members; i++)
            hear(j, &j->members[i]);
        if (!j->has_ended && j->deadline > 0 && cz_seconds() > j->deadline) {
            j->was_stuck = true;
            kill(j->mpirun, SIGKILL);
        }
    }
    /* The orphans of mpirun are our children now. */
    signal_ranks(j, SIGKILL);
    for (size_t i = 0; i < j->n_members; i++) {
        waitpid(j->members[i].pid, NULL, 0);
        if (j->members[i].line >= 0)
            close(j->members[i].line);
    }
}

/* mpirun's exit status `code` is that of the first rank that failed. */
static cz_status report_death(const job *j, int code, cz_error *err)
{
    char who[48 + CZ_HOST_NAME_NBYTES] = "a rank";
    const member *m = j->casualty;
    if (m && m->rank >= 0)
        snprintf(who, sizeof who, "rank %d (process %ld on %s)", m->rank, (long)m->pid,
                 cz_this_host().text);
    const int number = code - CZ_EXIT_SIGNAL_BASE;
    if (number == SIGKILL)
        return cz_fail(err, CZ_ERR_MEMORY,
                       "%s was killed by signal 9, most likely for lack of memory; use a smaller "
                       "batch, a higher ZeRO stage or --gradient_checkpointing",
                       who);
    if (number > 0 && number < NSIG)
        return cz_fail(err, CZ_ERR_COMM,
                       "%s ended on signal %d (%s); go on with --resume_from_checkpoint auto", who,
                       number, strsignal(number));
    return cz_fail(err, CZ_ERR_COMM, "%s ended early; see its message above, if it left one", who);
}

static cz_status judge(const job *j, int *exit_status, cz_error *err)
{
    const int code = WIFEXITED(j->wait_status) ? WEXITSTATUS(j->wait_status) : -1;
    const bool all_reported = j->n_reports == j->n_ranks;
    *exit_status = j->exit_status;
    /* This comes first, since ranks may die of it before we hear of it. */
    if (WIFSIGNALED(j->wait_status) && !j->was_stuck && !all_reported)
        return cz_fail(err, CZ_ERR_COMM,
                       "mpirun ended on signal %d (%s), and the ranks with it; go on with "
                       "--resume_from_checkpoint auto",
                       WTERMSIG(j->wait_status), strsignal(WTERMSIG(j->wait_status)));
    if (j->exit_status != 0 || (all_reported && code <= 0))
        return CZ_OK;
    /* A rank that had not yet caught the signal dies of it, and that is no failure. */
    if (j->stop_signal != 0 && (!j->casualty || code == CZ_EXIT_SIGNAL_BASE + j->stop_signal)) {
        *exit_status = CZ_EXIT_SIGNAL_BASE + j->stop_signal;
        return CZ_OK;
    }
    if (code == CZ_EXIT_NO_MPIRUN && j->n_members == 0)
        return cz_fail(err, CZ_ERR_NOT_FOUND,
                       "--nproc needs mpirun, which could not be run; " CZ_HOW_TO_GET_MPI
                       ", or leave --nproc out to train on one rank");
    if (j->casualty || code > CZ_EXIT_SIGNAL_BASE)
        return report_death(j, code, err);
    return cz_fail(err, CZ_ERR_COMM,
                   "mpirun failed with status %d; check that it is from Open MPI 4 or 5, and "
                   "see why with `mpirun -n 2 true`",
                   code);
}

cz_status cz_supervise(pid_t mpirun, int listener, size_t n_ranks, int *exit_status, cz_error *err)
{
    const sigset_t signals = cz_supervised_signals();
    job j = {.mpirun = mpirun, .listener = listener, .n_ranks = n_ranks};
    cz_status status;

    j.signals = signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK);
    if (j.signals < 0)
        return cz_fail(err, CZ_ERR_COMM,
                       "--nproc cannot wait for signals: %s; start the ranks with mpirun instead",
                       strerror(errno));
    CZ_TRY_CLEANUP(CZ_NEW(j.members, n_ranks, err));
    CZ_TRY_CLEANUP(CZ_NEW(j.polls, 2 + n_ranks, err));
    watch(&j);
    status = judge(&j, exit_status, err);

cleanup:
    free(j.polls);
    free(j.members);
    close(j.signals);
    return status;
}
