/* Signals and deaths: what is saved, how the run ends, and that the same command then goes on. */
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "core/folders.h"
#include "core/lock.h"
#include "core/system.h"
#include "tests/e2e/results.h"
#include "tests/e2e/running.h"
#include "tests/support/support.h"

#define TWO_RANKS "--nproc", "2", "--zero_stage", "3"

/* A run with two ranks that has begun to train, and has a TMPDIR of its own. */
typedef struct job {
    const char *out;
    const char *temporary;
    process parent;
    family family;
} job;

static job start_job(command flags)
{
    job j = {.out = scratch_folder(), .temporary = scratch_folder()};
    const command c = concat(WITH(endless_run(j.out), TWO_RANKS), flags);
    const char *usual = getenv("TMPDIR") ? scratch_format("%s", getenv("TMPDIR")) : "/tmp";
    setenv("TMPDIR", j.temporary, true);
    j.parent = start_command(c);
    setenv("TMPDIR", usual, true);
    wait_for_steps(j.parent, j.out, 2);
    j.family = family_of(j.parent);
    return j;
}

static const char *finish_job(job j, int expected_status)
{
    const outcome result = finish_command(j.parent, expected_status);
    assert_true(has_ended(j.family));
    assert_string_equal(list_folder(j.temporary), "");
    return result.err;
}

static void assert_each_step_once(const char *out, const char *name, size_t n_steps)
{
    cJSON *lines = read_lines(out, name);
    size_t step = 0;
    for (const cJSON *line = lines->child; line; line = line->next)
        assert_near(number_in(line, "step"), (double)++step, 0);
    assert_int_equal(step, n_steps);
    cJSON_Delete(lines);
}

static command until(command c, size_t step)
{
    return WITH(c, "--max_steps", scratch_format("%zu", step));
}

/* Runs the command again for a few more steps, and once more in a new folder from the start. */
static void assert_goes_on_undisturbed(command c, const char *out)
{
    const size_t saved = latest_step(out);
    const size_t total = saved + 3;
    const char *whole = scratch_folder();
    assert_true(saved > 0);
    assert_contains(run_command(until(c, total), 0).err, scratch_format("after step %zu", saved));
    run_command(WITH(until(c, total), "--output_dir", whole, "--save_steps", "100000000"), 0);
    assert_each_step_once(out, "metrics.jsonl", total);
    assert_same_losses(out, whole, 0);
    assert_same_file(path_in(out, "model.safetensors"), path_in(whole, "model.safetensors"));
}

static void one_rank_saves_and_exits_with_the_signals_status(void **state)
{
    (void)state;
    const int numbers[] = {SIGTERM, SIGINT};
    const char *out = scratch_folder();
    const command c = WITH(endless_run(out), "--save_strategy", "no", "--overwrite_output_dir");
    for (size_t i = 0; i < CZ_LENGTH(numbers); i++) {
        const process p = start_command(c);
        wait_for_steps(p, out, latest_step(out) + 2);
        kill(p.pid, numbers[i]);
        assert_contains(finish_command(p, 128 + numbers[i]).err, "stopped after step");
        assert_each_step_once(out, "metrics.jsonl", latest_step(out));
        assert_false(cz_holds_file(cz_system_fs(), out, "model.safetensors"));
    }
    assert_goes_on_undisturbed(c, out);
}

static void the_parent_tells_its_ranks(void **state)
{
    (void)state;
    const job j = start_job(COMMAND("--bf16"));
    kill(j.parent.pid, SIGUSR1);
    waiting w = {.pid = j.parent.pid};
    while (latest_step(j.out) == 0)
        wait_a_moment(&w);
    wait_for_steps(j.parent, j.out, latest_step(j.out) + 2);

    kill(j.parent.pid, SIGINT);
    assert_int_equal(count_occurrences(finish_job(j, 128 + SIGINT), "stopped after step"), 1);
    assert_int_equal(count_occurrences(list_folder(j.out), "global_step"), 2);
    assert_each_step_once(j.out, "metrics.jsonl", latest_step(j.out));
    assert_goes_on_undisturbed(j.parent.c, j.out);
}

static void a_signal_to_any_rank_stops_all(void **state)
{
    (void)state;
    const job j = start_job(COMMAND(NULL));
    kill(j.family.ranks[1], SIGTERM);
    finish_job(j, 128 + SIGTERM);
    assert_each_step_once(j.out, "metrics.jsonl", latest_step(j.out));
}

