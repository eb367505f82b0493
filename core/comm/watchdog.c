/* There are three threads. The messenger calls the transport and the prober the GPU, and either may
 * hang along with a rank. The timer calls neither, so it always gets to end the process. */
#include "core/comm/watchdog.h"

#include <math.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#include "core/comm/internal.h"
#include "core/comm/roll_call.h"
#include "core/memory.h"
#include "core/worker.h"

#define N_THREADS 3
#define TICKS_PER_TIMEOUT 16
#define GRACE_TICKS 3 /* The start and the end of a wait are each seen only at a tick. */
#define WORK_NOTES_PER_TIMEOUT 4
#define LONGEST_TICK_SECONDS 1.0
#define ROLL_CALL_TICK_SECONDS 0.05
/* Each rank tells every other, and may have to connect to it first. */
#define ROLL_CALL_SECONDS 2.0
#define ROLL_CALL_SECONDS_PER_RANK 0.02
/* The launcher has this long to end the ranks that would only repeat the report. */
#define REPEAT_SECONDS 5.0

enum note {
    NOTE_WAITING, /* Starts a roll call, or answers one. */
    NOTE_BEHIND,  /* Starts one, from a rank whose own GPU holds the others up. */
    NOTE_WORKING, /* From a rank that works alone. It restarts everyone's timeout. */
};

struct cz_watchdog {
    const cz_transport *transport;
    cz_timeout timeout;
    double tick_seconds;
    pid_t pid;
    pthread_t threads[N_THREADS];
    size_t n_threads;

    _Atomic uint64_t n_marks; /* Odd during a call of the transport. */
    _Atomic cz_activity activity;

    pthread_mutex_t probe_lock;
    cz_gpu_probe *probe;
    void *probe_context;

    pthread_mutex_t lock; /* For all below. */
    pthread_cond_t stopping;
    bool is_stopping;
    double quiet_seconds;  /* Since the last mark. */
    double waited_seconds; /* Since the last sign of progress, while waiting. */
    double alone_seconds;  /* Of working alone, since the last note of it. */
    cz_gpu_progress gpu;
    bool is_probing;
    size_t n_probe_ticks; /* That have passed during this probe. */
    bool is_calling_roll;
    bool has_answered;
    cz_roll_call roll;
};

/* Lets go of the lock meanwhile. False if the thread is to stop. */
static bool rest(cz_watchdog *dog, double seconds)
{
    struct timespec end;
    clock_gettime(CLOCK_MONOTONIC, &end);
    const long long nanoseconds = end.tv_nsec + llround(seconds * 1e9);
    end.tv_sec += nanoseconds / 1000000000;
    end.tv_nsec = nanoseconds % 1000000000;
    while (!dog->is_stopping && pthread_cond_timedwait(&dog->stopping, &dog->lock, &end) == 0)
        continue;
    return !dog->is_stopping;
}

static bool host_waits(const cz_watchdog *dog)
{
    return dog->n_marks % 2 == 1 || dog->activity == CZ_ACTIVITY_WAITING;
}

static bool waits(const cz_watchdog *dog)
{
    return host_waits(dog) || dog->gpu.wait != CZ_GPU_IDLE;
}

static bool is_stalled(const cz_watchdog *dog)
{
    return dog->quiet_seconds >= dog->timeout.seconds / TICKS_PER_TIMEOUT;
}

static void probe_gpu(cz_watchdog *dog)
{
    cz_gpu_progress gpu = {0};
    dog->is_probing = true;
    dog->n_probe_ticks = 0;
    pthread_mutex_unlock(&dog->lock);
    pthread_mutex_lock(&dog->probe_lock);
    if (dog->probe)
        gpu = dog->probe(dog->probe_context);
    pthread_mutex_unlock(&dog->probe_lock);
    pthread_mutex_lock(&dog->lock);
    dog->is_probing = false;
    if (gpu.n_finished != dog->gpu.n_finished)
        dog->waited_seconds = 0;
    if (is_stalled(dog))
        dog->gpu = gpu;
}

static void *run_prober(void *watchdog)
{
    cz_watchdog *dog = watchdog;
    pthread_mutex_lock(&dog->lock);
    while (rest(dog, dog->tick_seconds)) {
        if (is_stalled(dog) && !dog->is_calling_roll)
            probe_gpu(dog);
    }
    pthread_mutex_unlock(&dog->lock);
    return NULL;
}

static bool announce(cz_watchdog *dog, enum note note)
{
    cz_error unused;
    pthread_mutex_unlock(&dog->lock);
    const cz_status status = dog->transport->announce(dog->transport->context, (int)note, &unused);
    pthread_mutex_lock(&dog->lock);
    return status == CZ_OK;
}

