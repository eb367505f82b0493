#include "train/setup/tuning.h"

#define MAX_HEAD_CHUNK 2048
#define MIN_HEAD_CHUNK 256
/* An automatic ratio may leave one part in so many of the free memory unused. */
#define RATIO_RESOLUTION 4096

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

/* Each pass of an offloaded run sends all gradients to the host, and perhaps all weights back.
 *
 * The number of passes decides the last bits. So that a resumed run on the same GPU repeats them,
 * the phases that are over count too. */
static cz_status merge_micro_batches(search *s, cz_error *err)
{
    const cz_workload *workload = &s->workload;
    if (!cz_offloads(&workload->settings) || workload->train.n_rows == 0 ||
        workload->inputs->split.n_cuts > 0)
        return CZ_OK;
    search whole_run = *s;
    whole_run.workload.counts_past_phases = true;
    CZ_TRY(merge_what_fits(&whole_run, err));
    bool fits = false;
    return attempt(s, whole_run.workload.tuning, &fits, err);
}

/* It bisects, since a change of the frozen set holds some units twice. */
static cz_status keep_state(search *s, cz_error *err)
{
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

/* Merging is no reason to offload what would otherwise all stay on the GPU. */
static cz_status choose_ratio(search *s, search unmerged, cz_error *err)
{
    CZ_TRY(keep_state(s, err));
    if (s->footprint.offloaded_share == 0 || !cz_fits_gpu(&unmerged.footprint, s->gpu_nbytes))
        return CZ_OK;
    bool fits = false;
    cz_tuning tuning = unmerged.workload.tuning;
    tuning.max_gpu_nbytes = s->gpu_nbytes;
    CZ_TRY(attempt(&unmerged, tuning, &fits, err));
    if (fits && unmerged.footprint.offloaded_share == 0 && !s->workload.settings.offload_param)
        *s = unmerged;
    return CZ_OK;
}

cz_status cz_tune(cz_workload *workload, size_t gpu_nbytes, cz_footprint *out, cz_error *err)
{
    search s = {.workload = *workload, .gpu_nbytes = gpu_nbytes};
    const cz_settings *settings = &workload->settings;
    const bool has_auto_ratio = settings->offload_optimizer && settings->has_auto_ratio;
    /* One byte keeps nothing. With 0 the engine would choose for itself. */
    s.workload.tuning = (cz_tuning){.max_gpu_nbytes = 1};
    CZ_TRY(cz_footprint_of(&s.workload, &s.footprint, err));
    if (workload->on_gpu) {
        CZ_TRY(fit_head(&s, err));
        const search unmerged = s;
        CZ_TRY(merge_micro_batches(&s, err));
        if (has_auto_ratio && gpu_nbytes != SIZE_MAX && cz_fits_gpu(&s.footprint, gpu_nbytes))
            CZ_TRY(choose_ratio(&s, unmerged, err));
    }
    workload->tuning = s.workload.tuning;
    *out = s.footprint;
    return CZ_OK;
}