/* Whether SIGTERM waits for the process, which thus has not acted on it. */
static bool holds_sigterm(pid_t pid)
{
    char text[4096] = "";
    const int file = open(scratch_format("/proc/%d/status", pid), O_RDONLY | O_CLOEXEC);
    assert_true(read(file, text, sizeof text - 1) > 0);
    close(file);
    const char *pending = strstr(text, "ShdPnd:");
    const char *blocked = strstr(text, "SigBlk:");
    return pending && blocked &&
           (strtoull(pending + 7, NULL, 16) & strtoull(blocked + 7, NULL, 16)) >> (SIGTERM - 1) & 1;
}

static void a_scheduler_may_signal_every_process(void **state)
{
    (void)state;
    const job j = start_job(COMMAND(NULL));
    kill(j.family.mpirun, SIGTERM);
    assert_true(holds_sigterm(j.family.mpirun));
    /* Stopped, so that no process is gone before its signal. */
    kill(j.family.ranks[1], SIGSTOP);
    kill(j.family.ranks[0], SIGTERM);
    kill(j.family.ranks[1], SIGTERM);
    kill(j.parent.pid, SIGTERM);
    kill(j.family.ranks[1], SIGCONT);
    finish_job(j, 128 + SIGTERM);
    assert_each_step_once(j.out, "metrics.jsonl", latest_step(j.out));
}

static void a_second_interrupt_does_not_wait_for_the_save(void **state)
{
    (void)state;
    const job j = start_job(COMMAND(NULL));
    kill(j.family.ranks[1], SIGSTOP);
    for (waiting w = {0}; state_of(j.parent.pid) != 0; wait_a_moment(&w))
        kill(j.parent.pid, SIGINT);
    assert_contains(finish_job(j, 128 + SIGINT), "a second Ctrl-C");
    assert_int_equal(latest_step(j.out), 0);
}

/* Its stderr is a full pipe that nobody reads, so it cannot get past its summary. */
static process start_blocked(command c)
{
    const pid_t child = fork();
    assert_true(child >= 0);
    if (child > 0)
        return (process){.pid = child};
    int ends[2];
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (pipe2(ends, O_NONBLOCK) != 0)
        _exit(127);
    while (write(ends[1], "x", 1) == 1)
        continue;
    fcntl(ends[1], F_SETFL, 0);
    dup2(ends[1], STDERR_FILENO);
    setenv("CUDA_VISIBLE_DEVICES", "", true);
    execv(TEST_BIN_DIR "/zero_train", (char *const *)c.words);
    _exit(127);
}

static void a_stop_before_the_first_step_just_ends_the_run(void **state)
{
    (void)state;
    const char *out = scratch_folder();
    const process p = start_blocked(endless_run(out));
    waiting w = {.pid = p.pid};
    while (!cz_holds_file(cz_system_fs(), out, CZ_LOCK_NAME))
        wait_a_moment(&w);
    kill(p.pid, SIGTERM);
    int status = 0;
    assert_int_equal(waitpid(p.pid, &status, 0), p.pid);
    assert_true(WIFEXITED(status));
    assert_int_equal(WEXITSTATUS(status), 128 + SIGTERM);
    assert_int_equal(latest_step(out), 0);
}

static command evaluating(const char *out)
{
    return WITH(endless_run(out), TWO_RANKS, "--eval_strategy", "steps", "--eval_steps", "1",
                "--per_device_eval_batch_size", "1");
}

/* Signals a run after its first step. It stops at a later one if the signal misses that step's
 * evaluation, and is then tried again. Returns the folder of the run that stopped at step 1. */
static const char *stop_in_first_evaluation(void)
{
    const char *rows = text_of_rows(100000);
    for (waiting w = {0};; wait_a_moment(&w)) {
        const char *out = scratch_folder();
        const process p = start_command(WITH(evaluating(out), "--validation_file", rows));
        wait_for_steps(p, out, 1);
        kill(family_of(p).ranks[1], SIGTERM);
        finish_command(p, 128 + SIGTERM);
        assert_int_equal(lines_in(out, "eval_metrics.jsonl") + 1, latest_step(out));
        if (latest_step(out) == 1)
            return out;
    }
}

static void an_evaluation_that_is_cut_short_is_made_up_for(void **state)
{
    (void)state;
    const char *out = stop_in_first_evaluation();
    const command c = evaluating(out);

    /* The second time, the run is finished. */
    for (int attempt = 0; attempt < 2; attempt++) {
        run_command(WITH(until(c, 3), "--validation_file", text_of_rows(21)), 0);
        assert_each_step_once(out, "metrics.jsonl", 3);
        assert_each_step_once(out, "eval_metrics.jsonl", 3);
    }
}

