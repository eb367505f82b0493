/* zero_plan, beside what runs really send and save. */
#include <string.h>

#include "core/folders.h"
#include "tests/e2e/planning.h"
#include "tests/support/programs.h"
#include "tests/support/ranks.h"
#include "tests/support/support.h"

static size_t planned(command c, const char *key)
{
    cJSON *plan = plan_of(c);
    const cJSON *layout = chosen_layout(plan);
    const size_t value = (size_t)number_in(cz_json_get(plan, key) ? plan : layout, key);
    cJSON_Delete(plan);
    return value;
}

static void note_sent(cz_comm *comm, void *nbytes)
{
    if (cz_comm_rank(comm) == 1)
        *(size_t *)nbytes = rank_sent_nbytes();
}

static size_t sent_by_run(command c, size_t n_steps)
{
    size_t nbytes = 0;
    train_on_threads(c, 3, n_steps, note_sent, &nbytes);
    return nbytes;
}

static void a_step_sends_the_planned_bytes(void **state)
{
    (void)state;
    const command base = WITH(on_full_rows(config_of(3, 16, 50)), "--device", "cpu");
    const command variants[] = {
        base,
        WITH(base, "--bf16", "--gradient_accumulation_steps", "2"),
        WITH(base, "--bf16", "--train_only", "*.h.1.mlp.c_proj.*"),
        WITH(base, "--train_only", "*.h.1.mlp.c_proj.*", "--gradient_checkpointing"),
    };
    for (size_t i = 0; i < 4 * CZ_LENGTH(variants); i++) {
        const command c = WITH(variants[i / 4], "--zero_stage", scratch_format("%zu", i % 4));
        assert_int_equal(sent_by_run(c, 2) - sent_by_run(c, 1),
                         planned(WITH(c, "--ranks", "3"), "sent_bytes"));
    }
}

static size_t folder_nbytes(const char *dir)
{
    cz_names names = {0};
    size_t total = 0;
    assert_ok(cz_list_folder(cz_system_fs(), dir, &names, &err));
    for (size_t i = 0; i < names.count; i++) {
        size_t nbytes = 0;
        read_file(scratch_format("%s/%s", dir, names.names[i]), &nbytes);
        total += nbytes;
    }
    cz_names_clear(&names);
    return total;
}

static void a_checkpoint_has_the_planned_size(void **state)
{
    (void)state;
    const char *out = scratch_folder();
    const command c = WITH(on_full_rows(config_of(2, 128, 4000)), "--device", "cpu", "--bf16",
                           "--freeze", "*.wte.*", "--max_steps", "1", "--output_dir", out);
    run_command(c, 0);
    const size_t nbytes = planned(c, "checkpoint_bytes");
    assert_in_range(folder_nbytes(scratch_format("%s/global_step1", out)), nbytes,
                    nbytes + nbytes / 100);
    assert_int_equal(planned(c, "spilled_bytes"), sizeof(float) * 4000 * 128);
}

static void the_plan_is_the_peak_over_the_phases(void **state)
{
    (void)state;
    const command all = WITH(on_full_rows(config_of(2, 128, 4000)), "--bf16");
    const command frozen = WITH(all, "--freeze", "*.wte.*");
    const command thawed = WITH(frozen, "--unfreeze_at", "5:*.wte.*");
    const size_t held_twice_nbytes = sizeof(uint16_t) * 4000 * 128;
    assert_int_equal(planned(thawed, "device_bytes"),
                     planned(all, "device_bytes") + held_twice_nbytes);
    /* The slots are released for the move, and are larger than what is held twice. */
    assert_int_equal(planned(WITH(thawed, "--ranks", "2", "--zero_stage", "3"), "device_bytes"),
                     planned(WITH(all, "--ranks", "2", "--zero_stage", "3"), "device_bytes"));
    assert_int_equal(planned(thawed, "trainable_parameters"), planned(all, "parameters"));
    assert_int_equal(planned(WITH(thawed, "--max_steps", "5"), "device_bytes"),
                     planned(frozen, "device_bytes"));
}

