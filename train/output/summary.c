#include "train/output/summary.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "ckpt/hf/lora/adapter.h"
#include "core/dtype.h"
#include "core/folders.h"
#include "core/system.h"
#include "train/resume/resume_diff.h"
#include "train/resume/saving.h"
#include "train/setup/device.h"
#include "zero/plan/plan.h"

#define MAX_NAMES_SHOWN 3

static const char *plural(size_t count)
{
    return count == 1 ? "" : "s";
}

/* Whether two names differ only in numbers, as those of one tensor in two blocks do. */
static bool is_same_kind(const char *a, const char *b)
{
    while (*a && *b) {
        if (isdigit((unsigned char)*a) && isdigit((unsigned char)*b)) {
            a += strspn(a, "0123456789");
            b += strspn(b, "0123456789");
        } else if (*a++ != *b++) {
            return false;
        }
    }
    return *a == *b;
}

/* Names a few of the tensors that are frozen, or that are not, each of another kind. */
static cz_status list_examples(const cz_model_tensors *tensors, bool frozen, cz_string *out,
                               cz_error *err)
{
    const char *shown[MAX_NAMES_SHOWN];
    size_t n_shown = 0;
    size_t count = 0;
    for (size_t i = 0; i < tensors->count; i++) {
        const char *name = tensors->items[i].name;
        if (tensors->items[i].frozen != frozen)
            continue;
        count++;
        bool is_new = n_shown < MAX_NAMES_SHOWN;
        for (size_t j = 0; j < n_shown; j++)
            is_new &= !is_same_kind(shown[j], name);
        if (!is_new)
            continue;
        CZ_TRY(cz_string_format(out, err, "%s%s", n_shown > 0 ? ", " : "",
                                cz_adapter_unwrap(name).text));
        shown[n_shown++] = name;
    }
    return count > n_shown ? cz_string_format(out, err, " and %zu more", count - n_shown) : CZ_OK;
}

static cz_status describe_part(const cz_run *run, const cz_engine_info *info, bool frozen,
                               cz_error *err)
{
    const char *heading = frozen ? "frozen:" : "trains:";
    const size_t numel = frozen ? info->numel - info->trainable_numel : info->trainable_numel;
    if (numel == 0 || numel == info->numel) {
        cz_log_message(run->log, CZ_LOG_INFO, "%-8s %s", heading, numel ? "everything" : "nothing");
        return CZ_OK;
    }
    cz_string names = {0};
    const cz_status status = list_examples(&run->inputs.tensors, frozen, &names, err);
    if (status == CZ_OK)
        cz_log_message(run->log, CZ_LOG_INFO, "%-8s %s parameters (%.3g%%): %s", heading,
                       cz_count_text(numel).text, 100.0 * (double)numel / (double)info->numel,
                       names.data);
    free(names.data);
    return status;
}

static void describe_memory(const cz_run *run, const cz_engine_info *info)
{
    const size_t nbytes = info->weight_nbytes + info->gradient_nbytes + info->state_nbytes;
    cz_log_message(
        run->log, CZ_LOG_INFO, "memory:  %s a rank: weights %s, gradients %s, optimizer state %s",
        cz_bytes_text((double)nbytes).text, cz_bytes_text((double)info->weight_nbytes).text,
        cz_bytes_text((double)info->gradient_nbytes).text,
        cz_bytes_text((double)info->state_nbytes).text);
    if (!run->options->do_train)
        return;

    const cz_workload workload = cz_run_workload(run);
    cz_settings settings = workload.settings;
    settings.accumulation_dtype = cz_workload_accumulation_dtype(&workload);
    const size_t plain_nbytes =
        (size_t)((double)info->numel * cz_trainable_element_nbytes(&settings));
    if (nbytes < plain_nbytes && run->inputs.split.n_cuts == 0)
        cz_log_message(run->log, CZ_LOG_INFO,
                       "         instead of %s with nothing sharded or frozen: %.0f%% saved",
                       cz_bytes_text((double)plain_nbytes).text,
                       100 - 100.0 * (double)nbytes / (double)plain_nbytes);
    const cz_batch_size batch = cz_workload_pass(&workload);
    const cz_model_memory memory =
        cz_model_memory_for(&run->model, CZ_MODEL_TRAIN, batch.n_rows, batch.row_length);
    cz_log_message(
        run->log, CZ_LOG_INFO, "         plus activations %s, workspace %s, units in use %s",
        cz_bytes_text((double)(cz_workload_n_slots(&workload) * memory.activation_nbytes)).text,
        cz_bytes_text((double)memory.workspace_nbytes).text,
        cz_bytes_text((double)info->working_nbytes).text);
}

