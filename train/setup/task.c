/* What the model is to learn, and so which tensors it has and which of them train. */
#include <string.h>

#include "ckpt/hf/lora/adapter.h"
#include "core/memory.h"
#include "train/setup/id2label.h"
#include "train/setup/inputs.h"

/* The task that a model was made for, or CZ_TASK_UNDECIDED. */
static cz_train_task own_task(const cz_inputs *inputs)
{
    const cz_train_task stored = inputs->config.stored_task;
    const bool encodes = !cz_task_predicts_label(stored) && cz_is_sentence_model(&inputs->sentence);
    return encodes ? CZ_TASK_SIMILARITY : stored;
}

static cz_status take_labels(cz_inputs *inputs, const cz_model_config *config, const char *path,
                             cz_error *err)
{
    cz_names_clear(&inputs->labels);
    if (!cz_task_predicts_label(config->stored_task))
        return CZ_OK;
    return cz_id2label_read(path, config->n_labels, &inputs->labels, err);
}

/* An adapter was made for a task of its own. Only czero's say with which labels. */
static cz_status follow_adapter(cz_inputs *inputs, cz_error *err)
{
    const cz_source_adapter *adapter = &inputs->adapter;
    const char *path = NULL;
    cz_model_config saved;
    if (!adapter->repo)
        return CZ_OK;
    if (cz_task_predicts_label(adapter->task))
        inputs->config.stored_task = adapter->task;
    CZ_TRY(cz_repo_find(adapter->repo, CZ_BASE_CONFIG, &path, err));
    if (!path)
        return CZ_OK;
    CZ_TRY(cz_model_config_load(cz_system_fs(), path, &saved, err));
    inputs->config.stored_task = saved.stored_task;
    return take_labels(inputs, &saved, path, err);
}

/* czero's tags name the class of their task. The Trainer's have a config whose class may be the
 * source model's, so only its labels count, and only as a model's do. */
static cz_status follow_checkpoint(cz_inputs *inputs, const char *path, cz_train_task *task,
                                   cz_error *err)
{
    cz_ckpt *resumed = inputs->resumed;
    cz_model_config saved;
    if (resumed->format != CZ_CKPT_NATIVE) {
        const bool classifies = cz_model_config_load(resumed->fs, path, &saved, NULL) == CZ_OK &&
                                cz_task_predicts_label(saved.stored_task);
        return classifies ? take_labels(inputs, &saved, path, err) : CZ_OK;
    }
    cz_attachment checked;
    CZ_TRY(cz_ckpt_attachment(resumed, CZ_MODEL_CONFIG_FILE, &checked, err));
    CZ_TRY(cz_model_config_load(resumed->fs, path, &saved, err));
    const cz_train_task saved_task =
        saved.stored_task == CZ_TASK_UNDECIDED ? CZ_TASK_SIMILARITY : saved.stored_task;
    if (*task != CZ_TASK_UNDECIDED && *task != saved_task)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "%s was trained as a %s, but --task is %s; drop --task, or write its model "
                       "with zero_to_fp32 and start a new run from that",
                       resumed->dir, cz_task_names[saved_task], cz_task_names[*task]);
    *task = saved_task;
    inputs->labels_are_fixed = true;
    return take_labels(inputs, &saved, path, err);
}

static cz_status follow_resumed(cz_inputs *inputs, cz_train_task *task, cz_error *err)
{
    char *path = NULL;
    if (!inputs->resumed)
        return CZ_OK;
    CZ_TRY(cz_join(inputs->resumed->files_dir, CZ_MODEL_CONFIG_FILE, &path, err));
    const cz_status status = follow_checkpoint(inputs, path, task, err);
    free(path);
    return status;
}

static cz_status set_pooling(cz_inputs *inputs, cz_error *err)
{
    const cz_sentence_model *sentence = &inputs->sentence;
    if (!cz_task_embeds_sentences(inputs->config.task))
        return CZ_OK;
    if (sentence->refusal.status != CZ_OK)
        return cz_fail(err, sentence->refusal.status, "%s", sentence->refusal.message);
    if (sentence->has_prompts)
        cz_log_message(inputs->log, CZ_LOG_WARNING,
                       "%s has prompts, which czero does not add; put them into the texts where "
                       "they belong",
                       sentence->paths[CZ_SENTENCE_SETTINGS]);
    inputs->config.pooling = sentence->pooling;
    return CZ_OK;
}

