/* The plan for a model that is too large to run here: BioMedLM, on one GPU. */
#include <linux/magic.h>
#include <stdio.h>
#include <sys/vfs.h>

#include "core/folders.h"
#include "tests/support/support.h"
#include "train/setup/fit.h"
#include "train/setup/inputs.h"

static const char model_json[] =
    "{\"model_type\": \"gpt2\", \"n_layer\": 32, \"n_embd\": 2560, \"n_head\": 20,"
    " \"vocab_size\": 28896, \"n_positions\": 1024, \"scale_attn_by_inverse_layer_idx\": true}";

/* One row of 560 tokens at a time, two accumulated. */
static const char config_json[] =
    "{\"train_micro_batch_size_per_gpu\": 1, \"gradient_accumulation_steps\": 2,"
    " \"fp16\": {\"enabled\": true}, \"zero_optimization\": {\"stage\": 1, \"cpu_offload\": true}}";

typedef struct job {
    cz_train_options options;
    cz_inputs inputs;
    cz_params *params;
    cz_comm *comm;
    cz_workload workload;
} job;

static int set_up(void **state)
{
    job *j = scratch_alloc(1, sizeof *j);
    cz_config *config = NULL;
    j->options.do_train = true;
    j->inputs.options = &j->options;
    assert_ok(cz_model_config_load(cz_system_fs(), scratch_file("config.json", model_json),
                                   &j->inputs.config, &err));
    assert_ok(cz_model_list_tensors(&j->inputs.config, &j->inputs.tensors, &err));
    assert_ok(cz_inputs_declare(&j->inputs, true, &j->params, &err));
    j->workload = (cz_workload){
        .inputs = &j->inputs,
        .on_gpu = true,
        .params = j->params,
        .n_ranks = 1,
        .train = {1, 560},
    };
    assert_ok(cz_config_parse(config_json, &config, &err));
    assert_ok(cz_config_resolve(config, 1, &j->workload.settings, &err));
    cz_config_destroy(config);
    assert_ok(cz_comm_create(&(cz_transport)CZ_TRANSPORT_INIT, &j->comm, &err));
    setenv("CZ_FREE_RAM_MIB", "unlimited", 1);
    *state = j;
    return 0;
}

static int tear_down(void **state)
{
    job *j = *state;
    cz_comm_destroy(j->comm);
    cz_params_destroy(j->params);
    cz_inputs_clear(&j->inputs);
    return 0;
}

#define NUMEL ((size_t)2594247680)

static cz_footprint tuned(cz_workload *workload, size_t gpu_nbytes)
{
    cz_footprint footprint;
    assert_ok(cz_tune(workload, gpu_nbytes, &footprint, &err));
    return footprint;
}

static void it_needs_8_gb_on_the_gpu_and_44_on_the_host(void **state)
{
    cz_workload workload = ((const job *)*state)->workload;
    const cz_footprint footprint = tuned(&workload, 8000000000);
    assert_int_equal(cz_workload_n_passes(&workload), 2);
    assert_true(cz_fits_gpu(&footprint, 8000000000));
    assert_in_range(footprint.host_nbytes, 16 * NUMEL, 44000000000);
}

static void in_one_pass_the_host_holds_14_bytes_a_parameter(void **state)
{
    cz_workload workload = ((const job *)*state)->workload;
    const cz_footprint footprint = tuned(&workload, 80 * CZ_GIB);
    assert_int_equal(cz_workload_n_passes(&workload), 1);
    assert_in_range(footprint.gpu_nbytes, 2 * NUMEL, 10000000000);
    assert_in_range(footprint.host_nbytes, 14 * NUMEL, 14 * NUMEL + 200 * CZ_MIB);

    workload.names_accumulation_dtype = true;
    assert_in_range(tuned(&workload, 80 * CZ_GIB).host_nbytes, 16 * NUMEL, 42000000000);
    assert_int_equal(cz_workload_n_passes(&workload), 1);
}

