/* The output folder has one run at a time, and a killed run leaves it ready for the next. */
#include <errno.h>
#include <signal.h>
#include <string.h>

#include "core/folders.h"
#include "tests/e2e/results.h"
#include "tests/e2e/running.h"
#include "tests/support/ranks.h"
#include "tests/support/support.h"
#include "train/output/folder.h"
#include "train/run.h"

static void a_live_run_keeps_others_out_and_a_dead_one_does_not(void **state)
{
    (void)state;
    const char *out = scratch_folder();
    const command second = WITH(endless_run(out), "--max_steps", "1", "--overwrite_output_dir");
    const process first = start_command(endless_run(out));
    wait_for_steps(first, out, 2);
    kill(first.pid, SIGSTOP);
    assert_contains(run_command(second, 1).err,
                    scratch_format("another run, process %d on ", first.pid));
    assert_true(lines_in(out, "metrics.jsonl") >= 2);

    kill(first.pid, SIGKILL);
    finish_command(first, -SIGKILL);
    run_command(second, 0);
    assert_int_equal(lines_in(out, "metrics.jsonl"), 1);
    assert_null(strstr(list_folder(out), ".czero"));
}

static void each_save_redraws_the_picture(void **state)
{
    (void)state;
    const char *out = scratch_folder();
    const process p = start_command(WITH(endless_run(out), "--save_steps", "2"));
    waiting w = {.pid = p.pid};
    while (latest_step(out) < 6)
        wait_a_moment(&w);
    kill(p.pid, SIGKILL);
    finish_command(p, -SIGKILL);
    const char *heading = strstr(read_file(path_in(out, "training.svg"), NULL), "; step ");
    assert_true(heading && strtoull(heading + strlen("; step "), NULL, 10) >= 4);
}

static void a_refused_run_leaves_no_folder(void **state)
{
    (void)state;
    const char *base = scratch_folder();
    run_command(WITH(endless_run(path_in(base, "a/b/")), "--freeze", "*"), 1);
    assert_true(cz_is_folder(cz_system_fs(), base));
    assert_string_equal(list_folder(base), "");
}

static void the_folders_name_cannot_steer_the_terminal(void **state)
{
    (void)state;
    const char *out = path_in(scratch_folder(), "a\033[2Jb");
    const char *printed = run_command(WITH(from_scratch(out), "--max_steps", "1"), 0).out;
    assert_contains(printed, "[2Jb");
    assert_null(strchr(printed, '\033'));
}

/* Leaves `out` as if the command had been killed just after its tag of step 2 got its name. */
static void kill_within_first_commit(command c, const char *out)
{
    const char *other = scratch_folder();
    run_command(WITH(c, "--output_dir", other, "--max_steps", "2"), 0);
    const process p = start_command(c);
    waiting w = {.pid = p.pid};
    while (!cz_holds_file(cz_system_fs(), out, ".czero-unclaimed") ||
           lines_in(out, "metrics.jsonl") < 8)
        wait_a_moment(&w);
    kill(p.pid, SIGKILL);
    finish_command(p, -SIGKILL);
    assert_ok(cz_rename(cz_system_fs(), path_in(other, "global_step2"),
                        path_in(out, "global_step2"), &err));
}

static void a_first_tag_without_latest_is_resumed(void **state)
{
    (void)state;
    const char *out = scratch_folder();
    kill_within_first_commit(endless_run(out), out);
    assert_contains(run_command(WITH(endless_run(out), "--max_steps", "4"), 0).err, "after step 2");
    assert_int_equal(lines_in(out, "metrics.jsonl"), 4);
}

static void logs_that_were_set_aside_do_not_return_after_a_commit(void **state)
{
    (void)state;
    const char *out = scratch_folder();
    write_file(path_in(out, "metrics.jsonl"), "{\"step\": 1, \"old\": 1}\n", 22);
    kill_within_first_commit(endless_run(out), out);
    assert_true(cz_holds_file(cz_system_fs(), out, "metrics.jsonl.previous"));
    run_command(WITH(endless_run(out), "--max_steps", "4"), 0);
    assert_int_equal(lines_in(out, "metrics.jsonl"), 4);
    assert_null(strstr(read_file(path_in(out, "metrics.jsonl"), NULL), "old"));
}

static void a_resumed_run_finishes_overwriting(void **state)
{
    (void)state;
    const char *out = scratch_folder();
    run_command(WITH(from_scratch(out), "--max_steps", "1"), 0);
    const command c = WITH(from_scratch(out), "--lr_scheduler_type", "constant", "--logging_steps",
                           "1", "--max_steps", "100000000", "--overwrite_output_dir");
    const process p = start_command(c);
    wait_for_steps(p, out, 2);
    kill(p.pid, SIGTERM);
    finish_command(p, 128 + SIGTERM);
    assert_true(cz_is_folder(cz_system_fs(), path_in(out, "global_step1")));
    const char *n_steps = scratch_format("%zu", latest_step(out) + 1);
    run_command(WITH(c, "--resume_from_checkpoint", "auto", "--max_steps", n_steps), 0);
    assert_false(cz_is_folder(cz_system_fs(), path_in(out, "global_step1")));
    assert_null(strstr(list_folder(out), "overwritten"));
}

/* The linker puts this in the place of flock(), for this process only. */
int refuse_to_lock(int handle, int operation) __asm__("__wrap_flock");

int refuse_to_lock(int handle, int operation)
{
    (void)handle;
    (void)operation;
    errno = ENOSYS;
    return -1;
}

static void keep_warning(void *text, cz_log_level level, const char *message)
{
    if (level == CZ_LOG_WARNING)
        cz_string_format(text, NULL, "%s\n", message);
}

static cz_status take_and_leave_folder(cz_comm *comm, void *context, cz_error *err)
{
    cz_run *run = context;
    run->comm = comm;
    const cz_status status = cz_run_take_folder(run, err);
    cz_run_leave_folder(run);
    return status;
}

static void a_file_system_without_locks_gets_a_warning(void **state)
{
    (void)state;
    cz_string warnings = {0};
    const cz_log log = {.context = &warnings, .message = keep_warning};
    cz_train_options options = {.output_dir = scratch_folder(), .do_train = true};
    cz_run run = {.options = &options, .n_ranks = 1, .log = &log};
    assert_ok(run_ranks((test_ranks){1, 0}, take_and_leave_folder, &run, &err));
    assert_non_null(warnings.data);
    assert_contains(warnings.data, scratch_format("%s has no locks", options.output_dir));
    assert_string_equal(list_folder(options.output_dir), "");
    free(warnings.data);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_live_run_keeps_others_out_and_a_dead_one_does_not),
        cmocka_unit_test(each_save_redraws_the_picture),
        cmocka_unit_test(a_refused_run_leaves_no_folder),
        cmocka_unit_test(the_folders_name_cannot_steer_the_terminal),
        cmocka_unit_test(a_first_tag_without_latest_is_resumed),
        cmocka_unit_test(logs_that_were_set_aside_do_not_return_after_a_commit),
        cmocka_unit_test(a_resumed_run_finishes_overwriting),
        cmocka_unit_test(a_file_system_without_locks_gets_a_warning),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
