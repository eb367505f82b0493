#include "train/setup/base.h"

#include <string.h>

#include "ckpt/ckpt.h"
#include "ckpt/formats/native/tags.h"
#include "ckpt/hf/base/base.h"
#include "ckpt/hf/lora/adapter.h"
#include "core/comm/comm.h"
#include "train/model/sample.h"
#include "train/model/weights.h"

#define RANDOM_BASE 1

/* NULL for a tensor that the model's file does not have. */
static const cz_entry *stored_entry(const cz_table *base, const cz_model_tensor *tensor)
{
    return cz_model_is_from_seed(base, tensor) ? NULL
                                               : cz_table_find(base, tensor->name, CZ_ROLE_WEIGHT);
}

/* A copy of the model in bf16 has the same. */
static cz_status fingerprint(const cz_model_tensors *tensors, cz_table *base, uint64_t *out,
                             cz_error *err)
{
    *out = RANDOM_BASE;
    for (size_t i = 0; i < tensors->count; i++) {
        const cz_entry *entry = stored_entry(base, &tensors->items[i]);
        cz_sample sample;
        if (!entry)
            continue;
        CZ_TRY(cz_sample_read(base, entry, CZ_BF16, &sample, err));
        *out = cz_hash_bytes(*out, sample.values, sample.numel * sizeof(float));
    }
    return CZ_OK;
}

static bool is_near(const cz_sample *a, const cz_sample *b)
{
    for (size_t i = 0; i < a->numel; i++) {
        if (!cz_is_same_weight(a->values[i], b->values[i]))
            return false;
    }
    return true;
}

/* Lists the checkpoint's tensors, or just its frozen ones, that have other values in the base. */
static cz_status list_differing(const cz_run *run, cz_table *base, bool only_frozen,
                                cz_listing *out, cz_error *err)
{
    cz_table *saved = run->resumed->table;
    for (size_t i = 0; i < run->inputs.tensors.count; i++) {
        const cz_model_tensor *tensor = &run->inputs.tensors.items[i];
        const cz_entry *ours = stored_entry(base, tensor);
        const cz_entry *theirs = cz_table_find(saved, tensor->name, CZ_ROLE_WEIGHT);
        cz_sample a;
        cz_sample b;
        if (!ours || !theirs || (only_frozen && theirs->kind != CZ_KIND_FROZEN))
            continue;
        CZ_TRY(cz_sample_read(base, ours, CZ_FP32, &a, err));
        CZ_TRY(cz_sample_read(saved, theirs, CZ_FP32, &b, err));
        if (!is_near(&a, &b))
            cz_listing_add(out, tensor->name);
    }
    return CZ_OK;
}

/* The run's folder has the model of its best or last step, which need not be the resumed one. */
static bool is_runs_own_folder(const cz_run *run)
{
    cz_tags tags = {0};
    cz_tags_list(cz_system_fs(), run->options->model_name_or_path, &tags, NULL);
    const bool is_own = tags.count > 0 && tags.tags[0].run_id == run->resumed->run.run_id;
    cz_tags_clear(&tags);
    return is_own;
}

/* Without a fingerprint, only frozen weights tell what a checkpoint began with. */
static cz_status compare_base(const cz_run *run, cz_table *base, cz_error *err)
{
    const bool has_fingerprint = run->state.base != 0;
    cz_listing differing = {0};
    uint64_t found = 0;
    if (has_fingerprint)
        CZ_TRY(fingerprint(&run->inputs.tensors, base, &found, err));
    if (has_fingerprint ? found == run->state.base : run->resumed->run.froze_trained)
        return CZ_OK;
    const bool is_own = is_runs_own_folder(run);
    if (is_own && run->inputs.config.lora.rank == 0)
        return CZ_OK;
    const bool only_frozen = !has_fingerprint || (is_own && run->inputs.adapter.repo);
    CZ_TRY(list_differing(run, base, only_frozen, &differing, err));
    if (differing.count == 0)
        return CZ_OK;
    return cz_fail(err, CZ_ERR_CONFIG,
                   "%s did not begin with %s, nor is that its output: it has other values in %s; "
                   "resume with the run's own model, or drop --resume_from_checkpoint to start "
                   "from this one",
                   run->resumed->dir, run->options->model_name_or_path,
                   cz_listing_text(&differing).text);
}

static cz_status check_base(cz_run *run, cz_error *err)
{
    if (!run->resumed && run->options->config_name)
        run->state.base = RANDOM_BASE;
    /* A new run that only scores saves no tag, and so needs no fingerprint. */
    if (run->options->config_name || (!run->resumed && !run->options->do_train))
        return CZ_OK;
    if (!run->resumed)
        return fingerprint(&run->inputs.tensors, run->inputs.weights, &run->state.base, err);
    cz_table *base = NULL;
    CZ_TRY(cz_inputs_open_base(&run->inputs, &base, err));
    const cz_status status = base ? compare_base(run, base, err) : CZ_OK;
    cz_table_close(base);
    return status;
}

cz_status cz_run_check_base(cz_run *run, cz_error *err)
{
    CZ_TRY(cz_comm_agree(run->comm, run->rank == 0 ? check_base(run, err) : CZ_OK, err));
    return cz_comm_broadcast(run->comm, &run->state.base, sizeof run->state.base, 0, err);
}

static bool ever_trains(const cz_run *run, size_t tensor)
{
    const cz_freezing *freezing = &run->inputs.freezing;
    for (size_t phase = 0; phase < freezing->n_phases; phase++) {
        if (freezing->steps[phase] < run->resolved.length && !cz_frozen_in(freezing, phase)[tensor])
            return true;
    }
    return false;
}

/* Whether the tensor's first values mean nothing for this task. A sentence encoder never uses its
 * pooler, a new bias is 0, and so is the product of an adapter's factors. */
static bool is_meaningless(const cz_inputs *inputs, const cz_model_tensor *tensor)
{
    const bool is_idle =
        cz_task_embeds_sentences(inputs->config.task) && strstr(tensor->name, "pooler.");
    if (is_idle || tensor->no_decay || tensor->novelty == CZ_NEW_ADAPTER)
        return false;
    return cz_model_is_from_seed(inputs->weights, tensor) ||
           (inputs->has_other_labels && tensor->novelty == CZ_NEW_IF_MISFIT);
}

cz_status cz_run_check_new_weights(const cz_run *run, cz_error *err)
{
    const cz_inputs *inputs = &run->inputs;
    cz_listing untrained = {0};
    if (run->resumed || run->options->config_name)
        return CZ_OK;
    for (size_t i = 0; i < inputs->tensors.count; i++) {
        const cz_model_tensor *tensor = &inputs->tensors.items[i];
        if (is_meaningless(inputs, tensor) && !ever_trains(run, i))
            cz_listing_add(&untrained, cz_adapter_unwrap(tensor->name).text);
    }
    if (untrained.count == 0)
        return CZ_OK;
    return cz_fail(err, CZ_ERR_CONFIG,
                   "%s has no trained %s for this task and its labels, so the results would be "
                   "random; %s",
                   run->options->model_name_or_path, cz_listing_text(&untrained).text,
                   run->options->do_train
                       ? "let that train: add it to --train_only, or narrow --freeze"
                       : "give a model that was trained for it, or train one with --train_file");
}