static void a_step_takes_the_fewest_passes_that_fit(void **state)
{
    cz_workload workload = ((const job *)*state)->workload;
    workload.settings.accumulation_steps = 10;
    const struct {
        size_t gib;
        size_t n_merged;
    } cases[] = {{8, 1}, {9, 2}, {11, 3}, {13, 4}, {20, 5}, {24, 10}};
    for (size_t i = 0; i < CZ_LENGTH(cases); i++) {
        const cz_footprint footprint = tuned(&workload, cases[i].gib * CZ_GIB);
        assert_true(cz_fits_gpu(&footprint, cases[i].gib * CZ_GIB));
        assert_int_equal(cz_workload_pass(&workload).n_rows, cases[i].n_merged);
    }

    workload.settings.accumulation_steps = 1000000;
    tuned(&workload, SIZE_MAX);
    assert_int_equal(cz_workload_pass(&workload).n_rows, 1);
    tuned(&workload, SIZE_MAX - 1);
    assert_in_range(560 * cz_workload_pass(&workload).n_rows, 1 << 23, 1 << 24);

    workload.settings.offload_optimizer = CZ_OFFLOAD_NONE;
    tuned(&workload, SIZE_MAX - 1);
    assert_int_equal(cz_workload_pass(&workload).n_rows, 1);
}

static void an_automatic_ratio_fills_the_gpu(void **state)
{
    const size_t block_nbytes = 14 * (size_t)(12 * 2560 * 2560 + 13 * 2560);
    cz_workload workload = ((const job *)*state)->workload;
    workload.settings.has_auto_ratio = true;
    for (size_t nbytes = 10 * CZ_GIB; nbytes < 40 * CZ_GIB; nbytes += 7 * CZ_GIB) {
        const cz_footprint footprint = tuned(&workload, nbytes);
        assert_int_equal(cz_workload_n_passes(&workload), 1);
        assert_true(cz_fits_gpu(&footprint, nbytes));
        assert_false(cz_fits_gpu(&footprint, nbytes - block_nbytes - 10 * CZ_MIB));
    }
    assert_near(tuned(&workload, 80 * CZ_GIB).offloaded_share, 0, 0);
    assert_near(tuned(&workload, SIZE_MAX).offloaded_share, 1, 0);
}

static void merging_and_the_ratio_share_the_gpu_for_the_least_traffic(void **state)
{
    cz_workload workload = ((const job *)*state)->workload;
    workload.settings.has_auto_ratio = true;
    workload.settings.accumulation_steps = 32;
    assert_near(tuned(&workload, 60 * CZ_GIB).offloaded_share, 0, 0);
    assert_in_range(cz_workload_n_passes(&workload), 2, 31);
    /* Nearly all of the state stays, if the passes are small. */
    assert_near(tuned(&workload, 49000000000).offloaded_share, 0.05, 0.03);
    /* Most of it leaves in any case, so the passes are few. */
    assert_near(tuned(&workload, 24000000000).offloaded_share, 0.9, 0.1);
    assert_in_range(cz_workload_n_passes(&workload), 2, 4);

    workload.settings.has_8bit_state = true;
    assert_near(tuned(&workload, 26000000000).offloaded_share, 0.05, 0.03);
}

