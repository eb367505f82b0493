/* Random runs on GPUs, with and without offload, against one plain process. CZ_TEST_SEEDS sets how
 * many. A run takes as many ranks as it drew, or as there are GPUs. */
#include "tests/gpu/cuda_engine/rig.h"
#include "tests/support/ranks.h"
#include "tests/support/support.h"
#include "tests/zero/engine/lazy_disk.h"
#include "tests/zero/engine/lender.h"
#include "tests/zero/engine/player.h"
#include "zero/engine/engine.h"

#define MOST_RANKS 4

/* What the config of tests/zero/engine/whole_run.c resolves to, since there is no JSON reader here.
 */
static cz_settings settings_of(const scenario *s, layout l)
{
    const bool scales = s->dtype == CZ_FP16;
    return (cz_settings){
        .stage = l.stage,
        .offload_optimizer = l.offload_optimizer,
        .offload_param = l.offload_param,
        .offload_ratio = l.offload_ratio,
        .has_8bit_state = s->has_8bit_state,
        .weight_dtype = s->dtype,
        .accumulation_dtype = s->n_micro_batches > 1 ? CZ_FP32 : s->dtype,
        .has_communication_dtype = cz_mix(s->seed, 4) % 3 == 0,
        .communication_dtype = cz_mix(s->seed, 5) % 2 ? CZ_FP32 : s->dtype,
        .beta1 = 0.9,
        .beta2 = 0.999,
        .eps = 1e-8,
        .weight_decay = s->weight_decay,
        .bias_correction = true,
        .max_grad_norm = s->max_grad_norm,
        .skip_overflow = true,
        .allow_unused = true,
        .schedule = {CZ_SCHEDULE_LINEAR, s->learning_rate, .total_steps = N_STEPS + 1},
        .loss_scale = {scales, scales ? 16 : 1, .minimum = 1, .window = 2, .hysteresis = 1},
    };
}

static cz_status play_on_gpu(cz_comm *comm, void *context, cz_error *err)
{
    const play *p = context;
    const cz_settings settings = settings_of(p->scenario, p->layout);
    cz_gpu *gpu = NULL;
    cz_params *params = NULL;
    cz_table *weights = NULL;
    cz_engine *engine = NULL;
    watch offload;
    cz_status status;

    CZ_TRY(cz_comm_set_stages(comm, n_pipeline_stages(p->layout), err));
    CZ_TRY(cz_gpu_open(comm, CZ_ANY_GPU, &gpu, err));
    lender blocks = {.device = gpu->device};
    CZ_TRY_CLEANUP(scenario_params(p->scenario, 0, &params, err));
    CZ_TRY_CLEANUP(place_units(p->scenario, p->layout, params, err));
    CZ_TRY_CLEANUP(scenario_weights(p->scenario, &weights, err));
    const cz_engine_setup setup = {
        .seams = {cz_system_fs(), cz_cpu_device(), lazy_disk_open},
        .gpu = gpu,
        .comm = comm,
        .settings = &settings,
        .config_json = "{}",
        .params = params,
        .weights = weights,
        .allocator = p->layout.borrows ? lender_allocator(&blocks) : (cz_allocator){0},
        .spill_dir = p->save_dir,
        .lends_gradients = p->layout.lends_gradients,
        .max_retained_nbytes = p->layout.max_retained_nbytes,
    };
    CZ_TRY_CLEANUP(cz_engine_build(&setup, &engine, err));
    watch_offload(&offload, engine, PLAYER_NAP_NANOSECONDS);
    CZ_TRY_CLEANUP(play_steps(p, engine, err));
    status = cz_engine_end_pass(engine, err);

cleanup:
    cz_engine_destroy(engine);
    cz_table_close(weights);
    cz_params_destroy(params);
    status = lender_close(&blocks, status, err);
    cz_gpu_close(gpu);
    return status;
}

static void any_layout_matches_one_process(void **state)
{
    (void)state;
    const char *wanted = getenv("CZ_TEST_SEEDS");
    const size_t n_seeds = wanted ? strtoull(wanted, NULL, 10) : 100;
    const size_t n_gpus = cz_min(count_usable_gpus(), MOST_RANKS);
    const char *spill_dir = scratch_folder();
    for (uint64_t seed = 0; seed < n_seeds; seed++) {
        scenario s = draw_scenario(seed);
        play p = {&s, NULL, draw_layout(cz_mix(seed, 3)), NULL, N_STEPS, spill_dir};
        layout *l = &p.layout;
        l->n_ranks = 1 + l->n_ranks % n_gpus;
        if (seed % 3 == 0)
            make_repetitive(&s, l);
        const reference r = run_reference(&s);
        p.reference = &r;
        setenv("CZ_SIM_SEED", scratch_format("%zu", (size_t)seed), true);

        cz_error err;
        if (run_ranks((test_ranks){l->n_ranks, 0}, play_on_gpu, &p, &err) != CZ_OK)
            test_fail("seed %zu, stage %d%s on %zu ranks: %s", (size_t)seed, l->stage,
                      l->offload_optimizer ? " with offload" : "", l->n_ranks, err.message);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(any_layout_matches_one_process)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