static void describe_state(const cz_run *run, const cz_footprint *footprint)
{
    const cz_settings *settings = &run->resolved.settings;
    const bool is_on_disk = settings->offload_optimizer == CZ_OFFLOAD_NVME;
    const char *format = settings->has_8bit_state ? "8-bit" : "fp32";
    const double share = footprint->offloaded_share;
    const bool changes = run->inputs.phase + 1 < run->inputs.freezing.n_phases;
    if ((run->gpu || is_on_disk) && share > 0 && share < 1)
        cz_log_message(run->log, CZ_LOG_INFO, "state:   %s; %s%.3g%% %s, and the rest %s", format,
                       changes ? "at least " : "", 100 * (1 - share),
                       run->gpu ? "on the GPU" : "in RAM", is_on_disk ? "on the disk" : "in RAM");
    else if (run->gpu && share == 0)
        cz_log_message(run->log, CZ_LOG_INFO, "state:   %s, on the GPU", format);
    else if (run->gpu || is_on_disk || settings->has_8bit_state)
        cz_log_message(run->log, CZ_LOG_INFO, "state:   %s, %s", format,
                       footprint->parts.disk[CZ_FOR_STATE] > 0 ? "on the disk" : "in RAM");
}

static void describe_disk(const cz_run *run, const char *what, size_t nbytes, const char *dir)
{
    if (nbytes > 0)
        cz_log_message(run->log, CZ_LOG_INFO, "disk:    %s of %s a rank, in %s",
                       cz_bytes_text((double)nbytes).text, what, dir);
}

static void describe_merging(const cz_run *run)
{
    const size_t n_merged = run->tuning.n_merged;
    const char *reason = "so that offload moves less";
    if (run->options->merged_micro_batches > 0)
        reason = "as asked";
    else if (n_merged == cz_run_resumed_n_merged(run))
        reason = "as in the resumed run";
    if (n_merged > 1 && run->options->do_train)
        cz_log_message(run->log, CZ_LOG_INFO,
                       "         %zu of a step's %zu micro-batches run together, %s", n_merged,
                       run->resolved.settings.accumulation_steps, reason);
}

static cz_status describe_peak(const cz_run *run, cz_error *err)
{
    const cz_workload workload = cz_run_workload(run);
    cz_footprint footprint;
    CZ_TRY(cz_footprint_of(&workload, &footprint, err));
    const size_t offloaded_nbytes = footprint.host_nbytes - footprint.parts.host[CZ_FOR_PROCESS] -
                                    footprint.parts.host[CZ_FOR_SNAPSHOT];
    if (run->gpu)
        cz_log_message(
            run->log, CZ_LOG_INFO, "         in all %s on the GPU (%s bytes), and %s offloaded",
            cz_bytes_text((double)footprint.gpu_nbytes).text,
            cz_count_text(footprint.gpu_nbytes).text, cz_bytes_text((double)offloaded_nbytes).text);
    else
        cz_log_message(run->log, CZ_LOG_INFO, "         in all %s at the peak, besides the data",
                       cz_bytes_text((double)footprint.host_nbytes).text);
    if (run->options->do_train)
        describe_state(run, &footprint);
    const cz_settings *settings = &run->resolved.settings;
    describe_disk(run, "state", footprint.parts.disk[CZ_FOR_STATE], settings->optimizer_nvme_path);
    describe_disk(run, "weights", footprint.parts.disk[CZ_FOR_WEIGHTS], settings->param_nvme_path);
    return CZ_OK;
}