static void the_mildest_setting_that_fits_is_named(void **state)
{
    cz_workload workload = ((const job *)*state)->workload;
    cz_comm *comm = ((const job *)*state)->comm;
    workload.settings.offload_optimizer = false;
    assert_ok(cz_check_fit(&workload, comm, 80 * CZ_GIB, &err));
    assert_fails(cz_check_fit(&workload, comm, 24 * CZ_GIB, &err), CZ_ERR_MEMORY,
                 "but 24.0 GiB are free", "GiB, with --optim adamw_8bit",
                 "and with --per_device_train_batch_size 2 --gradient_accumulation_steps 1. With",
                 "GiB, with offload_optimizer, as in configs/offload.json, at \"ratio\": \"auto\"");
    assert_fails(cz_check_fit(&workload, comm, 44 * CZ_GIB, &err), CZ_ERR_MEMORY,
                 "it would fit, in 42.0 GiB, with --per_device_train_batch_size 2 ");
    assert_fails(cz_check_fit(&workload, comm, 6 * CZ_GIB, &err), CZ_ERR_MEMORY,
                 "with --gradient_checkpointing, and with offload_optimizer");
    assert_fails(cz_check_fit(&workload, comm, 4 * CZ_GIB, &err), CZ_ERR_MEMORY,
                 ", and with offload_param");
    assert_fails(cz_check_fit(&workload, comm, CZ_GIB / 2, &err), CZ_ERR_MEMORY,
                 "--max_seq_length");

    workload.eval = (cz_batch_size){1024, 1024};
    assert_fails(cz_check_fit(&workload, comm, 60 * CZ_GIB, &err), CZ_ERR_MEMORY,
                 "GiB, with --per_device_eval_batch_size 1");

    cz_footprint footprint;
    workload.eval = (cz_batch_size){0};
    assert_ok(cz_footprint_of(&workload, &footprint, &err));
    assert_fails(cz_check_fit(&workload, comm, footprint.gpu_nbytes, &err), CZ_ERR_MEMORY,
                 "in reserve");

    workload.n_ranks = 8;
    assert_fails(cz_check_fit(&workload, comm, 16 * CZ_GIB, &err), CZ_ERR_MEMORY,
                 "with ZeRO stage 2");
    assert_fails(cz_check_fit(&workload, comm, 10 * CZ_GIB, &err), CZ_ERR_MEMORY,
                 "with ZeRO stage 3");
}

static void long_advice_is_a_list_with_values_and_reasons(void **state)
{
    const job *j = *state;
    cz_workload workload = j->workload;
    workload.settings.offload_optimizer = CZ_OFFLOAD_NONE;
    workload.train.n_rows = 64;
    setenv("CZ_FREE_RAM_MIB", "12288", 1);
    assert_fails(cz_check_fit(&workload, j->comm, 8 * CZ_GIB, &err), CZ_ERR_MEMORY,
                 "with 3 changes: (1) --per_device_train_batch_size 1 "
                 "--gradient_accumulation_steps 128; (2) offload_optimizer",
                 "; (3) \"device\": \"nvme\"", "the disk since only 12.0 GiB of RAM are free");
    setenv("CZ_FREE_RAM_MIB", "unlimited", 1);
}

static void an_nvme_path_in_ram_counts_as_ram(void **state)
{
    const job *j = *state;
    struct statfs system;
    if (statfs("/dev/shm", &system) != 0 || system.f_type != TMPFS_MAGIC)
        skip();
    cz_workload workload = j->workload;
    workload.settings.offload_optimizer = CZ_OFFLOAD_NVME;
    snprintf(workload.settings.optimizer_nvme_path, PATH_MAX, "/dev/shm/not/made");
    setenv("CZ_FREE_RAM_MIB", "12288", 1);
    assert_fails(cz_check_fit(&workload, j->comm, 10 * CZ_GIB, &err), CZ_ERR_MEMORY,
                 "the nvme_path /dev/shm/not/made lies in RAM, so its 29.0 GiB a rank count too",
                 "with an nvme_path on a real disk");
    bool fits = true;
    setenv("CZ_FREE_RAM_MIB", "51200", 1);
    assert_ok(cz_check_fit(&workload, j->comm, 10 * CZ_GIB, &err));
    assert_ok(cz_snapshots_fit(workload, j->comm, &fits, &err));
    assert_false(fits);
    setenv("CZ_FREE_RAM_MIB", "unlimited", 1);
}

static void an_offload_must_fit_in_ram(void **state)
{
    const job *j = *state;
    cz_workload workload = j->workload;
    setenv("CZ_FREE_RAM_MIB", "24576", 1);
    assert_fails(cz_check_fit(&workload, j->comm, 24 * CZ_GIB, &err), CZ_ERR_MEMORY,
                 "of RAM for 1 rank, but 24.0 GiB are free",
                 "GiB, with \"ratio\": \"auto\" in offload_optimizer. To try");
    setenv("CZ_FREE_RAM_MIB", "18432", 1);
    assert_fails(cz_check_fit(&workload, j->comm, 10 * CZ_GIB, &err), CZ_ERR_MEMORY,
                 "GiB, with --optim adamw_8bit (whose numbers differ a little). With fp32 state",
                 "and 29.0 GiB a rank on the disk, with \"device\": \"nvme\"");
    setenv("CZ_FREE_RAM_MIB", "1024", 1);
    assert_fails(cz_check_fit(&workload, j->comm, 10 * CZ_GIB, &err), CZ_ERR_MEMORY,
                 "of RAM for 1 rank, but 1.0 GiB are free", "offload less");
    workload.settings.offload_optimizer = CZ_OFFLOAD_NONE;
    assert_fails(cz_check_fit(&workload, j->comm, 10 * CZ_GIB, &err), CZ_ERR_MEMORY, "on the GPU",
                 "the RAM is too small to offload");
    setenv("CZ_FREE_RAM_MIB", "unlimited", 1);
}

