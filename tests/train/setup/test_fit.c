/* The plan for a model that is too large to run here: BioMedLM, on one GPU. */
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

static void it_needs_8_gb_on_the_gpu_and_44_on_the_host(void **state)
{
    const size_t numel = 2594247680;
    const job *j = *state;
    cz_footprint footprint;
    assert_ok(cz_footprint_of(&j->workload, &footprint, &err));
    print_message("%zu bytes on the GPU, %zu on the host\n", footprint.gpu_nbytes,
                  footprint.host_nbytes);
    assert_in_range(footprint.gpu_nbytes, 2 * numel, 8000000000);
    assert_in_range(footprint.host_nbytes, 16 * numel, 44000000000);
}

static void the_mildest_setting_that_fits_is_named(void **state)
{
    cz_workload workload = ((const job *)*state)->workload;
    cz_comm *comm = ((const job *)*state)->comm;
    workload.settings.offload_optimizer = false;
    assert_ok(cz_check_fit(&workload, comm, 80 * CZ_GIB, &err));
    assert_fails(cz_check_fit(&workload, comm, 24 * CZ_GIB, &err), CZ_ERR_MEMORY,
                 "but 24.0 GiB are free", "GiB, with offload_optimizer");
    assert_fails(cz_check_fit(&workload, comm, 6 * CZ_GIB, &err), CZ_ERR_MEMORY,
                 "with --gradient_checkpointing, and with offload_optimizer");
    assert_fails(cz_check_fit(&workload, comm, 4 * CZ_GIB, &err), CZ_ERR_MEMORY,
                 "with offload_param");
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

static void an_offload_must_fit_in_ram(void **state)
{
    const job *j = *state;
    cz_workload workload = j->workload;
    setenv("CZ_FREE_RAM_MIB", "16384", 1);
    assert_fails(cz_check_fit(&workload, j->comm, 24 * CZ_GIB, &err), CZ_ERR_MEMORY,
                 "of RAM for 1 rank, but 16.0 GiB are free", "offload less");
    workload.settings.offload_optimizer = false;
    assert_fails(cz_check_fit(&workload, j->comm, 24 * CZ_GIB, &err), CZ_ERR_MEMORY, "on the GPU",
                 "the RAM is too small to offload");
    setenv("CZ_FREE_RAM_MIB", "unlimited", 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(it_needs_8_gb_on_the_gpu_and_44_on_the_host),
        cmocka_unit_test(the_mildest_setting_that_fits_is_named),
        cmocka_unit_test(an_offload_must_fit_in_ram),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
