/* Whole runs on packed completions, and on a file of which a part is held out. */
#include <string.h>

#include "core/files.h"
#include "core/folders.h"
#include "tests/e2e/results.h"
#include "tests/support/support.h"

/* Rows of 4 to 10 tokens. */
static const char *rows_file(const char *name, int begin, int end)
{
    const char *text = "prompt,completion\n";
    for (int i = begin; i < end; i++)
        text = scratch_format("%s%c?,%.*s\n", text, 'a' + i, 1 + i * 5 % 7, "tideway");
    return scratch_file(name, text);
}

static command on_rows(const char *out)
{
    return WITH(from_scratch(out), "--train_file", rows_file("all.csv", 0, 20), "--logging_steps",
                "1", "--lr_scheduler_type", "constant");
}

static command packed(const char *out)
{
    return WITH(on_rows(out), "--packing");
}

/* Each step takes all rows. Attention across rows, or positions that ran on, would change it. */
static void packing_changes_no_rows_loss(void **state)
{
    (void)state;
    const char *apart = scratch_folder();
    const char *together = scratch_folder();
    run_command(WITH(on_rows(apart), "--gradient_accumulation_steps", "5"), 0);
    const outcome run =
        run_command(WITH(packed(together), "--gradient_accumulation_steps", "3"), 0);
    assert_contains(run.err, "packed into 10 blocks of 16 tokens");
    assert_same_losses(together, apart, 1e-5);
}

static void the_order_of_blocks_is_that_of_any_ranks(void **state)
{
    (void)state;
    const char *one = scratch_folder();
    const char *two = scratch_folder();
    run_command(packed(one), 0);
    run_command(WITH(packed(two), "--nproc", "2", "--per_device_train_batch_size", "2"), 0);
    assert_same_losses(two, one, 1e-5);
}

static void a_packed_run_resumes_only_on_the_same_blocks(void **state)
{
    (void)state;
    const char *whole = scratch_folder();
    const char *out = scratch_folder();
    run_command(packed(whole), 0);
    run_command(WITH(packed(out), "--max_steps", "4"), 0);

    const command resumed = WITH(on_rows(out), "--resume_from_checkpoint", "auto");
    assert_contains(run_command(resumed, 1).err, "changed: --packing of whole rows, from true");
    assert_contains(
        run_command(WITH(resumed, "--packing", "--completion_only_loss", "false"), 1).err,
        "changed: --completion_only_loss, from true to false");
    assert_contains(
        run_command(WITH(resumed, "--packing", "--validation_split_percentage", "10"), 1).err,
        "changed: --validation_split_percentage, from unset to 10");
    run_command(WITH(resumed, "--packing"), 0);
    assert_same_file(in(out, "model.safetensors"), in(whole, "model.safetensors"));
}

static double eval_loss_of(const char *dir)
{
    cJSON *lines = read_lines(dir, "eval_results.json");
    const double loss = number_in(lines->child, "eval_loss");
    cJSON_Delete(lines);
    return loss;
}

static void a_split_file_is_like_two(void **state)
{
    (void)state;
    const char *split = scratch_folder();
    const char *two = scratch_folder();
    run_command(WITH(packed(split), "--validation_split_percentage", "25"), 0);
    const command c = WITH(packed(two), "--train_file", rows_file("rest.csv", 5, 20),
                           "--validation_file", rows_file("start.csv", 0, 5));
    assert_contains(run_command(WITH(c, "--validation_split_percentage", "25"), 0).err,
                    "no effect beside --validation_file");
    assert_same_file(in(split, "model.safetensors"), in(two, "model.safetensors"));
    assert_near(eval_loss_of(split), eval_loss_of(two), 0);
}

static void the_template_that_was_given_goes_with_the_model(void **state)
{
    (void)state;
    const char *jinja = scratch_file("mine.jinja", "{{ messages[0].content }}\n");
    const char *out = scratch_folder();
    const char *next = scratch_folder();
    run_command(WITH(on_rows(out), "--chat_template_path", jinja), 0);
    run_command(WITH(on_rows(next), "--chat_template_path", out), 0);
    assert_same_file(in(next, "chat_template.jinja"), jinja);
    const command c = WITH(on_rows(scratch_folder()), "--chat_template_path");
    assert_contains(run_command(WITH(c, scratch_folder()), 1).err, "holds no chat template");
}

static void a_resume_without_the_template_leaves_none_of_its_own(void **state)
{
    (void)state;
    const char *jinja = scratch_file("mine.jinja", "{{ messages[0].content }}\n");
    const char *out = scratch_folder();
    const char *kept = in(out, "chat_template.jinja");
    const command c = WITH(on_rows(out), "--save_total_limit", "1");
    const command resume = WITH(c, "--resume_from_checkpoint", "auto", "--ignore_data_skip");
    run_command(WITH(c, "--chat_template_path", jinja, "--max_steps", "1"), 0);
    assert_contains(run_command(WITH(resume, "--max_steps", "2"), 0).err, "will be removed");
    assert_false(cz_is_file(cz_system_fs(), kept));

    assert_ok(cz_write_bytes(cz_system_fs(), kept, "own", strlen("own"), &err));
    assert_contains(run_command(WITH(resume, "--max_steps", "3"), 0).err, "will be loaded");
    assert_true(cz_is_file(cz_system_fs(), kept));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(packing_changes_no_rows_loss),
        cmocka_unit_test(the_order_of_blocks_is_that_of_any_ranks),
        cmocka_unit_test(a_packed_run_resumes_only_on_the_same_blocks),
        cmocka_unit_test(a_split_file_is_like_two),
        cmocka_unit_test(the_template_that_was_given_goes_with_the_model),
        cmocka_unit_test(a_resume_without_the_template_leaves_none_of_its_own),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
