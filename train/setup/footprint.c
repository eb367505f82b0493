#include "train/setup/footprint.h"

#include <math.h>
#include <string.h>

#include "core/memory.h"
#include "train/ops/cpu.h"
#include "train/ops/gpu.h"

/* About the peak of a rank that trains a model of next to no size, which is its libraries, MPI and
 * chunks of files. tools/bench/memory.py measures it. */
#define PROCESS_NBYTES (32 * CZ_MIB)

/* A walk through the phases, on copies of the two lists that say what is frozen. */
typedef struct walk {
    const cz_workload *workload;
    cz_settings settings; /* As the engine sees the run. */
    cz_params params;     /* Borrows all but `tensors`. */
    cz_model_tensors tensors;
    cz_model model;
    cz_plan plan;
    cz_plan previous;
    cz_model_memory most;   /* The model's memory never shrinks. */
    size_t training_nbytes; /* Of each slot after the first, which also evaluates. */
    bool spills;
    cz_footprint footprint;
} walk;

cz_batch_size cz_workload_pass(const cz_workload *workload)
{
    cz_batch_size pass = workload->train;
    pass.n_rows *= cz_max(workload->tuning.n_merged, 1);
    if (workload->max_train_rows > 0)
        pass.n_rows = cz_min(pass.n_rows, workload->max_train_rows);
    return pass;
}

cz_dtype cz_workload_accumulation_dtype(const cz_workload *workload)
{
    const bool is_single = cz_workload_n_passes(workload) == 1;
    return is_single && !workload->names_accumulation_dtype ? workload->settings.weight_dtype
                                                            : workload->settings.accumulation_dtype;
}

size_t cz_pipeline_send_nbytes(const cz_workload *workload)
{
    const size_t n_tokens = cz_max(workload->train.n_rows * workload->train.row_length,
                                   workload->eval.n_rows * workload->eval.row_length);
    const cz_inputs *inputs = workload->inputs;
    return inputs->split.n_cuts > 0 ? cz_stream_nbytes(&inputs->config, n_tokens) : 0;
}

static void keep_larger(size_t *peak, const size_t *parts)
{
    if (cz_holdings_total(parts) > cz_holdings_total(peak))
        memcpy(peak, parts, CZ_N_PURPOSES * sizeof *parts);
}

/* `engine` is what the engine holds at some moment. */
static void note_moment(walk *w, cz_holdings engine)
{
    size_t *device = w->workload->on_gpu ? engine.gpu : engine.host;
    const size_t handover_nbytes = 2 * cz_pipeline_send_nbytes(w->workload); /* In, and out. */
    device[CZ_FOR_ACTIVATIONS] =
        w->most.activation_nbytes + (cz_workload_n_slots(w->workload) - 1) * w->training_nbytes;
    device[CZ_FOR_BUFFERS] += w->most.workspace_nbytes + handover_nbytes;
    engine.host[CZ_FOR_BUFFERS] += cz_workload_n_slots(w->workload) * w->most.staging_nbytes;
    engine.host[CZ_FOR_PROCESS] = PROCESS_NBYTES;
    keep_larger(w->footprint.parts.gpu, engine.gpu);
    keep_larger(w->footprint.parts.host, engine.host);
    keep_larger(w->footprint.parts.disk, engine.disk);
}

static bool unit_changes(const walk *w, size_t unit)
{
    const cz_flat_param *before = &w->previous.flats[cz_flat_index(unit, false)];
    const cz_flat_param *after = &w->plan.flats[cz_flat_index(unit, false)];
    return before->n_tensors != after->n_tensors ||
           memcmp(before->tensors, after->tensors, after->n_tensors * sizeof(size_t)) != 0;
}

/* The turns in which the engine moves units, in their order. */
typedef enum turn {
    LEAVING,
    SHRINKING,
    GROWING,
    COMING,
    STAYING
} turn;

static turn turn_of(const walk *w, size_t unit)
{
    const cz_flat_param *before = &w->previous.flats[cz_flat_index(unit, false)];
    const cz_flat_param *after = &w->plan.flats[cz_flat_index(unit, false)];
    if (unit_changes(w, unit))
        return after->shard_numel > before->shard_numel ? GROWING : SHRINKING;
    if (cz_is_offloaded(before) == cz_is_offloaded(after))
        return STAYING;
    return cz_is_offloaded(after) ? LEAVING : COMING;
}