cz_status cz_inputs_choose_task(cz_inputs *inputs, bool asks_data, cz_error *err)
{
    cz_model_config *config = &inputs->config;
    const bool trains = inputs->options->do_train;
    cz_train_task task = inputs->options->task;
    CZ_TRY(take_labels(inputs, config, inputs->config_path, err));
    CZ_TRY(follow_adapter(inputs, err));
    inputs->labels_are_fixed = !trains && !inputs->resumed && inputs->labels.count > 0;
    CZ_TRY(follow_resumed(inputs, &task, err));
    if (task == CZ_TASK_UNDECIDED && (!asks_data || (!trains && !inputs->resumed)))
        task = own_task(inputs);
    if (task == CZ_TASK_UNDECIDED && asks_data)
        CZ_TRY(cz_inputs_find_task(inputs, &task, err));
    if (task == CZ_TASK_UNDECIDED)
        task = cz_language_task(config->is_encoder);

    config->task = task;
    if (!cz_task_predicts_label(task))
        cz_names_clear(&inputs->labels);
    return set_pooling(inputs, err);
}

void cz_inputs_enter_phase(cz_inputs *inputs, size_t phase)
{
    inputs->phase = phase;
    for (size_t i = 0; i < inputs->tensors.count; i++)
        inputs->tensors.items[i].frozen = cz_frozen_in(&inputs->freezing, phase)[i];
}

/* An encoder keeps its pooler as a sentence encoder, which never uses it. */
static cz_status check_used(const cz_inputs *inputs, size_t phase, cz_error *err)
{
    const bool *frozen = cz_frozen_in(&inputs->freezing, phase);
    for (size_t i = 0; i < inputs->tensors.count; i++) {
        if (!frozen[i] && !cz_starts_with(inputs->tensors.items[i].name, "pooler."))
            return CZ_OK;
    }
    return cz_fail(err, CZ_ERR_CONFIG,
                   "nothing to train: all is frozen but the pooler, which a sentence encoder never "
                   "uses; let a layer train");
}

/* What the model lists as frozen, the base under LoRA, never trains. */
static cz_status choose_frozen(cz_inputs *inputs, const cz_log *log, cz_error *err)
{
    const cz_model_tensors *tensors = &inputs->tensors;
    const char *(*names)[2] = NULL;
    cz_freezable *choices = NULL;
    cz_status status;

    CZ_TRY(CZ_NEW(names, tensors->count, err));
    CZ_TRY_CLEANUP(CZ_NEW(choices, tensors->count, err));
    for (size_t i = 0; i < tensors->count; i++) {
        names[i][0] = tensors->items[i].name;
        names[i][1] = tensors->items[i].tied_name;
        choices[i] = (cz_freezable){
            .names = names[i],
            .n_names = names[i][1] ? 2 : 1,
            .is_locked = tensors->items[i].frozen,
        };
    }
    CZ_TRY_CLEANUP(
        cz_freezing_make(inputs->options, choices, tensors->count, log, &inputs->freezing, err));
    for (size_t phase = 0; phase < inputs->freezing.n_phases; phase++)
        CZ_TRY_CLEANUP(check_used(inputs, phase, err));
    cz_inputs_enter_phase(inputs, 0);

cleanup:
    free(choices);
    free(names);
    return status;
}

cz_status cz_inputs_list_tensors(cz_inputs *inputs, const cz_log *log, cz_error *err)
{
    cz_freezing_clear(&inputs->freezing);
    free(inputs->tensors.items);
    inputs->tensors = (cz_model_tensors){0};
    inputs->config.n_labels = cz_max(inputs->labels.count, 2);
    CZ_TRY(cz_model_list_tensors(&inputs->config, &inputs->tensors, err));
    return choose_frozen(inputs, log, err);
}
