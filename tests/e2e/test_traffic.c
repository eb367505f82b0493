/* A step on 8 simulated GPUs: its NCCL calls, bytes and host exchanges, beside zero_plan's. */
#include <dlfcn.h>

#include "tests/e2e/planning.h"
#include "tests/e2e/simulated.h"
#include "tests/sim/counters.h"
#include "tests/support/support.h"

#define N_GPUS 8

typedef struct traffic {
    size_t n_calls;
    size_t sent_nbytes;
    size_t n_exchanges;
} traffic;

static cz_sim_counters (*read_counters)(size_t gpu);
static void (*reset_counters)(size_t gpu);

static int find_counters(void **state)
{
    (void)state;
    const char *path = getenv("CZ_CUDA_MODULE");
    void *module = path ? dlopen(path, RTLD_NOW) : NULL;
    if (!module)
        return -1;
    *(void **)&read_counters = dlsym(module, "cz_sim_read_counters");
    *(void **)&reset_counters = dlsym(module, "cz_sim_reset_counters");
    return 0;
}

static void note_traffic(cz_comm *comm, void *by_rank)
{
    const size_t rank = cz_comm_rank(comm);
    const cz_sim_counters counters = read_counters(rank);
    reset_counters(rank);
    ((traffic *)by_rank)[rank] =
        (traffic){counters.n_nccl_calls, counters.nccl_sent_nbytes, cz_comm_n_exchanges(comm)};
}

/* Holds the third step to the plan, on every rank, and returns rank 0's. The first step gathers
 * frozen units for good, so the second is the first with its order. */
static traffic check_step(command c)
{
    traffic two[N_GPUS];
    traffic three[N_GPUS];
    train_on_threads(c, N_GPUS, 2, note_traffic, two);
    train_on_threads(c, N_GPUS, 3, note_traffic, three);

    cJSON *plan = plan_of(WITH(c, "--ranks", "8", "--gpu_memory", "80GiB"));
    const cJSON *stages = cz_json_get(chosen_layout(plan), "pipeline");
    traffic step = {0};
    for (int rank = N_GPUS - 1; rank >= 0; rank--) {
        const cJSON *planned =
            stages ? cJSON_GetArrayItem(stages, rank * cJSON_GetArraySize(stages) / N_GPUS)
                   : chosen_layout(plan);
        step = (traffic){three[rank].n_calls - two[rank].n_calls,
                         three[rank].sent_nbytes - two[rank].sent_nbytes,
                         three[rank].n_exchanges - two[rank].n_exchanges};
        assert_int_equal(step.n_calls, number_in(planned, "calls"));
        assert_int_equal(step.sent_nbytes, number_in(planned, "sent_bytes"));
        assert_int_equal(step.n_exchanges, number_in(planned, "host_exchanges"));
    }
    cJSON_Delete(plan);
    return step;
}

static command in_stage(const char *config, int stage, const char *max_live)
{
    const char *keys =
        scratch_format("\"stage\": %d, \"stage3_max_live_parameters\": %s", stage, max_live);
    return WITH(on_full_rows(config), "--device", "cuda", "--bf16", "--deepspeed",
                config_with(keys));
}

/* Its embedding is tied. A block has 3,280 parameters. */
static const char *gpt2(size_t n_blocks)
{
    return config_of(n_blocks, 16, 50);
}

static const char *llama(bool is_tied)
{
    return scratch_file(
        "config.json",
        scratch_format("{\"model_type\": \"llama\", \"num_hidden_layers\": 2, \"hidden_size\": 16,"
                       " \"intermediate_size\": 16, \"num_attention_heads\": 2, \"vocab_size\": 50,"
                       " \"max_position_embeddings\": 8, \"tie_word_embeddings\": %s}",
                       is_tied ? "true" : "false"));
}

/* In bf16, DeepSpeed sends 2 bytes a parameter in each reduction and each all-gather. */
static void no_stage_sends_more_than_deepspeed(void **state)
{
    (void)state;
    const char *config = config_of(1, 32, 64); /* Wide enough that its padding is small. */
    cJSON *plan = plan_of(on_full_rows(config));
    const size_t numel = (size_t)number_in(plan, "parameters");
    cJSON_Delete(plan);
    for (size_t n_passes = 1; n_passes <= 2; n_passes++) {
        const size_t most_nbytes[] = {4, 4, 2 * n_passes + 2, 6 * n_passes};
        for (int stage = 0; stage <= 3; stage++) {
            const traffic step =
                check_step(WITH(in_stage(config, stage, "0"), "--gradient_accumulation_steps",
                                scratch_format("%zu", n_passes)));
            assert_in_range(step.sent_nbytes, 3 * numel, most_nbytes[stage] * numel);
        }
    }
}