static void a_large_model_is_planned_from_its_config_alone(void **state)
{
    (void)state;
    const command c = COMMAND("zero_plan", "--config_name", config_of(87, 8192, 32000), "--bf16",
                              "--ranks", "4096", "--gpu_memory", "24GB");
    cJSON *plan = plan_of(c);
    const cJSON *layouts = cz_json_get(plan, "layouts");
    const double numel = number_in(plan, "parameters");
    assert_near(numel, 70e9, 1e9);
    assert_int_equal(cJSON_GetArraySize(layouts), 8);
    for (const cJSON *layout = layouts->child; layout; layout = layout->next) {
        const bool offloads = cJSON_IsTrue(cz_json_get(layout, "offload_optimizer"));
        const double stage = number_in(layout, "stage");
        const double state_nbytes = 12 * numel / (stage > 0 ? 4096 : 1);
        assert_int_equal(cJSON_IsTrue(cz_json_get(layout, "fits")), stage == 3);
        assert_near(number_in(cz_json_get(layout, offloads ? "host" : "device"), "state"),
                    state_nbytes, state_nbytes / 1000);
    }
    cJSON_Delete(plan);
    assert_contains(run_command(c, 0).out, "\n* 2     none ");
}

static command biomedlm(void)
{
    const char *config = scratch_file(
        "config.json", "{\"model_type\": \"gpt2\", \"n_layer\": 32, \"n_embd\": 2560,"
                       " \"n_head\": 20, \"vocab_size\": 28896, \"n_positions\": 1024}");
    return COMMAND("zero_plan", "--config_name", config, "--max_seq_length", "560",
                   "--per_device_train_batch_size", "1", "--save_strategy", "no");
}

static void biomedlm_fits_one_gpu_with_8bit_state_or_offload(void **state)
{
    (void)state;
    const char *in_8_bits = scratch_file("ds.json", "{\"czero\": {\"optimizer_state\": \"8bit\"}}");
    const command small = WITH(biomedlm(), "--bf16", "--deepspeed", in_8_bits);
    assert_in_range(planned(small, "device_bytes"), 7 * planned(small, "parameters"), 21500000000);

    static const char config[] = TEST_SOURCE_DIR "/configs/offload.json";
    const command offloaded =
        WITH(biomedlm(), "--fp16", "--gradient_accumulation_steps", "2", "--deepspeed", config);
    const command roomy = WITH(offloaded, "--gpu_memory", "80GB");
    assert_int_equal(planned(roomy, "merged_micro_batches"), 2);
    assert_in_range(planned(roomy, "device_bytes"), 0, 10000000000);
    assert_in_range(planned(roomy, "host_bytes"), 0, 42000000000);
    assert_int_equal(planned(WITH(offloaded, "--gpu_memory", "8GB"), "merged_micro_batches"), 1);

    /* Without --gpu_memory, it plans the least that the GPU needs. */
    assert_int_equal(planned(offloaded, "device_bytes"),
                     planned(WITH(roomy, "--merged_micro_batches", "1"), "device_bytes"));
    assert_int_equal(planned(WITH(offloaded, "--merged_micro_batches", "9"), "device_bytes"),
                     planned(roomy, "device_bytes"));
    assert_contains(run_command(offloaded, 0).out, "--gpu_memory shows that");
}

