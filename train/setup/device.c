#include "train/setup/device.h"

#include <string.h>

#include "core/comm/comm.h"
#include "core/device/gpu.h"
#include "core/memory.h"
#include "core/text.h"
#include "train/ops/cpu.h"
#include "train/ops/gpu.h"
#include "train/resume/resume_diff.h"
#include "zero/config/config.h"
#include "zero/engine/warm_up.h"

static bool has_bf16(const cz_gpu *gpu)
{
    return gpu->info.capability >= CZ_BF16_CAPABILITY;
}

static cz_status create_ops(cz_run *run, cz_error *err)
{
    const cz_gpu *gpu = run->gpu;
    const cz_dtype dtype = run->resolved.settings.weight_dtype;
    if (!gpu)
        return cz_cpu_ops_create(dtype, &run->ops, err);
    if (dtype == CZ_BF16 && !has_bf16(gpu))
        return cz_fail(err, CZ_ERR_UNSUPPORTED,
                       "%s has no bf16 tensor cores, which came with Ampere; use --fp16",
                       gpu->info.name);
    return gpu->module->ops->create(gpu->device, &gpu->info, dtype, &run->ops, err);
}

cz_status cz_run_choose_device(cz_run *run, cz_error *err)
{
    const cz_device_choice choice = run->options->device;
    const cz_status status =
        choice == CZ_USE_CPU ? CZ_OK : cz_gpu_open(run->comm, CZ_ANY_GPU, &run->gpu, err);
    if (status == CZ_ERR_NOT_FOUND && choice == CZ_USE_ANY_DEVICE) {
        cz_log_message(run->log, CZ_LOG_INFO, "using the CPU, since %.*s",
                       (int)strcspn(err->message, ";"), err->message);
    } else if (status != CZ_OK) {
        cz_error_prefix(status, err, "--device %s", choice == CZ_USE_CUDA ? "cuda" : "auto");
        return status;
    }
    return cz_comm_agree(run->comm, create_ops(run, err), err);
}

static cz_batch_size largest_batch(const cz_dataset *data, size_t n_examples)
{
    if (!data)
        return (cz_batch_size){0};
    const cz_dataset_info *info = cz_dataset_describe(data);
    return cz_batch_size_of(info->task, cz_min(n_examples, info->n_rows), info->max_row_tokens);
}

static cz_batch_size largest_eval_batch(const cz_run *run)
{
    const size_t n_examples = run->options->per_device_eval_batch_size;
    const cz_batch_size eval = largest_batch(run->inputs.eval_data, n_examples);
    const cz_batch_size test = largest_batch(run->inputs.test_data, n_examples);
    return (cz_batch_size){cz_max(eval.n_rows, test.n_rows),
                           cz_max(eval.row_length, test.row_length)};
}

static bool is_from_file(const cz_config *config, cz_key_id id)
{
    return cz_config_is_set(config, id) && config->values[id].origin[0] == '\0';
}

cz_workload cz_run_workload(const cz_run *run)
{
    const cz_settings *settings = &run->resolved.settings;
    return (cz_workload){
        .inputs = &run->inputs,
        .params = run->params,
        .settings = *settings,
        .names_accumulation_dtype = cz_config_is_set(run->resolved.config, CZ_KEY_SUM_DTYPE),
        .names_state_format = is_from_file(run->resolved.config, CZ_KEY_8BIT_STATE),
        .n_steps = run->resolved.length,
        .pipeline_stage = cz_comm_stage(run->comm),
        .n_ranks = run->n_replicas,
        .n_threads = cz_thread_count(),
        .on_gpu = run->gpu != NULL,
        .gpu_has_bf16 = run->gpu && has_bf16(run->gpu),
        .checkpointing = run->options->gradient_checkpointing,
        .snapshots = run->saves.has_snapshots,
        .train = largest_batch(run->inputs.train_data, settings->micro_batch_rows),
        .eval = largest_eval_batch(run),
        .max_train_rows = largest_batch(run->inputs.train_data, SIZE_MAX).n_rows,
        .asked_n_merged = run->options->merged_micro_batches,
        .resumed_n_merged = cz_run_resumed_n_merged(run),
        .tuning = run->tuning,
    };
}

/* Collective. NCCL takes its own memory first. */
static cz_status measure_gpu(const cz_run *run, size_t *free_nbytes, cz_error *err)
{
    if (!run->gpu)
        return CZ_OK;
    cz_plan plan = {0};
    cz_status status = cz_plan_make(run->params, &run->resolved.settings, cz_comm_stage(run->comm),
                                    run->n_replicas, true, &plan, err);
    status = cz_comm_agree(run->comm, status, err);
    if (status == CZ_OK)
        status = cz_warm_up_collectives(run->gpu, run->comm, &plan, err);
    cz_plan_clear(&plan);
    CZ_TRY(status);
    status = run->gpu->module->free_nbytes(run->gpu->device, free_nbytes, err);
    return cz_comm_agree(run->comm, status, err);
}