/* For one place: updates `held`, and leaves in `peak` what it holds on the way. */
static void move_parts(size_t *held, size_t *peak, const size_t *from, const size_t *to,
                       bool keeps_weights)
{
    for (cz_purpose purpose = 0; purpose < CZ_N_PURPOSES; purpose++) {
        const bool is_kept = keeps_weights && purpose == CZ_FOR_WEIGHTS;
        peak[purpose] = held[purpose] + to[purpose];
        peak[purpose] -= is_kept ? cz_min(from[purpose], to[purpose]) : 0;
        held[purpose] = held[purpose] + to[purpose] - from[purpose];
    }
}

/* The units move one at a time, and the one that moves is held in both layouts. If only its
 * location changes, the weights that stay where they are do not move. */
static void note_change(walk *w)
{
    cz_holdings held = cz_moving_holdings(&w->previous);
    for (turn now = LEAVING; now < STAYING; now++) {
        const bool keeps_weights = now == LEAVING || now == COMING;
        for (size_t unit = 0; unit < w->params.n_units; unit++) {
            if (turn_of(w, unit) != now)
                continue;
            const cz_holdings from = cz_unit_holdings(&w->previous, unit);
            const cz_holdings to = cz_unit_holdings(&w->plan, unit);
            cz_holdings peak;
            move_parts(held.gpu, peak.gpu, from.gpu, to.gpu, keeps_weights);
            move_parts(held.host, peak.host, from.host, to.host, keeps_weights);
            move_parts(held.disk, peak.disk, from.disk, to.disk, keeps_weights);
            note_moment(w, peak);
        }
    }
}

static void grow_model_memory(walk *w, cz_model_mode mode, cz_batch_size batch)
{
    const cz_model_memory memory =
        cz_model_memory_for(&w->model, mode, batch.n_rows, batch.row_length);
    w->most.activation_nbytes = cz_max(w->most.activation_nbytes, memory.activation_nbytes);
    if (mode == CZ_MODEL_TRAIN)
        w->training_nbytes = cz_max(w->training_nbytes, memory.activation_nbytes);
    w->most.workspace_nbytes = cz_max(w->most.workspace_nbytes, memory.workspace_nbytes);
    w->most.staging_nbytes = cz_max(w->most.staging_nbytes, memory.staging_nbytes);
}

static bool backward_acquires(const void *model, size_t unit)
{
    return cz_model_backward_acquires(model, unit);
}

static void note_traffic(walk *w)
{
    const cz_workload *workload = w->workload;
    const size_t n_tokens = workload->train.n_rows * workload->train.row_length;
    const cz_step_outline step = {
        .n_passes = w->settings.accumulation_steps,
        .handover_nbytes = cz_stream_nbytes(w->model.config, n_tokens),
        .n_pipeline_stages = workload->inputs->split.n_cuts + 1,
        .n_own_exchanges = 1, /* For the loss, and any signal. */
        .context = &w->model,
        .backward_acquires = backward_acquires,
    };
    const cz_traffic traffic = cz_step_traffic(&w->params, &w->plan, &step);
    if (cz_traffic_total(&traffic).sent_nbytes >=
        cz_traffic_total(&w->footprint.traffic).sent_nbytes)
        w->footprint.traffic = traffic;
}

static void note_training(walk *w)
{
    const cz_plan *plan = &w->plan;
    cz_footprint *most = &w->footprint;
    const size_t state_nbytes = cz_checkpoint_nbytes(plan, false, w->spills);
    const size_t frozen_nbytes = cz_checkpoint_nbytes(plan, true, w->spills);
    note_traffic(w);
    most->snapshot_nbytes = cz_max(most->snapshot_nbytes, plan->snapshot_nbytes);
    most->trainable_numel = cz_max(most->trainable_numel, plan->trainable_numel);
    most->checkpoint_nbytes = cz_max(most->checkpoint_nbytes, state_nbytes + frozen_nbytes);
    most->checkpoint_state_nbytes = cz_max(most->checkpoint_state_nbytes, state_nbytes);
    if (plan->trainable_shard_numel > 0)
        most->offloaded_share =
            fmax(most->offloaded_share,
                 (double)plan->offloaded_numel / (double)plan->trainable_shard_numel);
    if (w->spills)
        most->spill_nbytes = cz_max(most->spill_nbytes, plan->frozen_shard_numel * sizeof(float));
}

static void set_frozen(walk *w, const bool *frozen)
{
    for (size_t i = 0; i < w->tensors.count; i++) {
        /* A tensor that has trained has an fp32 value, whatever the model's file held. */
        w->spills |=
            frozen[i] && !w->tensors.items[i].frozen && w->settings.weight_dtype != CZ_FP32;
        w->tensors.items[i].frozen = frozen[i];
        w->params.tensors[i].frozen = frozen[i];
    }
}