static void a_layer_adds_one_call_a_collective_and_no_exchange(void **state)
{
    (void)state;
    for (int stage = 1; stage <= 3; stage += 2) {
        const traffic shallow = check_step(in_stage(gpt2(1), stage, "0"));
        const traffic deep = check_step(in_stage(gpt2(4), stage, "0"));
        const size_t n_calls_a_layer = stage == 3 ? 3 : 2;
        assert_int_equal(deep.n_calls - shallow.n_calls, 3 * n_calls_a_layer);
        assert_int_equal(deep.n_exchanges, shallow.n_exchanges);
    }
}

static void retained_weights_are_gathered_once_a_step(void **state)
{
    (void)state;
    const command flags = COMMAND("--gradient_accumulation_steps", "2");
    const traffic stage_2 = check_step(concat(in_stage(gpt2(2), 2, "0"), flags));
    const traffic all = check_step(concat(in_stage(gpt2(2), 3, "\"auto\""), flags));
    const traffic some = check_step(concat(in_stage(gpt2(2), 3, "5000"), flags));
    assert_int_equal(all.sent_nbytes, stage_2.sent_nbytes);
    assert_true(some.sent_nbytes > all.sent_nbytes);
    check_step(concat(in_stage(llama(true), 3, "\"auto\""), flags));
}

static void frozen_units_and_recomputation_follow_the_plan(void **state)
{
    (void)state;
    const command flags = COMMAND("--train_only", "*.h.1.mlp.c_proj.*", "--gradient_checkpointing");
    check_step(concat(in_stage(gpt2(3), 1, "0"), flags));
    check_step(concat(in_stage(gpt2(3), 3, "0"), flags));
    /* One unit trains: it is gathered once, and reduced once. */
    assert_int_equal(check_step(concat(in_stage(gpt2(3), 3, "\"auto\""), flags)).n_calls, 2);
    check_step(WITH(in_stage(llama(false), 3, "0"), "--gradient_checkpointing"));
}

static traffic check_config(const char *keys)
{
    return check_step(WITH(on_full_rows(gpt2(1)), "--device", "cuda", "--bf16", "--deepspeed",
                           scratch_file("ds.json", scratch_format("{%s}", keys))));
}

/* Stage 0 sends nothing but gradients. */
static void communication_data_type_sets_the_gradients_size(void **state)
{
    (void)state;
    const traffic narrow = check_config("communication_data_type: \"bf16\"");
    const traffic wide = check_config("communication_data_type: \"fp32\","
                                      " data_types: {grad_accum_dtype: \"fp32\"}");
    assert_int_equal(wide.sent_nbytes, 2 * narrow.sent_nbytes);
    assert_int_equal(wide.n_calls, narrow.n_calls);
}

static void offload_follows_the_plan(void **state)
{
    (void)state;
    check_config("zero_optimization: {stage: 1, offload_optimizer: {device: \"cpu\"}}");
    check_config(scratch_format("zero_optimization: {stage: 3, stage3_max_live_parameters: 0,"
                                " offload_optimizer: {device: \"cpu\"},"
                                " offload_param: {device: \"nvme\", nvme_path: \"%s\"}}",
                                scratch_folder()));
}

static void pipelines_follow_the_plan(void **state)
{
    (void)state;
    const command flags = COMMAND("--gradient_accumulation_steps", "3", "--pipeline_stages");
    check_step(WITH(concat(in_stage(gpt2(2), 1, "0"), flags), "2"));
    check_step(WITH(concat(in_stage(gpt2(4), 3, "0"), flags), "4"));
    check_step(WITH(concat(in_stage(gpt2(4), 0, "0"), flags), "4", "--train_only", "*.h.3.*"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(no_stage_sends_more_than_deepspeed),
        cmocka_unit_test(a_layer_adds_one_call_a_collective_and_no_exchange),
        cmocka_unit_test(retained_weights_are_gathered_once_a_step),
        cmocka_unit_test(frozen_units_and_recomputation_follow_the_plan),
        cmocka_unit_test(communication_data_type_sets_the_gradients_size),
        cmocka_unit_test(offload_follows_the_plan),
        cmocka_unit_test(pipelines_follow_the_plan),
    };
    return cmocka_run_group_tests(tests, find_counters, NULL);
}
