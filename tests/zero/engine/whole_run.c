#include "tests/zero/engine/whole_run.h"

#include <stdio.h>

#include "ckpt/ckpt.h"
#include "tests/zero/engine/lazy_disk.h"
#include "tests/zero/engine/lender.h"
#include "tests/zero/engine/watch.h"
#include "zero/engine/create.h"

static cz_status scenario_config(const play *p, cz_config **out, cz_error *err)
{
    static const char *const devices[] = {"none", "cpu", "nvme"};
    const scenario *s = p->scenario;
    const layout l = p->layout;
    char json[2048];
    snprintf(
        json, sizeof json,
        "{\"train_micro_batch_size_per_gpu\": 1, \"gradient_accumulation_steps\": %zu,"
        " \"gradient_clipping\": %.17g,"
        " \"optimizer\": {\"type\": \"AdamW\","
        "                 \"params\": {\"lr\": %.17g, \"weight_decay\": %.17g}},"
        " \"scheduler\": {\"type\": \"linear\","
        "                 \"params\": {\"warmup_num_steps\": 0, \"total_num_steps\": %d}},"
        " \"bf16\": {\"enabled\": %s},"
        " \"fp16\": {\"enabled\": %s, \"initial_scale_power\": 4, \"loss_scale_window\": 2,"
        "            \"hysteresis\": 1},"
        " \"czero\": {\"optimizer_state\": \"%s\"},"
        " \"zero_optimization\": {\"stage\": %d,"
        "   \"offload_optimizer\": {\"device\": \"%s\", \"nvme_path\": \"%s\", \"ratio\": %.17g},"
        "   \"offload_param\": {\"device\": \"%s\", \"nvme_path\": \"%s\"}}}",
        s->n_micro_batches, s->max_grad_norm, s->learning_rate, s->weight_decay, N_STEPS + 1,
        s->dtype == CZ_BF16 ? "true" : "false", s->dtype == CZ_FP16 ? "true" : "false",
        s->has_8bit_state ? "8bit" : "fp32", l.stage, devices[l.offload_optimizer], p->save_dir,
        l.offload_ratio, devices[l.offload_param], p->save_dir);
    return cz_config_parse(json, out, err);
}

cz_status play_scenario(cz_comm *comm, void *context, cz_error *err)
{
    const play *p = context;
    cz_fs fs = *cz_system_fs();
    fs.max_io_nbytes = p->layout.max_nbytes;
    cz_engine_options options = CZ_ENGINE_OPTIONS_INIT;
    cz_config *config = NULL;
    cz_params *params = NULL;
    cz_engine *engine = NULL;
    watch offload;
    const cz_seams seams = {&fs, cz_cpu_device(),
                            p->scenario->seed % 3 ? lazy_disk_open : cz_disk_open};
    lender blocks = {.device = cz_cpu_device()};
    const cz_allocator allocator = lender_allocator(&blocks);
    cz_status status;

    CZ_TRY_CLEANUP(scenario_config(p, &config, err));
    if (p->resume_dir)
        CZ_TRY_CLEANUP(cz_ckpt_open_on(&fs, p->resume_dir, NULL, &options.resume, err));
    else
        CZ_TRY_CLEANUP(scenario_weights(p->scenario, &options.weights, err));
    /* A run may resume with the frozen set that it saved, or with that of its next step. */
    const size_t n_steps = options.resume ? cz_ckpt_step(options.resume) : 0;
    const size_t step = n_steps > 0 && p->scenario->seed % 2 ? n_steps - 1 : n_steps;
    CZ_TRY_CLEANUP(scenario_params(p->scenario, step, &params, err));
    CZ_TRY_CLEANUP(place_units(p->scenario, p->layout, params, err));
    CZ_TRY_CLEANUP(cz_comm_set_stages(comm, n_pipeline_stages(p->layout), err));
    options.config = config;
    options.params = params;
    options.comm = comm;
    options.allocator = p->layout.borrows ? &allocator : NULL;
    options.lends_gradients = p->layout.lends_gradients;
    options.max_retained_nbytes = p->layout.max_retained_nbytes;
    options.spill_dir = p->save_dir;
    CZ_TRY_CLEANUP(cz_engine_create_on(&seams, &options, &engine, err));
    watch_offload(&offload, engine, PLAYER_NAP_NANOSECONDS);
    /* Some ranks still read the live table while the others wait in the save. */
    CZ_TRY_CLEANUP(play_steps(p, engine, err));
    cz_save_options save = CZ_SAVE_OPTIONS_INIT;
    save.dir = p->save_dir;
    save.background = p->scenario->seed % 4 == 1;
    CZ_TRY_CLEANUP(cz_engine_save(engine, &save, err));
    status = cz_engine_poll_save(engine, true, &(cz_save_result)CZ_SAVE_RESULT_INIT, err);

cleanup:
    cz_engine_destroy(engine);
    cz_table_close(options.weights);
    cz_ckpt_close(options.resume);
    cz_params_destroy(params);
    cz_config_destroy(config);
    return lender_close(&blocks, status, err);
}