static cz_status visit_phase(walk *w, cz_error *err)
{
    const cz_workload *workload = w->workload;
    cz_plan_clear(&w->previous);
    w->previous = w->plan;
    CZ_TRY(cz_plan_make(&w->params, &w->settings, workload->pipeline_stage, workload->n_ranks,
                        workload->on_gpu, &w->plan, err));
    if (w->previous.flats)
        note_change(w);
    grow_model_memory(w, CZ_MODEL_TRAIN, cz_workload_pass(workload));
    grow_model_memory(w, CZ_MODEL_EVALUATE, workload->eval);
    cz_holdings held = cz_plan_holdings(&w->plan);
    held.host[CZ_FOR_SNAPSHOT] = workload->snapshots ? w->plan.snapshot_nbytes : 0;
    note_moment(w, held);
    w->footprint.retained_nbytes = cz_max(w->footprint.retained_nbytes, w->plan.retained_nbytes);
    if (workload->inputs->options->do_train)
        note_training(w);
    return CZ_OK;
}

static cz_status visit_phases(walk *w, cz_error *err)
{
    const cz_inputs *inputs = w->workload->inputs;
    const cz_freezing *freezing = &inputs->freezing;
    const size_t count = w->tensors.count;
    CZ_TRY(CZ_NEW(w->tensors.items, count, err));
    CZ_TRY(CZ_NEW(w->params.tensors, count, err));
    memcpy(w->tensors.items, inputs->tensors.items, count * sizeof *w->tensors.items);
    memcpy(w->params.tensors, w->workload->params->tensors, count * sizeof *w->params.tensors);

    CZ_TRY(visit_phase(w, err));
    for (size_t phase = inputs->phase + 1; phase < freezing->n_phases; phase++) {
        if (!inputs->options->do_train || freezing->steps[phase] >= w->workload->n_steps)
            continue;
        set_frozen(w, cz_frozen_in(freezing, phase));
        CZ_TRY(visit_phase(w, err));
    }
    return CZ_OK;
}

cz_status cz_footprint_of(const cz_workload *workload, cz_footprint *out, cz_error *err)
{
    const cz_inputs *inputs = workload->inputs;
    const cz_dtype dtype = workload->settings.weight_dtype;
    const cz_dtype source = inputs->options->config_name ? CZ_FP32 : inputs->config.stored_dtype;
    const cz_batch_size pass = cz_workload_pass(workload);
    CZ_TRY(cz_model_check_batch_size(pass.n_rows, pass.row_length, err));
    CZ_TRY(cz_model_check_batch_size(workload->eval.n_rows, workload->eval.row_length, err));
    cz_ops ops = cz_gpu_ops_outline(dtype);
    if (!workload->on_gpu)
        CZ_TRY(cz_cpu_ops_outline(dtype, &workload->n_threads, &ops, err));

    walk w = {
        .workload = workload,
        .settings = workload->settings,
        .params = *workload->params,
        .tensors = {.count = inputs->tensors.count, .graphs = inputs->tensors.graphs},
        .model = {.config = &inputs->config,
                  .ops = &ops,
                  .checkpointing = workload->checkpointing,
                  .max_head_chunk = workload->tuning.max_head_chunk,
                  .n_queued_batches = cz_workload_n_queued(workload)},
        .spills = dtype != CZ_FP32 && dtype != source,
    };
    w.settings.accumulation_steps = cz_workload_n_passes(workload);
    w.settings.accumulation_dtype = cz_workload_accumulation_dtype(workload);
    w.settings.max_gpu_nbytes = workload->tuning.max_gpu_nbytes;
    w.settings.max_retained_nbytes = workload->tuning.max_retained_nbytes;
    w.model.tensors = &w.tensors;
    cz_split_apply(&inputs->split, workload->pipeline_stage, &w.model);
    w.params.tensors = NULL;
    const cz_status status = visit_phases(&w, err);
    *out = w.footprint;
    out->gpu_nbytes = cz_holdings_total(out->parts.gpu);
    out->host_nbytes = cz_holdings_total(out->parts.host);
    out->disk_nbytes = cz_holdings_total(out->parts.disk);

    cz_plan_clear(&w.plan);
    cz_plan_clear(&w.previous);
    free(w.params.tensors);
    free(w.tensors.items);
    return status;
}