/* Collective. The ranks of a pipeline stage have one plan, which must fit the fullest GPU. */
static cz_status find_least(const cz_run *run, size_t *nbytes, cz_error *err)
{
    const size_t mine = *nbytes;
    size_t *all = NULL;
    cz_status status = cz_comm_agree(run->comm, CZ_NEW(all, run->n_ranks, err), err);
    if (status == CZ_OK)
        status = cz_comm_collect(run->comm, &mine, all, sizeof mine, err);
    for (size_t i = 0; status == CZ_OK && all && i < run->n_replicas; i++)
        *nbytes = cz_min(*nbytes, all[cz_comm_stage(run->comm) * run->n_replicas + i]);
    free(all);
    return status;
}

static void warn_of_last_bits(const cz_run *run, const cz_workload *workload, size_t free_nbytes)
{
    const cz_label room = cz_bytes_text((double)free_nbytes);
    const size_t n_merged = cz_max(run->tuning.n_merged, 1);
    if (run->tuning.max_head_chunk > 0)
        cz_log_message(run->log, CZ_LOG_WARNING,
                       "to fit in %s, the head takes %zu targets at a time; with more GPU memory "
                       "it is faster, and the last bits differ",
                       room.text, run->tuning.max_head_chunk);
    if (cz_merges_by_itself(workload) && workload->asked_n_merged == 0 &&
        workload->resumed_n_merged > 0 && workload->resumed_n_merged != n_merged)
        cz_log_message(run->log, CZ_LOG_WARNING,
                       "the resumed run took its micro-batches %zu at a time, which does not fit "
                       "in %s; this one takes %zu, so the last bits differ",
                       workload->resumed_n_merged, room.text, n_merged);
}

/* Collective. */
static cz_status tune(cz_run *run, size_t free_nbytes, cz_error *err)
{
    cz_workload workload = cz_run_workload(run);
    cz_footprint footprint = {0};
    CZ_TRY(find_least(run, &free_nbytes, err));
    CZ_TRY(cz_comm_agree(run->comm, cz_tune(&workload, free_nbytes, &footprint, err), err));
    run->tuning = workload.tuning;
    run->model.max_head_chunk = run->tuning.max_head_chunk;
    if (cz_fits_gpu(&footprint, free_nbytes))
        warn_of_last_bits(run, &workload, free_nbytes);
    return CZ_OK;
}

cz_status cz_run_reserve_slots(cz_run *run, cz_error *err)
{
    const cz_workload workload = cz_run_workload(run);
    const cz_batch_size train = cz_workload_pass(&workload);
    const cz_batch_size eval = workload.eval;
    for (size_t i = 0; i < cz_workload_n_slots(&workload); i++) {
        if (run->slots[i])
            CZ_TRY(cz_slot_reserve(&run->model, run->slots[i], CZ_MODEL_TRAIN, train.n_rows,
                                   train.row_length, err));
        else
            CZ_TRY(
                cz_slot_create(&run->model, train.n_rows, train.row_length, &run->slots[i], err));
    }
    return cz_slot_reserve(&run->model, run->slots[0], CZ_MODEL_EVALUATE, eval.n_rows,
                           eval.row_length, err);
}

cz_status cz_run_prepare_model(cz_run *run, cz_error *err)
{
    run->model = (cz_model){
        .config = &run->inputs.config,
        .tensors = &run->inputs.tensors,
        .ops = &run->ops,
        .checkpointing = run->options->gradient_checkpointing,
    };
    cz_split_apply(&run->inputs.split, cz_comm_stage(run->comm), &run->model);
    size_t gpu_nbytes = SIZE_MAX;
    cz_status status = cz_inputs_declare(&run->inputs, run->resolved.decay_all, &run->params, err);
    CZ_TRY(cz_comm_agree(run->comm, status, err));
    CZ_TRY(measure_gpu(run, &gpu_nbytes, err));
    CZ_TRY(tune(run, gpu_nbytes, err));
    const cz_workload workload = cz_run_workload(run);
    run->model.n_queued_batches = cz_workload_n_queued(&workload);
    CZ_TRY(cz_check_fit(&workload, run->comm, gpu_nbytes, err));
    CZ_TRY(cz_check_disk_fit(cz_system_fs(), &workload, run->comm, err));
    if (cz_wants_snapshots(run->options))
        CZ_TRY(cz_snapshots_fit(workload, run->comm, &run->saves.has_snapshots, err));

    const cz_batch_size train = cz_workload_pass(&workload);
    const cz_batch_size eval = workload.eval;
    CZ_TRY(cz_batch_init(&run->batch, cz_max(train.n_rows, eval.n_rows),
                         cz_max(train.row_length, eval.row_length), err));
    return cz_run_reserve_slots(run, err);
}