static void describe_task(const cz_run *run)
{
    static const char *const poolings[] = {
        [CZ_POOL_MEAN] = "the mean of the tokens",
        [CZ_POOL_FIRST] = "the first token",
        [CZ_POOL_LAST] = "the last token",
    };
    const cz_inputs *inputs = &run->inputs;
    const cz_lora *lora = &inputs->config.lora;
    cz_listing labels = {0};
    for (size_t i = 0; i < inputs->labels.count; i++)
        cz_listing_add(&labels, inputs->labels.names[i]);
    if (labels.count > 0)
        cz_log_message(run->log, CZ_LOG_INFO, "labels:  %s", cz_listing_text(&labels).text);
    if (cz_task_embeds_sentences(inputs->config.task))
        cz_log_message(run->log, CZ_LOG_INFO, "pooling: %s%s", poolings[inputs->config.pooling],
                       inputs->sentence.lowers_case ? ", of text in lower case" : "");

    const char *base = inputs->adapter.base;
    size_t n_adapted = 0;
    for (size_t i = 0; i < inputs->tensors.count; i++)
        n_adapted += strstr(inputs->tensors.items[i].name, ".lora_A.") != NULL;
    if (lora->rank > 0)
        cz_log_message(run->log, CZ_LOG_INFO,
                       "LoRA:    rank %zu, alpha %g%s, dropout %g, on %zu layer%s%s%s", lora->rank,
                       lora->alpha, lora->is_rank_stabilized ? " (rsLoRA)" : "", lora->dropout,
                       n_adapted, plural(n_adapted), base ? " of " : "", base ? base : "");
}

static void describe_ranks(const cz_run *run)
{
    const cz_split *split = &run->inputs.split;
    const size_t n_threads = cz_thread_count();
    const size_t n_micro_batches = run->resolved.settings.accumulation_steps;
    cz_log_message(run->log, CZ_LOG_INFO, "ranks:   %zu in ZeRO stage %d, with %zu thread%s each",
                   run->n_ranks, run->resolved.settings.stage, n_threads, plural(n_threads));
    if (split->n_cuts == 0)
        return;
    cz_log_message(run->log, CZ_LOG_INFO,
                   "stages:  %zu of %zu rank%s; the memory below is the first's", split->n_cuts + 1,
                   run->n_replicas, plural(run->n_replicas));
    for (size_t stage = 0; stage <= split->n_cuts; stage++)
        cz_log_message(run->log, CZ_LOG_INFO, "         %zu: %s, about %.0f%% of the work", stage,
                       cz_split_stage_text(split, &run->inputs.config, stage).text,
                       100 * split->work[stage]);
    if (run->options->do_train)
        cz_log_message(run->log, CZ_LOG_INFO,
                       "         idle about %.0f%% of the time, with %zu micro-batch%s a step%s",
                       100 * cz_split_idle_share(split, n_micro_batches), n_micro_batches,
                       n_micro_batches == 1 ? "" : "es",
                       n_micro_batches <= split->n_cuts ? "; raise --gradient_accumulation_steps"
                                                        : "");
}

cz_status cz_run_summarize(const cz_run *run, cz_error *err)
{
    const cz_train_options *options = run->options;
    const cz_resolved_args *resolved = &run->resolved;
    const cz_engine_info info = cz_run_engine_info(run);

    cz_log_message(run->log, CZ_LOG_INFO, "model:   %s, %s parameters in %s, as a %s",
                   options->config_name ? options->config_name : options->model_name_or_path,
                   cz_count_text(info.numel).text, cz_dtype_name(info.dtype),
                   cz_task_names[run->inputs.config.task]);
    describe_task(run);
    if (options->do_train) {
        CZ_TRY(describe_part(run, &info, false, err));
        CZ_TRY(describe_part(run, &info, true, err));
    }
    describe_ranks(run);
    cz_log_message(run->log, CZ_LOG_INFO, "device:  %s; AdamW %s; model %s",
                   run->gpu ? cz_gpu_name(run->gpu) : "CPU", info.kernel, run->ops.name);
    describe_memory(run, &info);
    CZ_TRY(describe_peak(run, err));
    if (options->do_train)
        cz_log_message(run->log, CZ_LOG_INFO, "steps:   %zu of %zu row%s; an epoch has %zu",
                       resolved->total_steps, resolved->step_rows, plural(resolved->step_rows),
                       resolved->steps_per_epoch);
    describe_merging(run);
    CZ_TRY(cz_run_describe_saving(run, err));
    if (run->resumed)
        cz_log_message(run->log, CZ_LOG_INFO, "resumes: %s, after step %zu",
                       cz_ckpt_dir(run->resumed), (size_t)info.n_steps);
    if (info.warning)
        cz_log_message(run->log, CZ_LOG_WARNING, "%s", info.warning);
    return CZ_OK;
}
