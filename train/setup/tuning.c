#include "train/setup/tuning.h"

#include "core/dtype.h"
#include "zero/plan/retention.h"

#define MAX_HEAD_CHUNK 2048
#define MIN_HEAD_CHUNK 256
/* An automatic ratio may leave one part in so many of the free memory unused. */
#define RATIO_RESOLUTION 4096
/* Each number of merged micro-batches that is weighed is less than the last by one part in so many,
 * or by 1. */
#define MERGE_RESOLUTION 8
/* Retained weights leave one part in so many of the GPU free, since NCCL takes buffers at its first
 * call with each peer. */
#define RETENTION_MARGIN 20

/* The best tuning so far. */
typedef struct search {
    cz_workload workload;
    cz_footprint footprint;
    size_t gpu_nbytes;
} search;

/* Takes the tuning if it fits. */
static cz_status attempt(search *s, cz_tuning tuning, bool *fits, cz_error *err)
{
    cz_workload workload = s->workload;
    workload.tuning = tuning;
    const cz_batch_size pass = cz_workload_pass(&workload);
    *fits = false;
    if (cz_model_check_batch_size(pass.n_rows, pass.row_length, NULL) != CZ_OK)
        return CZ_OK;
    cz_footprint footprint;
    CZ_TRY(cz_footprint_of(&workload, &footprint, err));
    *fits = cz_fits_gpu(&footprint, s->gpu_nbytes);
    if (*fits) {
        s->workload.tuning = tuning;
        s->footprint = footprint;
    }
    return CZ_OK;
}

/* Smaller chunks may need more, since several need room to sum their gradients. */
static cz_status fit_head(search *s, cz_error *err)
{
    cz_workload leaner = s->workload;
    for (size_t chunk = MAX_HEAD_CHUNK;
         chunk >= MIN_HEAD_CHUNK && !cz_fits_gpu(&s->footprint, s->gpu_nbytes); chunk /= 2) {
        cz_footprint footprint;
        leaner.tuning.max_head_chunk = chunk;
        CZ_TRY(cz_footprint_of(&leaner, &footprint, err));
        if (footprint.gpu_nbytes < s->footprint.gpu_nbytes) {
            s->workload.tuning = leaner.tuning;
            s->footprint = footprint;
        }
    }
    return CZ_OK;
}

/* Finds the fewest passes that fit. One is tried first, since it alone may shrink the gradients. */
static cz_status merge_what_fits(search *s, cz_error *err)
{
    const size_t n_micro_batches = s->workload.settings.accumulation_steps;
    cz_tuning tuning = s->workload.tuning;
    size_t too_few = 0;
    size_t enough = n_micro_batches;
    for (size_t n_passes = 1; too_few + 1 < enough; n_passes = (too_few + enough) / 2) {
        bool fits = false;
        tuning.n_merged = cz_divide_up(n_micro_batches, n_passes);
        CZ_TRY(attempt(s, tuning, &fits, err));
        *(fits ? &enough : &too_few) = n_passes;
    }
    return CZ_OK;
}

static bool has_auto_ratio(const search *s)
{
    return s->workload.settings.offload_optimizer && s->workload.settings.has_auto_ratio;
}

/* It bisects, since a change of the frozen set holds some units twice. */
static cz_status keep_state(search *s, cz_error *err)
{
    if (!has_auto_ratio(s) || !cz_fits_gpu(&s->footprint, s->gpu_nbytes))
        return CZ_OK;
    cz_tuning tuning = s->workload.tuning;
    size_t enough = tuning.max_gpu_nbytes;
    size_t too_much = s->gpu_nbytes - CZ_GPU_RESERVE_NBYTES + 1;
    const size_t resolution = cz_max(too_much / RATIO_RESOLUTION, 1);
    for (size_t nbytes = too_much - 1; enough + resolution < too_much;
         nbytes = enough + (too_much - enough) / 2) {
        bool fits = false;
        tuning.max_gpu_nbytes = nbytes;
        CZ_TRY(attempt(s, tuning, &fits, err));
        *(fits ? &enough : &too_much) = nbytes;
    }
    return CZ_OK;
}

/* About the bytes that a step moves through the host's memory, on all ranks.
 * tools/bench/host_bytes.py counts the real ones. */
