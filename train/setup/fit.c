#include "train/setup/fit.h"

#include <stdlib.h>

#include "core/system.h"
#include "core/text.h"
#include "zero/engine/ram_check.h"

/* Ways to need less, as bits. Each costs more speed than all before it. */
enum {
    ONE_EVAL_ROW = 1,
    SHARD_GRADIENTS = 2,
    SHARD_ALL = 4,
    ONE_ROW = 8,
    RECOMPUTE = 16,
    OFFLOAD_STATE = 32,
    OFFLOAD_WEIGHTS = 64,
    N_COMBINATIONS = 128,
};

static const char *const remedies[] = {
    "--per_device_eval_batch_size 1",
    "ZeRO stage 2",
    "ZeRO stage 3",
    "--per_device_train_batch_size 1 and more accumulation",
    "--gradient_checkpointing",
    "offload_optimizer, as in configs/offload.json",
    "offload_param in stage 3",
};

/* What is free for one rank. */
typedef struct room {
    size_t gpu_nbytes;
    size_t host_nbytes;
} room;

static cz_workload with_remedies(cz_workload workload, unsigned chosen)
{
    cz_settings *settings = &workload.settings;
    const size_t n_rows = cz_task_rows_an_example(workload.inputs->config.task);
    if ((chosen & SHARD_GRADIENTS) && settings->stage < 2)
        settings->stage = 2;
    if (chosen & (SHARD_ALL | OFFLOAD_WEIGHTS))
        settings->stage = 3;
    if ((chosen & OFFLOAD_STATE) && settings->stage == 0)
        settings->stage = 2;
    if (chosen & ONE_ROW) {
        settings->accumulation_steps *= cz_max(workload.train.n_rows / n_rows, 1);
        settings->accumulation_dtype =
            workload.train.n_rows > n_rows ? CZ_FP32 : settings->accumulation_dtype;
        workload.train.n_rows = cz_min(workload.train.n_rows, n_rows);
    }
    if (chosen & ONE_EVAL_ROW)
        workload.eval.n_rows = cz_min(workload.eval.n_rows, n_rows);
    workload.checkpointing |= (chosen & RECOMPUTE) != 0;
    if ((chosen & OFFLOAD_STATE) && !settings->offload_optimizer)
        settings->offload_optimizer = CZ_OFFLOAD_CPU;
    if ((chosen & OFFLOAD_WEIGHTS) && !settings->offload_param)
        settings->offload_param = CZ_OFFLOAD_CPU;
    return workload;
}

static cz_status list_remedies(unsigned chosen, size_t nbytes, cz_string *advice, cz_error *err)
{
    CZ_TRY(
        cz_string_format(advice, err, "it would fit, in %s,", cz_bytes_text((double)nbytes).text));
    const char *joint = " with ";
    for (size_t i = 0; i < CZ_LENGTH(remedies); i++) {
        if (!(chosen >> i & 1))
            continue;
        CZ_TRY(cz_string_format(advice, err, "%s%s", joint, remedies[i]));
        joint = ", and with ";
    }
    return CZ_OK;
}

/* What the pipeline's largest stage needs of a GPU, and of RAM for each of `n_sharing` ranks.
 * Unless those are all the ranks, their pipeline stages are not known, and each counts as the
 * largest. */
static cz_status weigh_stages(cz_workload workload, size_t gpu_nbytes, size_t n_sharing,
                              cz_footprint *out, cz_error *err)
{
    const size_t n_cuts = workload.inputs->split.n_cuts;
    size_t total_host_nbytes = 0;
    *out = (cz_footprint){0};
    for (workload.pipeline_stage = 0; workload.pipeline_stage <= n_cuts;
         workload.pipeline_stage++) {
        cz_footprint stage;
        CZ_TRY(cz_fit_head(&workload, gpu_nbytes, &stage, err));
        out->gpu_nbytes = cz_max(out->gpu_nbytes, stage.gpu_nbytes);
        out->host_nbytes = cz_max(out->host_nbytes, stage.host_nbytes);
        total_host_nbytes += stage.host_nbytes;
    }
    if (n_sharing == (n_cuts + 1) * workload.n_ranks)
        out->host_nbytes = cz_divide_up(total_host_nbytes, n_cuts + 1);
    return CZ_OK;
}

