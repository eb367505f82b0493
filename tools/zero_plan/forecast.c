#include "tools/zero_plan/forecast.h"

#include <stdlib.h>

#include "core/system.h"
#include "train/args/resolved_args.h"
#include "zero/config/config.h"

static const struct {
    int stage;
    bool offload_optimizer;
    bool offload_param;
} plain_layouts[] = {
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

static bool is_listed(const cz_forecast *forecast, const cz_settings *settings)
{
    for (size_t i = 0; i < forecast->n_layouts; i++) {
        const cz_forecast_layout *layout = &forecast->layouts[i];
        if (layout->stage == settings->stage &&
            layout->offload_optimizer == settings->offload_optimizer &&
            layout->offload_param == settings->offload_param &&
            layout->has_8bit_state == settings->has_8bit_state &&
            layout->has_auto_ratio == settings->has_auto_ratio)
            return true;
    }
    return false;
}

static cz_status add_layout(cz_workload workload, size_t gpu_nbytes, bool chosen,
                            cz_forecast *forecast, cz_error *err)
{
    cz_settings *settings = &workload.settings;
    settings->has_auto_ratio &= settings->offload_optimizer != CZ_OFFLOAD_NONE;
    if (is_listed(forecast, settings))
        return CZ_OK;
    cz_forecast_layout *layout = &forecast->layouts[forecast->n_layouts++];
    layout->stage = settings->stage;
    layout->offload_optimizer = settings->offload_optimizer;
    layout->offload_param = settings->offload_param;
    layout->has_8bit_state = settings->has_8bit_state;
    layout->has_auto_ratio = settings->has_auto_ratio;
    layout->chosen = chosen;
    for (workload.pipeline_stage = 0; workload.pipeline_stage <= forecast->split.n_cuts;
         workload.pipeline_stage++)
        CZ_TRY(cz_tune(&workload, gpu_nbytes > 0 ? gpu_nbytes : SIZE_MAX,
                       &layout->footprints[workload.pipeline_stage], err));
    layout->n_merged = cz_max(workload.tuning.n_merged, 1);
    return CZ_OK;
}

static cz_offload_device device_for(bool offloads, cz_offload_device chosen)
{
    if (!offloads)
        return CZ_OFFLOAD_NONE;
    return chosen ? chosen : CZ_OFFLOAD_CPU;
}

static cz_status add_plain_layouts(const cz_workload *workload, size_t gpu_nbytes,
                                   cz_forecast *forecast, cz_error *err)
{
    const cz_settings *given = &workload->settings;
    for (size_t i = 0; i < CZ_LENGTH(plain_layouts); i++) {
        cz_workload changed = *workload;
        cz_settings *settings = &changed.settings;
        settings->stage = plain_layouts[i].stage;
        settings->offload_optimizer =
            device_for(plain_layouts[i].offload_optimizer, given->offload_optimizer);
        settings->offload_param = device_for(plain_layouts[i].offload_param, given->offload_param);
        const bool chosen = settings->stage == given->stage &&
                            settings->offload_optimizer == given->offload_optimizer &&
                            settings->offload_param == given->offload_param;
        /* offload_param takes the optimizer along, so this one repeats the one before. */
        if (!settings->offload_param || settings->offload_optimizer || chosen)
            CZ_TRY(add_layout(changed, gpu_nbytes, chosen, forecast, err));
    }
    forecast->n_plain = forecast->n_layouts;
    return CZ_OK;
}

/* They keep the chosen stage where they can, and are in the order of their speed. */
static cz_status add_alternatives(const cz_workload *workload, size_t gpu_nbytes,
                                  cz_forecast *forecast, cz_error *err)
{
    const struct {
        bool is_shown;
        cz_offload_device offload_optimizer;
        cz_offload_device offload_param;
        bool has_other_state;
        bool has_auto_ratio;
    } alternatives[] = {
        {.is_shown = true, .has_other_state = true},
        {.is_shown = gpu_nbytes > 0, .offload_optimizer = CZ_OFFLOAD_CPU, .has_auto_ratio = true},
        {.is_shown = workload->on_gpu, .offload_optimizer = CZ_OFFLOAD_CPU},
        {.is_shown = workload->on_gpu,
         .offload_optimizer = CZ_OFFLOAD_CPU,
         .has_other_state = true},
        {.is_shown = true, .offload_optimizer = CZ_OFFLOAD_NVME},
        {.is_shown = true, .offload_optimizer = CZ_OFFLOAD_NVME, .offload_param = CZ_OFFLOAD_NVME},
    };
    for (size_t i = 0; i < CZ_LENGTH(alternatives) && workload->train.n_rows > 0; i++) {
        cz_workload changed = *workload;
        cz_settings *settings = &changed.settings;
        settings->offload_optimizer = alternatives[i].offload_optimizer;
        settings->offload_param = alternatives[i].offload_param;
        settings->has_8bit_state ^= alternatives[i].has_other_state;
        settings->has_auto_ratio = alternatives[i].has_auto_ratio;
        settings->offload_ratio = 1;
        if (settings->offload_param)
            settings->stage = 3;
        else if (settings->offload_optimizer && settings->stage == 0)
            settings->stage = 2;
        if (alternatives[i].is_shown)
            CZ_TRY(add_layout(changed, gpu_nbytes, false, forecast, err));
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
        .names_accumulation_dtype = cz_config_is_set(resolved.config, CZ_KEY_SUM_DTYPE),
        .n_steps = options->max_steps > 0 ? (uint64_t)options->max_steps : UINT64_MAX,
        .n_ranks = n_ranks,
        .n_threads = count_threads(options),
        .on_gpu = options->device != CZ_USE_CPU,
        .checkpointing = options->gradient_checkpointing,
        .snapshots = cz_wants_snapshots(options),
        .asked_n_merged = options->merged_micro_batches,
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
    CZ_TRY_CLEANUP(add_plain_layouts(&workload, gpu_nbytes, out, err));
    status = add_alternatives(&workload, gpu_nbytes, out, err);

cleanup:
    cz_params_destroy(params);
    cz_comm_destroy(inputs.comm);
    cz_inputs_clear(&inputs);
    cz_resolved_args_clear(&resolved);
    return status;
}