static void a_rank_that_dies_is_named(void **state)
{
    (void)state;
    const job j = start_job(COMMAND("--save_steps", "3", "--save_total_limit", "2"));
    waiting w = {.pid = j.parent.pid};
    while (latest_step(j.out) == 0)
        wait_a_moment(&w);
    kill(j.family.ranks[1], SIGKILL);
    const char *err = finish_job(j, 1);
    assert_contains(err, scratch_format("rank 1 (process %d on ", j.family.ranks[1]));
    assert_contains(err, "signal 9");
    /* A tag that was whole, but not yet `latest`, is taken up by any run. */
    run_command(WITH(j.parent.c, "--nproc", "1", "--freeze", "*"), 1);
    assert_goes_on_undisturbed(j.parent.c, j.out);
}

static void a_rank_that_hangs_is_named(void **state)
{
    (void)state;
    const job j = start_job(COMMAND("--ddp_timeout", "3"));
    kill(j.family.ranks[1], SIGSTOP);
    const char *err = finish_job(j, 1);
    assert_contains(err, scratch_format("zero_train: error: a collective timed out after 3 s: "
                                        "rank 1 on %s has hung",
                                        cz_this_host().text));
    assert_contains(err, "raise --ddp_timeout");
}

static void nothing_outlives_mpirun(void **state)
{
    (void)state;
    const job j = start_job(COMMAND(NULL));
    kill(j.family.mpirun, SIGKILL);
    assert_contains(finish_job(j, 1), "mpirun ended on signal 9");
}

/* Its mpirun becomes PRRTE's launcher. */
static bool is_open_mpi_5(pid_t mpirun)
{
    char program[PATH_MAX];
    assert_non_null(realpath(scratch_format("/proc/%ld/exe", (long)mpirun), program));
    return strcmp(strrchr(program, '/'), "/prte") == 0;
}

static void nothing_outlives_the_parent(void **state)
{
    (void)state;
    const job j = start_job(COMMAND(NULL));
    const char *session = scratch_format("%s/%s", j.temporary, list_folder(j.temporary));
    const bool only_empties_session = is_open_mpi_5(j.family.mpirun);
    kill(j.parent.pid, SIGKILL);
    finish_command(j.parent, -SIGKILL);
    waiting w = {0};
    while (!has_ended(j.family))
        wait_a_moment(&w);
    assert_string_equal(list_folder(only_empties_session ? session : j.temporary), "");
}

static void tasks_that_mpi_does_not_join_are_refused(void **state)
{
    (void)state;
    const command c = until(endless_run(scratch_folder()), 1);
    setenv("WORLD_SIZE", "4", true);
    const outcome torchrun = run_command(c, ANY_STATUS);
    unsetenv("WORLD_SIZE");
    setenv("PMI_SIZE", "2", true);
    const outcome mpich = run_command(c, ANY_STATUS);
    unsetenv("PMI_SIZE");
    setenv("SLURM_STEP_NUM_TASKS", "2", true);
    const outcome srun = run_command(WITH(c, "--nproc", "2"), ANY_STATUS);
    /* As under `srun -n 1 --mpi=pmix`. */
    setenv("SLURM_STEP_NUM_TASKS", "1", true);
    setenv("PMIX_RANK", "0", true);
    const outcome lone = run_command(WITH(c, "--nproc", "2"), ANY_STATUS);
    unsetenv("SLURM_STEP_NUM_TASKS");
    unsetenv("PMIX_RANK");

    assert_int_equal(torchrun.exit_status, 2);
    assert_contains(torchrun.err, "WORLD_SIZE is 4, but MPI counts 1");
    assert_int_equal(mpich.exit_status, 2);
    assert_contains(mpich.err, "2 tasks (PMI_SIZE), but MPI counts 1");
    assert_int_equal(srun.exit_status, 2);
    assert_contains(srun.err, "srun --mpi=pmix");
    assert_int_equal(lone.exit_status, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(one_rank_saves_and_exits_with_the_signals_status),
        cmocka_unit_test(the_parent_tells_its_ranks),
        cmocka_unit_test(a_signal_to_any_rank_stops_all),
        cmocka_unit_test(a_scheduler_may_signal_every_process),
        cmocka_unit_test(a_second_interrupt_does_not_wait_for_the_save),
        cmocka_unit_test(a_stop_before_the_first_step_just_ends_the_run),
        cmocka_unit_test(an_evaluation_that_is_cut_short_is_made_up_for),
        cmocka_unit_test(a_rank_that_dies_is_named),
        cmocka_unit_test(a_rank_that_hangs_is_named),
        cmocka_unit_test(nothing_outlives_mpirun),
        cmocka_unit_test(nothing_outlives_the_parent),
        cmocka_unit_test(tasks_that_mpi_does_not_join_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