/* `n_sharing` is the number of ranks whose RAM is short, or 0 if the GPU's memory is. */
static cz_status advise(const cz_workload *workload, room available, size_t n_sharing,
                        cz_string *advice, cz_error *err)
{
    bool fits_gpu_alone = false;
    const unsigned end = workload->on_gpu ? N_COMBINATIONS : OFFLOAD_STATE;
    for (unsigned chosen = 1; chosen < end; chosen++) {
        cz_footprint footprint;
        CZ_TRY(weigh_stages(with_remedies(*workload, chosen), available.gpu_nbytes, n_sharing,
                            &footprint, err));
        if (!cz_fits_gpu(&footprint, available.gpu_nbytes))
            continue;
        fits_gpu_alone = true;
        if (footprint.host_nbytes <= available.host_nbytes)
            return list_remedies(
                chosen, n_sharing ? n_sharing * footprint.host_nbytes : footprint.gpu_nbytes,
                advice, err);
    }
    if (!fits_gpu_alone)
        return cz_string_format(advice, err,
                                "no stage or offload makes it fit: shorten the rows with "
                                "--max_seq_length, free the GPU, or use --device cpu");
    return cz_string_format(
        advice, err,
        "%s: %s, train fewer tensors with --freeze, or use more machines. "
        "zero_plan shows what each takes",
        n_sharing ? "no stage makes it fit" : "the RAM is too small to offload",
        workload->on_gpu && n_sharing ? "offload less" : "shorten the rows with --max_seq_length");
}

static cz_status judge(const cz_workload *workload, const cz_footprint *footprint,
                       const cz_ram_demand *demand, size_t gpu_nbytes, cz_error *err)
{
    const room available = {workload->on_gpu ? gpu_nbytes : SIZE_MAX,
                            demand->limit.free_nbytes / demand->n_ranks};
    const bool fits_gpu = cz_fits_gpu(footprint, available.gpu_nbytes);
    if (fits_gpu && demand->nbytes <= demand->limit.free_nbytes)
        return CZ_OK;
    cz_string advice = {0};
    cz_status status = advise(workload, available, fits_gpu ? demand->n_ranks : 0, &advice, err);
    if (status == CZ_OK && fits_gpu)
        status = cz_judge_ram(demand, advice.data, err);
    else if (status == CZ_OK)
        status =
            cz_fail(err, CZ_ERR_MEMORY,
                    "the run needs %s on the GPU, and %s in reserve for CUDA, but %s are free; %s",
                    cz_bytes_text((double)footprint->gpu_nbytes).text,
                    cz_bytes_text(CZ_GPU_RESERVE_NBYTES).text,
                    cz_bytes_text((double)gpu_nbytes).text, advice.data);
    free(advice.data);
    return status;
}

/* Smaller chunks may need more, since several need room to sum their gradients. */
cz_status cz_fit_head(cz_workload *workload, size_t gpu_nbytes, cz_footprint *out, cz_error *err)
{
    cz_workload leaner = *workload;
    workload->max_head_chunk = 0;
    CZ_TRY(cz_footprint_of(workload, out, err));
    for (size_t chunk = 2048; chunk >= 256 && !cz_fits_gpu(out, gpu_nbytes); chunk /= 2) {
        cz_footprint footprint;
        leaner.max_head_chunk = chunk;
        CZ_TRY(cz_footprint_of(&leaner, &footprint, err));
        if (footprint.gpu_nbytes < out->gpu_nbytes) {
            *workload = leaner;
            *out = footprint;
        }
    }
    return CZ_OK;
}

cz_status cz_check_fit(const cz_workload *workload, cz_comm *comm, size_t gpu_nbytes, cz_error *err)
{
    cz_footprint footprint = {0};
    cz_ram_demand demand;
    CZ_TRY(cz_comm_agree(comm, cz_footprint_of(workload, &footprint, err), err));
    CZ_TRY(cz_weigh_ram(cz_system_fs(), cz_host_id(), comm, footprint.host_nbytes, &demand, err));
    return cz_comm_agree(comm, judge(workload, &footprint, &demand, gpu_nbytes, err), err);
}

cz_status cz_snapshots_fit(cz_workload workload, cz_comm *comm, bool *fits, cz_error *err)
{
    cz_footprint footprint = {0};
    workload.snapshots = true;
    CZ_TRY(cz_comm_agree(comm, cz_footprint_of(&workload, &footprint, err), err));
    return cz_ram_holds(comm, footprint.host_nbytes, fits, err);
}