/* Takes in all notes that have come. False if the transport fails. */
static bool hear_notes(cz_watchdog *dog)
{
    for (;;) {
        cz_error unused;
        size_t rank = SIZE_MAX;
        int note = 0;
        pthread_mutex_unlock(&dog->lock);
        const cz_status status =
            dog->transport->listen(dog->transport->context, &rank, &note, &unused);
        pthread_mutex_lock(&dog->lock);
        if (status != CZ_OK || rank >= dog->roll.n_ranks)
            return status == CZ_OK;
        if (note == NOTE_WORKING)
            dog->waited_seconds = 0;
        else
            dog->is_calling_roll = true;
        dog->roll.is_waiting[rank] |= note == NOTE_WAITING;
    }
}

static void exchange_notes(cz_watchdog *dog)
{
    if (dog->is_calling_roll && !dog->has_answered) {
        const bool is_waiting =
            dog->gpu.wait == CZ_GPU_IDLE ? host_waits(dog) : dog->gpu.wait == CZ_GPU_WAITING;
        dog->roll.is_waiting[dog->roll.rank] = is_waiting;
        dog->has_answered = announce(dog, is_waiting ? NOTE_WAITING : NOTE_BEHIND);
    }
    if (dog->alone_seconds >= dog->timeout.seconds / WORK_NOTES_PER_TIMEOUT) {
        dog->alone_seconds = 0;
        announce(dog, NOTE_WORKING);
    }
    /* A rank that works alone listens too, since MPI sends only while it is being called. */
    const bool listens = dog->is_calling_roll || dog->waited_seconds > 0 || dog->alone_seconds > 0;
    if (listens && hear_notes(dog) && dog->has_answered)
        dog->roll.state = CZ_ROLL_CALL_TAKEN;
}

static void *run_messenger(void *watchdog)
{
    cz_watchdog *dog = watchdog;
    pthread_mutex_lock(&dog->lock);
    while (rest(dog, dog->is_calling_roll ? ROLL_CALL_TICK_SECONDS : dog->tick_seconds)) {
        if (dog->roll.state != CZ_ROLL_CALL_IMPOSSIBLE)
            exchange_notes(dog);
    }
    pthread_mutex_unlock(&dog->lock);
    return NULL;
}

static void count_time(cz_watchdog *dog, double seconds, bool has_progressed)
{
    /* A probe blocks if the host holds a lock of the driver while it waits for the GPU. */
    if (dog->is_probing && ++dog->n_probe_ticks > 1)
        dog->gpu.wait = CZ_GPU_WAITING;
    if (has_progressed)
        dog->gpu.wait = CZ_GPU_IDLE;
    dog->quiet_seconds = has_progressed ? 0 : dog->quiet_seconds + seconds;
    dog->waited_seconds = has_progressed || !waits(dog) ? 0 : dog->waited_seconds + seconds;
    const bool works_alone =
        dog->activity == CZ_ACTIVITY_WORKING_ALONE && !(waits(dog) && is_stalled(dog));
    dog->alone_seconds = works_alone ? dog->alone_seconds + seconds : 0;
    dog->is_calling_roll |=
        dog->waited_seconds >= dog->timeout.seconds + GRACE_TICKS * dog->tick_seconds;
}

/* False if the thread is to stop before there is a roll call. */
static bool await_roll_call(cz_watchdog *dog)
{
    uint64_t n_marks = dog->n_marks;
    double then = cz_seconds();
    while (!dog->is_calling_roll) {
        if (!rest(dog, dog->tick_seconds))
            return false;
        const double now = cz_seconds();
        const uint64_t n_marks_now = dog->n_marks;
        /* The time for which the whole job was suspended does not count. */
        count_time(dog, fmin(now - then, 2 * dog->tick_seconds), n_marks_now != n_marks);
        n_marks = n_marks_now;
        then = now;
    }
    return true;
}

static void end_process(const cz_timeout *timeout, const char *message)
{
    if (timeout->end_process)
        timeout->end_process(timeout->context, message);
    else
        dprintf(STDERR_FILENO, "czero: error: %s\n", message);
    _exit(EXIT_FAILURE);
}

static void *run_timer(void *watchdog)
{
    cz_watchdog *dog = watchdog;
    const double roll_call_seconds = ROLL_CALL_SECONDS + 3 * dog->tick_seconds +
                                     ROLL_CALL_SECONDS_PER_RANK * (double)dog->roll.n_ranks;
    pthread_mutex_lock(&dog->lock);
    if (await_roll_call(dog) && rest(dog, roll_call_seconds)) {
        cz_error report;
        cz_roll_call_describe(&dog->roll, dog->timeout.seconds, dog->timeout.setting, &report);
        if (!cz_roll_call_reports_here(&dog->roll))
            rest(dog, REPEAT_SECONDS);
        end_process(&dog->timeout, report.message);
    }
    pthread_mutex_unlock(&dog->lock);
    return NULL;
}