static double host_traffic(const search *s)
{
    const cz_workload *workload = &s->workload;
    const cz_footprint *footprint = &s->footprint;
    cz_settings settings = workload->settings;
    settings.accumulation_dtype = cz_workload_accumulation_dtype(workload);
    const double n_passes = (double)cz_workload_n_passes(workload);
    const double width = (double)cz_dtype_nbytes(settings.weight_dtype);
    const double sum_width = (double)cz_dtype_nbytes(settings.accumulation_dtype);

    /* A gradient lands and is read. With several passes, its sum is read and written too. */
    const double gradients = n_passes * 2 * (width + (n_passes > 1 ? sum_width : 0));
    /* The sum is read. The state is read and written, and the weight is written and sent. */
    const double update = 2 * cz_trainable_element_nbytes(&settings) - sum_width;
    /* Offloaded weights, frozen ones too, go up for each forward and each backward pass. */
    const size_t weight_nbytes =
        footprint->parts.host[CZ_FOR_WEIGHTS] + footprint->parts.disk[CZ_FOR_WEIGHTS];
    return footprint->offloaded_share * (double)footprint->trainable_numel * (gradients + update) +
           n_passes * 2 * (double)(weight_nbytes * workload->n_ranks);
}

/* The next smaller pass to weigh, as even as its number of passes allows. */
static size_t merge_fewer(size_t n_merged, size_t n_micro_batches)
{
    const size_t most = n_merged - cz_max(n_merged / MERGE_RESOLUTION, 1);
    return cz_divide_up(n_micro_batches, cz_divide_up(n_micro_batches, most));
}

/* Smaller passes are more, but leave room for state. Of equals, the largest pass wins. */
static cz_status move_least(search *s, cz_error *err)
{
    const size_t n_micro_batches = s->workload.settings.accumulation_steps;
    CZ_TRY(merge_what_fits(s, err));
    cz_tuning tuning = s->workload.tuning;
    CZ_TRY(keep_state(s, err));
    while (has_auto_ratio(s) && tuning.n_merged > 1 && host_traffic(s) > 0) {
        search other = *s;
        bool fits = false;
        tuning.n_merged = merge_fewer(tuning.n_merged, n_micro_batches);
        CZ_TRY(attempt(&other, tuning, &fits, err));
        if (!fits)
            continue;
        CZ_TRY(keep_state(&other, err));
        if (host_traffic(&other) < host_traffic(s))
            *s = other;
    }
    return CZ_OK;
}

/* The number of passes decides the last bits, so a resumed run keeps it if it can. */
static cz_status spend_rest(search *s, cz_error *err)
{
    if (s->workload.asked_n_merged > 0 || !cz_merges_by_itself(&s->workload))
        return keep_state(s, err);
    bool repeats = false;
    cz_tuning resumed = s->workload.tuning;
    resumed.n_merged = s->workload.resumed_n_merged;
    if (resumed.n_merged > 0)
        CZ_TRY(attempt(s, resumed, &repeats, err));
    return repeats ? keep_state(s, err) : move_least(s, err);
}

/* It comes last, since nothing else may depend on it. */
static cz_status retain_weights(search *s, cz_error *err)
{
    const cz_settings *settings = &s->workload.settings;
    const size_t taken_nbytes =
        s->footprint.gpu_nbytes + CZ_GPU_RESERVE_NBYTES + s->gpu_nbytes / RETENTION_MARGIN;
    cz_tuning tuning = s->workload.tuning;
    tuning.max_retained_nbytes = s->gpu_nbytes - cz_min(taken_nbytes, s->gpu_nbytes);
    if (cz_config_limits_retention(settings))
        tuning.max_retained_nbytes =
            cz_min(tuning.max_retained_nbytes, cz_configured_retained_nbytes(settings, true));
    bool fits = false;
    return attempt(s, tuning, &fits, err);
}

cz_status cz_tune(cz_workload *workload, size_t gpu_nbytes, cz_footprint *out, cz_error *err)
{
    search s = {.workload = *workload, .gpu_nbytes = gpu_nbytes};
    s.workload.tuning = (cz_tuning){
        .n_merged = cz_min(workload->asked_n_merged, workload->settings.accumulation_steps),
        .max_gpu_nbytes = 1, /* It keeps nothing. With 0 the engine would choose for itself. */
    };
    if (!workload->on_gpu)
        s.workload.tuning.max_retained_nbytes =
            cz_configured_retained_nbytes(&workload->settings, false);
    CZ_TRY(cz_footprint_of(&s.workload, &s.footprint, err));
    if (workload->on_gpu && gpu_nbytes != SIZE_MAX) {
        CZ_TRY(fit_head(&s, err));
        CZ_TRY(spend_rest(&s, err));
        CZ_TRY(retain_weights(&s, err));
    }
    workload->tuning = s.workload.tuning;
    *out = s.footprint;
    return CZ_OK;
}