/* Choosing an alternative gives the figures that were shown for it. */
static void the_alternatives_are_8bit_state_the_ratio_and_nvme(void **state)
{
    (void)state;
    const command c = WITH(biomedlm(), "--bf16", "--gpu_memory", "24GB");
    cJSON *plan = plan_of(c);
    const cJSON *alternatives = cz_json_get(plan, "alternatives");
    assert_int_equal(cJSON_GetArraySize(alternatives), 5);
    for (const cJSON *layout = alternatives->child; layout; layout = layout->next) {
        const char *config = scratch_format(
            "{\"czero\": {\"optimizer_state\": \"%s\"}, \"zero_optimization\": {\"stage\": %.0f,"
            " \"offload_optimizer\": {\"device\": \"%s\", \"nvme_path\": \"swap\", \"ratio\": %s},"
            " \"offload_param\": {\"device\": \"%s\", \"nvme_path\": \"swap\"}}}",
            cz_json_get(layout, "optimizer_state")->valuestring, number_in(layout, "stage"),
            cz_json_get(layout, "optimizer_device")->valuestring,
            cJSON_IsTrue(cz_json_get(layout, "auto_ratio")) ? "\"auto\"" : "1",
            cz_json_get(layout, "param_device")->valuestring);
        const command chosen = WITH(c, "--deepspeed", scratch_file("ds.json", config));
        static const char *const keys[] = {"device_bytes", "host_bytes", "disk_bytes"};
        for (size_t i = 0; i < CZ_LENGTH(keys); i++)
            assert_int_equal(planned(chosen, keys[i]), number_in(layout, keys[i]));
        assert_true(cJSON_IsTrue(cz_json_get(layout, "fits")));
    }
    assert_near(number_in(cJSON_GetArrayItem(alternatives, 4), "disk_bytes"),
                14 * number_in(plan, "parameters"), 0);
    cJSON_Delete(plan);

    const char *table = run_command(c, 0).out;
    assert_contains(table, "\n  2     none, 8-bit  ");
    assert_contains(table, "\n  2     optimizer, auto 5");
    assert_contains(table, "\n  3     both, nvme  ");
    assert_null(strstr(table, "\n  1 ")); /* For one rank it would repeat stage 2. */
}

static void mistakes_are_named(void **state)
{
    (void)state;
    const command c = COMMAND("zero_plan", "--config_name", config_of(1, 16, 50));
    assert_contains(run_command(COMMAND("zero_plan"), 2).err, "there is no model");
    assert_contains(run_command(WITH(c, "--gpu_memroy", "1GB"), 2).err, "--gpu_memory?");
    assert_contains(run_command(WITH(c, "--gpu_memory", "1GB", "--device", "cpu"), 2).err, "drop");
    assert_contains(run_command(WITH(c, "--ranks", "2", "--nproc", "4"), 2).err, "--ranks is 2");
    assert_contains(run_command(WITH(c, "--freeze", "wte"), 1).err, "wte");
    assert_contains(run_command(WITH(c, "--max_seq_length", "9"), 1).err, "the model's limit, 8");
    assert_contains(run_command(WITH(c, "--per_device_train_batch_size", "10000000"), 1).err,
                    "past the limit");
}

static void a_run_that_cannot_fit_in_ram_is_refused(void **state)
{
    (void)state;
    const char *out = scratch_format("%s/out", scratch_folder());
    const command huge = on_full_rows(config_of(1024, 65536, 50));
    const char *said = run_command(WITH(huge, "--device", "cpu", "--output_dir", out), 1).err;
    assert_contains(said, "more of RAM for 1 rank");
    assert_contains(said, "no stage makes it fit");

    const command c = WITH(on_full_rows(config_of(8, 512, 50)), "--device", "cpu", "--nproc", "2",
                           "--zero_stage", "0", "--output_dir", out);
    setenv("CZ_FREE_RAM_MIB", "750", 1);
    said = run_command(c, 1).err;
    unsetenv("CZ_FREE_RAM_MIB");
    assert_int_equal(count_occurrences(said, "more of RAM for 2 ranks"), 1);
    assert_contains(said, "with ZeRO stage 2");
    assert_false(cz_is_folder(cz_system_fs(), out));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_step_sends_the_planned_bytes),
        cmocka_unit_test(a_checkpoint_has_the_planned_size),
        cmocka_unit_test(the_plan_is_the_peak_over_the_phases),
        cmocka_unit_test(a_large_model_is_planned_from_its_config_alone),
        cmocka_unit_test(biomedlm_fits_one_gpu_with_8bit_state_or_offload),
        cmocka_unit_test(the_alternatives_are_8bit_state_the_ratio_and_nvme),
        cmocka_unit_test(mistakes_are_named),
        cmocka_unit_test(a_run_that_cannot_fit_in_ram_is_refused),
    };
    unsetenv("CZ_FREE_RAM_MIB");
    return cmocka_run_group_tests(tests, NULL, NULL);
}