static cz_status create(const cz_transport *transport, const cz_timeout *timeout, cz_watchdog **out,
                        cz_error *err)
{
    CZ_TRY(CZ_NEW(*out, 1, err));
    cz_watchdog *dog = *out;
    dog->transport = transport;
    dog->timeout = *timeout;
    dog->tick_seconds = fmin(timeout->seconds / TICKS_PER_TIMEOUT, LONGEST_TICK_SECONDS);
    dog->pid = getpid();
    dog->roll.rank = transport->rank;
    dog->roll.n_ranks = transport->n_ranks;
    dog->roll.state =
        transport->announce && transport->listen ? CZ_ROLL_CALL_STUCK : CZ_ROLL_CALL_IMPOSSIBLE;

    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&dog->stopping, &attributes);
    pthread_condattr_destroy(&attributes);
    pthread_mutex_init(&dog->lock, NULL);
    pthread_mutex_init(&dog->probe_lock, NULL);

    CZ_TRY(CZ_NEW(dog->roll.hosts, transport->n_ranks, err));
    CZ_TRY(CZ_NEW(dog->roll.is_waiting, transport->n_ranks, err));
    void *(*const bodies[N_THREADS])(void *) = {run_timer, run_messenger, run_prober};
    for (; dog->n_threads < N_THREADS; dog->n_threads++) {
        if (!cz_thread_start(&dog->threads[dog->n_threads], bodies[dog->n_threads], dog))
            return cz_fail(err, CZ_ERR_MEMORY,
                           "cannot start the watchdog's threads; raise the limit on processes "
                           "(ulimit -u)");
    }
    return CZ_OK;
}

void cz_watchdog_destroy(cz_watchdog *dog)
{
    /* A forked child has the memory, but not the threads. */
    if (!dog || dog->pid != getpid())
        return;
    pthread_mutex_lock(&dog->lock);
    dog->is_stopping = true;
    pthread_cond_broadcast(&dog->stopping);
    pthread_mutex_unlock(&dog->lock);
    for (size_t i = 0; i < dog->n_threads; i++)
        pthread_join(dog->threads[i], NULL);
    pthread_cond_destroy(&dog->stopping);
    pthread_mutex_destroy(&dog->lock);
    pthread_mutex_destroy(&dog->probe_lock);
    free(dog->roll.is_waiting);
    free(dog->roll.hosts);
    free(dog);
}

void cz_watchdog_mark(cz_watchdog *dog)
{
    if (dog)
        dog->n_marks++;
}

static cz_status read_timeout(const cz_comm *comm, const cz_timeout *given, cz_timeout *out,
                              cz_error *err)
{
    CZ_TRY(cz_sized_read(out, given, "cz_timeout", err));
    if (!out->setting)
        out->setting = "cz_timeout.seconds";
    if (!(out->seconds > 0))
        return cz_fail(err, CZ_ERR_ARGUMENT, "%s is %g s; it must be above 0", out->setting,
                       out->seconds);
    if (comm->watchdog)
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "the communicator has a timeout already; make a new one for another");
    return CZ_OK;
}

cz_status cz_comm_set_timeout(cz_comm *comm, const cz_timeout *timeout, cz_error *err)
{
    cz_timeout own = CZ_TIMEOUT_INIT;
    cz_watchdog *dog = NULL;
    cz_status status = read_timeout(comm, timeout, &own, err);
    if (cz_comm_n_ranks(comm) == 1)
        return status;
    if (status == CZ_OK)
        status = create(&comm->transport, &own, &dog, err);
    status = cz_comm_agree(comm, status, err);
    if (status == CZ_OK && dog) {
        const cz_host_name host = cz_this_host();
        status = cz_comm_collect(comm, &host, dog->roll.hosts, sizeof host, err);
    }
    if (status == CZ_OK)
        comm->watchdog = dog;
    else
        cz_watchdog_destroy(dog);
    return status;
}

cz_activity cz_comm_set_activity(cz_comm *comm, cz_activity activity)
{
    cz_watchdog *dog = comm->world->watchdog;
    if (!dog)
        return CZ_ACTIVITY_IN_STEP;
    dog->n_marks += 2; /* One wait has ended, even if the next starts within a tick. */
    return atomic_exchange(&dog->activity, activity);
}

void cz_comm_watch_gpu(cz_comm *comm, cz_gpu_probe *probe, void *context)
{
    cz_watchdog *dog = comm->world->watchdog;
    if (!dog || dog->pid != getpid())
        return;
    pthread_mutex_lock(&dog->probe_lock);
    dog->probe = probe;
    dog->probe_context = context;
    pthread_mutex_unlock(&dog->probe_lock);
}