/* Like the system, it knows nothing of a folder that is missing. */
static size_t report_30_gib(void *context, const char *path)
{
    (void)context;
    return cz_is_folder(cz_system_fs(), path) ? 30 * CZ_GIB : SIZE_MAX;
}

static void nvme_offload_must_fit_on_the_disk(void **state)
{
    const job *j = *state;
    cz_fs fs = *cz_system_fs();
    fs.free_nbytes = report_30_gib;
    cz_workload workload = j->workload;
    cz_settings *settings = &workload.settings;
    const char *dir = scratch_format("%s/not/made", scratch_folder());
    settings->stage = 3;
    settings->offload_optimizer = settings->offload_param = CZ_OFFLOAD_NVME;
    snprintf(settings->optimizer_nvme_path, PATH_MAX, "%s", dir);
    snprintf(settings->param_nvme_path, PATH_MAX, "elsewhere");
    assert_ok(cz_check_disk_fit(&fs, &workload, j->comm, &err));
    snprintf(settings->param_nvme_path, PATH_MAX, "%s", dir);
    assert_fails(cz_check_disk_fit(&fs, &workload, j->comm, &err), CZ_ERR_IO, "needs 33.8 GiB in ",
                 dir, "but 30.0 GiB are free there");
}

static void stage_3_retains_weights_in_the_room_that_is_left(void **state)
{
    cz_workload workload = ((const job *)*state)->workload;
    workload.n_ranks = 8;
    workload.settings.stage = 3;
    workload.settings.offload_optimizer = CZ_OFFLOAD_NONE;
    const cz_footprint least = tuned(&workload, SIZE_MAX);
    assert_int_equal(least.retained_nbytes, 0);
    assert_int_equal(tuned(&workload, least.gpu_nbytes + CZ_GPU_RESERVE_NBYTES).retained_nbytes, 0);

    const size_t gpu_nbytes = least.gpu_nbytes + 3 * CZ_GIB;
    const cz_footprint some = tuned(&workload, gpu_nbytes);
    assert_true(cz_fits_gpu(&some, gpu_nbytes));
    assert_in_range(some.retained_nbytes, 2 * CZ_GIB, 3 * CZ_GIB);
    assert_in_range(tuned(&workload, 80 * CZ_GIB).retained_nbytes, 2 * NUMEL, 2 * NUMEL + CZ_MIB);

    workload.settings.max_live_numel = 200000000;
    assert_in_range(tuned(&workload, 80 * CZ_GIB).retained_nbytes, 300000000, 400000000);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(it_needs_8_gb_on_the_gpu_and_44_on_the_host),
        cmocka_unit_test(in_one_pass_the_host_holds_14_bytes_a_parameter),
        cmocka_unit_test(a_step_takes_the_fewest_passes_that_fit),
        cmocka_unit_test(an_automatic_ratio_fills_the_gpu),
        cmocka_unit_test(merging_and_the_ratio_share_the_gpu_for_the_least_traffic),
        cmocka_unit_test(stage_3_retains_weights_in_the_room_that_is_left),
        cmocka_unit_test(the_mildest_setting_that_fits_is_named),
        cmocka_unit_test(long_advice_is_a_list_with_values_and_reasons),
        cmocka_unit_test(an_nvme_path_in_ram_counts_as_ram),
        cmocka_unit_test(an_offload_must_fit_in_ram),
        cmocka_unit_test(nvme_offload_must_fit_on_the_disk),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
