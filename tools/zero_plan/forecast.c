#include "tools/zero_plan/forecast.h"

#include <stdlib.h>

#include "core/system.h"
#include "train/args/resolved_args.h"
#include "train/setup/fit.h"

static const struct {
    int stage;
    bool offload_optimizer;
    bool offload_param;
} layouts[CZ_MAX_FORECAST_LAYOUTS] = {
    {.stage = 0},
    {.stage = 1},
    {.stage = 2},
    {.stage = 3},
    {.stage = 1, .offload_optimizer = true},
    {.stage = 2, .offload_optimizer = true},
    {.stage = 3, .offload_optimizer = true},
    {.stage = 3, .offload_optimizer = true, .offload_param = true},
    {.stage = 3, .offload_param = true},
};

static cz_status add_layouts(cz_workload workload, size_t gpu_nbytes, cz_forecast *forecast,
                             cz_error *err)
{
    const cz_settings chosen = workload.settings;
    for (size_t i = 0; i < CZ_LENGTH(layouts); i++) {
        cz_forecast_layout layout = {.stage = layouts[i].stage,
                                     .offload_optimizer = layouts[i].offload_optimizer,
                                     .offload_param = layouts[i].offload_param};
        layout.chosen = layout.stage == chosen.stage &&
                        layout.offload_optimizer == chosen.offload_optimizer &&
                        layout.offload_param == chosen.offload_param;
        /* offload_param takes the optimizer along, so this one repeats the one before. */
        if (layout.offload_param && !layout.offload_optimizer && !layout.chosen)
            continue;
        workload.settings.stage = layout.stage;
        workload.settings.offload_optimizer = layout.offload_optimizer;
        workload.settings.offload_param = layout.offload_param;
        for (workload.pipeline_stage = 0; workload.pipeline_stage <= forecast->split.n_cuts;
             workload.pipeline_stage++)
            CZ_TRY(cz_fit_head(&workload, gpu_nbytes > 0 ? gpu_nbytes : SIZE_MAX,
                               &layout.footprints[workload.pipeline_stage], err));
        forecast->layouts[forecast->n_layouts++] = layout;
    }
    return CZ_OK;
}

/* As in a run: the ranks of --nproc divide this machine's cores, unless the user has chosen. */
static size_t count_threads(const cz_train_options *options)
{
    const char *chosen = getenv("OMP_NUM_THREADS");
    const size_t n_sharing = chosen && chosen[0] ? 1 : cz_max(options->nproc, 1);
    return cz_max(cz_thread_count() / n_sharing, 1);
}

static cz_status size_batches(const cz_inputs *inputs, cz_workload *workload, cz_error *err)
{
    const cz_train_options *options = inputs->options;
    const cz_train_task task = inputs->config.task;
    size_t row_length = 0;
    CZ_TRY(cz_inputs_row_limit(inputs, &row_length, err));
    if (options->do_train)
        workload->train = cz_batch_size_of(task, workload->settings.micro_batch_rows, row_length);
    if (options->do_eval || options->do_predict)
        workload->eval = cz_batch_size_of(task, options->per_device_eval_batch_size, row_length);
    return CZ_OK;
}

cz_status cz_forecast_make(const cz_train_options *options, size_t n_ranks, size_t gpu_nbytes,
                           const cz_log *log, cz_forecast *out, cz_error *err)
{
    cz_resolved_args resolved;
    cz_inputs inputs = {.options = options, .log = log};
    cz_params *params = NULL;
    cz_status status;
    *out = (cz_forecast){0};

    CZ_TRY(cz_check_stages(n_ranks, options->pipeline_stages, err));
    n_ranks /= options->pipeline_stages;
    CZ_TRY(cz_resolve_args(options, n_ranks, log, &resolved, err));
    cz_workload workload = {
        .settings = resolved.settings,
        .n_steps = options->max_steps > 0 ? (uint64_t)options->max_steps : UINT64_MAX,
        .n_ranks = n_ranks,
        .n_threads = count_threads(options),
        .on_gpu = options->device != CZ_USE_CPU,
        .checkpointing = options->gradient_checkpointing,
        .snapshots = cz_wants_snapshots(options),
    };
    CZ_TRY_CLEANUP(cz_comm_create(&(cz_transport)CZ_TRANSPORT_INIT, &inputs.comm, err));
    CZ_TRY_CLEANUP(cz_inputs_load_model(&inputs, err));
    CZ_TRY_CLEANUP(cz_inputs_declare(&inputs, resolved.decay_all, &params, err));
    CZ_TRY_CLEANUP(size_batches(&inputs, &workload, err));
    out->workload = workload;
    out->split = inputs.split;
    for (size_t stage = 0; stage <= inputs.split.n_cuts; stage++)
        out->stage_texts[stage] = cz_split_stage_text(&inputs.split, &inputs.config, stage);
    out->task = inputs.config.task;
    out->n_labels = inputs.config.n_labels;
    out->numel = params->numel;
    out->changes_frozen_set = cz_phase_after(&inputs.freezing, workload.n_steps - 1) > 0;
    workload.inputs = &inputs;
    workload.params = params;
    status = add_layouts(workload, gpu_nbytes, out, err);

cleanup:
    cz_params_destroy(params);
    cz_comm_destroy(inputs.comm);
    cz_inputs_clear(&inputs);
    cz_resolved_args_clear(&resolved);
    return status;
}
