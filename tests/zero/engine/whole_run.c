#include "tests/zero/engine/whole_run.h"

#include <stdio.h>

#include "ckpt/ckpt.h"
#include "tests/zero/engine/lender.h"
#include "zero/engine/create.h"

static cz_status scenario_config(const scenario *s, layout l, cz_config **out, cz_error *err)
{
    char json[1024];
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
        " \"zero_optimization\": {\"stage\": %d, \"offload_optimizer\": {\"device\": \"%s\"}}}",
        s->n_micro_batches, s->max_grad_norm, s->learning_rate, s->weight_decay, N_STEPS + 1,
        s->dtype == CZ_BF16 ? "true" : "false", s->dtype == CZ_FP16 ? "true" : "false", l.stage,
        l.offload ? "cpu" : "none");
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
    lender blocks = {.device = cz_cpu_device()};
    const cz_allocator allocator = lender_allocator(&blocks);
    cz_status status;

    CZ_TRY_CLEANUP(scenario_config(p->scenario, p->layout, &config, err));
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
    options.spill_dir = p->save_dir;
    CZ_TRY_CLEANUP(cz_engine_create_on(&(cz_seams){&fs, cz_cpu_device(), cz_disk_open}, &options,
                                       &engine, err));
    /* Some ranks still read the live table while the others wait in the save. */
    CZ_TRY_CLEANUP(play_steps(p, engine, err));
    cz_save_options save = CZ_SAVE_OPTIONS_INIT;
    save.dir = p->save_dir;
    status = cz_engine_save(engine, &save, err);

cleanup:
    cz_engine_destroy(engine);
    cz_table_close(options.weights);
    cz_ckpt_close(options.resume);
    cz_params_destroy(params);
    cz_config_destroy(config);
    return lender_close(&blocks, status, err);
}
