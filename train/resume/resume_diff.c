#include "train/resume/resume_diff.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ckpt/ckpt.h"
#include "core/dtype.h"
#include "core/folders.h"
#include "core/json.h"
#include "core/numbers.h"
#include "train/loop/progress.h"
#include "train/setup/device.h"
#include "zero/config/keys.h"

#define MAX_DEPTH 8
#define LENGTH_KEY "the number of steps"
#define MERGED_KEY "--merged_micro_batches"

typedef struct choice {
    const char *name;
    const char *value;
} choice;

static const char *yes_or_no(bool value)
{
    return value ? "true" : "false";
}

static const char *or_unset(const char *value)
{
    return value ? value : "unset";
}

/* Starts the object if `json` is empty, and leaves it open. */
static cz_status append_choices(const choice *choices, size_t count, cz_string *json, cz_error *err)
{
    for (size_t i = 0; i < count; i++) {
        const char *before = json->length == 0 ? "{" : ", ";
        CZ_TRY(cz_string_format(json, err, "%s\"%s\": ", before, choices[i].name));
        CZ_TRY(cz_json_quote(json, choices[i].value, err));
    }
    return CZ_OK;
}

/* Those that decide the training rows and their order. It closes the object. */
static cz_status append_row_choices(const cz_run *run, cz_string *json, cz_error *err)
{
    const cz_train_options *options = run->options;
    const cz_dataset *data = run->inputs.train_data;
    const cz_label seed = cz_count_text(options->seed);
    const cz_label length = cz_count_text(options->max_seq_length);
    const cz_label masked = cz_double_text(options->mlm_probability);
    const cz_label held_out = cz_double_text(options->validation_split_percentage);
    const char *applies = yes_or_no(options->apply_chat_template);
    const choice choices[] = {
        {"--train_file", options->train_file ? options->train_file : ""},
        {"--validation_split_percentage", options->splits_train_file ? held_out.text : "unset"},
        {"--prompt_column", or_unset(options->prompt_column)},
        {"--completion_column", or_unset(options->completion_column)},
        {"--chat_template_path", or_unset(options->chat_template_path)},
        {"--apply_chat_template", options->given.apply_chat_template ? applies : "unset"},
        {"--assistant_only_loss", yes_or_no(options->assistant_only_loss)},
        {"--completion_only_loss", yes_or_no(options->completion_only_loss)},
        {"--max_seq_length", options->max_seq_length ? length.text : "unset"},
        {"--packing", yes_or_no(options->packing)},
        {"--packing of whole rows", yes_or_no(data && cz_dataset_describe(data)->has_blocks)},
        {"--mlm_probability", masked.text},
        {"--shuffle", yes_or_no(options->shuffle)},
        {"--seed", seed.text},
    };
    CZ_TRY(append_choices(choices, CZ_LENGTH(choices), json, err));
    return cz_string_format(json, err, "}");
}

cz_status cz_run_record_choices(const cz_run *run, cz_string *json, cz_error *err)
{
    const cz_train_options *options = run->options;
    const cz_label n_ranks = cz_count_text(run->n_ranks);
    const cz_label n_stages = cz_count_text(options->pipeline_stages);
    const cz_label n_steps = cz_count_text(run->resolved.length);
    const cz_label lora_dropout = cz_double_text(run->inputs.config.lora.dropout);
    const bool names_dtype = options->dtype != CZ_MODEL_DTYPE_AUTO;
    const cz_workload workload = cz_run_workload(run);
    const bool may_merge = workload.asked_n_merged > 0 || cz_merges_by_itself(&workload);
    const cz_name n_merged = cz_name_of("%zu", cz_max(run->tuning.n_merged, 1));
    const choice choices[] = {
        {"the number of ranks", n_ranks.text},
        {"--pipeline_stages", n_stages.text},
        {"the device", run->gpu ? "cuda" : "cpu"},
        {LENGTH_KEY, n_steps.text},
        {"--lora_dropout", lora_dropout.text},
        {"--dtype", names_dtype ? cz_dtype_name((cz_dtype)options->dtype) : "auto"},
        {"--load_best_model_at_end", yes_or_no(options->load_best_model_at_end)},
        {"--gradient_checkpointing", yes_or_no(options->gradient_checkpointing)},
        {MERGED_KEY, may_merge ? n_merged.text : "unset"},
    };
    CZ_TRY(append_choices(choices, CZ_LENGTH(choices), json, err));
    return append_row_choices(run, json, err);
}

bool cz_run_asks_anew(const cz_run *run)
{
    const char *length = cJSON_GetStringValue(cz_json_get(run->state.saved_choices, LENGTH_KEY));
    return !length || strcmp(length, cz_count_text(run->resolved.length).text) != 0 ||
           run->resumed->run.weight_dtype != run->resolved.settings.weight_dtype;
}

static bool had_count(const cz_run *run, const char *key, size_t count)
{
    size_t saved = 0;
    return cz_json_size(cz_json_get(run->resumed->config, key), &saved) && saved == count;
}

size_t cz_run_resumed_n_merged(const cz_run *run)
{
    const cz_settings *settings = &run->resolved.settings;
    const char *text = cJSON_GetStringValue(cz_json_get(run->state.saved_choices, MERGED_KEY));
    if (!text || !had_count(run, "train_micro_batch_size_per_gpu", settings->micro_batch_rows) ||
        !had_count(run, "gradient_accumulation_steps", settings->accumulation_steps))
        return 0;
    return cz_min(strtoull(text, NULL, 10), settings->accumulation_steps);
}

/* Room for a key's path or its value. What is longer is cut. */
typedef struct phrase {
    char text[200];
} phrase;

static phrase value_text(const cJSON *value)
{
    phrase result = {"unset"};
    char *printed = value ? cJSON_PrintUnformatted(value) : NULL;
    if (value && cJSON_IsNumber(value))
        snprintf(result.text, sizeof result.text, "%s", cz_double_text(value->valuedouble).text);
    else if (printed)
        snprintf(result.text, sizeof result.text, "%s",
                 cJSON_IsString(value) ? value->valuestring : printed);
    cJSON_free(printed);
    return result;
}

/* Keys of config.json that saving a model rewrites, and that change nothing. */
static bool is_incidental(const char *key)
{
    static const char *const keys[] = {"_name_or_path", "dtype", "torch_dtype",
                                       "transformers_version"};
    for (size_t i = 0; i < CZ_LENGTH(keys); i++) {
        if (strcmp(key, keys[i]) == 0)
            return true;
    }
    return false;
}

/* These two log each difference, and return whether there is any. */
static bool compare_objects(const cz_log *log, const char *prefix, size_t depth,
                            const cJSON *before, const cJSON *now);

static bool compare_member(const cz_log *log, const char *prefix, size_t depth, const char *key,
                           const cJSON *before, const cJSON *now)
{
    phrase path;
    if (is_incidental(key))
        return false;
    if (cJSON_IsObject(before) && cJSON_IsObject(now) && depth < MAX_DEPTH) {
        snprintf(path.text, sizeof path.text, "%s%s.", prefix, key);
        return compare_objects(log, path.text, depth + 1, before, now);
    }
    if (cJSON_Compare(before, now, true))
        return false;
    cz_log_message(log, CZ_LOG_INFO, "changed: %s%s, from %s to %s", prefix, key,
                   value_text(before).text, value_text(now).text);
    return true;
}

static bool compare_objects(const cz_log *log, const char *prefix, size_t depth,
                            const cJSON *before, const cJSON *now)
{
    bool differ = false;
    if (!cJSON_IsObject(before) || !cJSON_IsObject(now))
        return false;
    for (const cJSON *member = now->child; member; member = member->next)
        differ |= compare_member(log, prefix, depth, member->string,
                                 cz_json_get(before, member->string), member);
    for (const cJSON *member = before->child; member; member = member->next) {
        if (!cz_json_get(now, member->string))
            differ |= compare_member(log, prefix, depth, member->string, member, NULL);
    }
    return differ;
}

/* The same tensors, cut into other heads, would be another model. */
static cz_status compare_models(const cz_run *run, bool *differ, cz_error *err)
{
    const cz_fs *fs = cz_system_fs();
    const cz_model_config *config = &run->inputs.config;
    cz_model_config saved;
    const cz_attachment *own = cz_model_files_find(&run->inputs.files, CZ_MODEL_CONFIG_FILE);
    char *text = NULL;
    char *path = NULL;
    cJSON *before = NULL;
    cJSON *now = NULL;
    cz_status status;

    CZ_TRY(cz_join(run->resumed->dir, CZ_MODEL_CONFIG_FILE, &path, err));
    CZ_TRY_CLEANUP(cz_model_config_load(fs, path, &saved, err));
    CZ_TRY_CLEANUP(cz_json_load_masked(fs, path, CZ_MAX_CONFIG_NBYTES, &before, err));
    CZ_TRY_CLEANUP(cz_format(&text, err, "%s", (const char *)own->data));
    cz_json_mask_non_finite(text);
    CZ_TRY_CLEANUP(cz_json_parse(text, strlen(text), run->inputs.config_path, 1, &now, err));
    *differ = compare_objects(run->log, "the model's ", 0, before, now);
    if (saved.n_heads != config->n_heads)
        status = cz_fail(err, CZ_ERR_FORMAT,
                         "%s is of another model: it has %zu attention heads, not %zu; resume "
                         "with the model that was saved",
                         run->resumed->dir, saved.n_heads, config->n_heads);

cleanup:
    cJSON_Delete(now);
    cJSON_Delete(before);
    free(text);
    free(path);
    return status;
}

/* With the frozen set of the last step done, since a change that is due next is no difference. */
static cz_status compare_frozen_sets(const cz_run *run, bool *differ, cz_error *err)
{
    const cz_train_options *options = run->options;
    const cz_inputs *inputs = &run->inputs;
    const uint64_t last_step = cz_max(cz_run_counted_steps(run), 1) - 1;
    const bool *frozen =
        cz_frozen_in(&inputs->freezing, cz_phase_after(&inputs->freezing, last_step));
    cz_listing now_frozen = {0};
    cz_listing now_trained = {0};
    for (size_t i = 0; i < inputs->tensors.count; i++) {
        const char *name = inputs->tensors.items[i].name;
        const cz_entry *entry = cz_table_find(run->resumed->table, name, CZ_ROLE_WEIGHT);
        const bool was_frozen = !entry || entry->kind == CZ_KIND_FROZEN;
        if (frozen[i] != was_frozen)
            cz_listing_add(frozen[i] ? &now_frozen : &now_trained, name);
    }
    const bool names_any =
        options->freeze || options->train_only || options->freeze_at || options->unfreeze_at;
    if (now_trained.count > 0 && !names_any)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "%s was saved with %s frozen, and no flag says what is frozen now; repeat "
                       "the run's --freeze, or train everything with --train_only '*'",
                       run->resumed->dir, cz_listing_text(&now_trained).text);
    if (now_frozen.count > 0)
        cz_log_message(run->log, CZ_LOG_INFO, "changed: frozen from now on: %s",
                       cz_listing_text(&now_frozen).text);
    if (now_trained.count > 0)
        cz_log_message(run->log, CZ_LOG_INFO, "changed: trained from now on: %s",
                       cz_listing_text(&now_trained).text);
    *differ = now_frozen.count + now_trained.count > 0;
    return CZ_OK;
}

/* The first of the keys, which end in NULL, that has another value now. Or NULL. */
static const char *find_change(const cJSON *before, const cJSON *now, const char *const *keys)
{
    for (; *keys; keys++) {
        const cJSON *old = cz_json_get(before, *keys);
        if (old && !cJSON_Compare(old, cz_json_get(now, *keys), true))
            return *keys;
    }
    return NULL;
}

/* This run's settings, beside the saved ones. */
typedef struct comparison {
    cJSON *choices;
    cJSON *config;
    bool has_other_frozen;
    bool has_other_model;
} comparison;

/* What this run asks of steps that are all done, or NULL. A shorter run has another schedule, and
 * is fine if it ends with the checkpoint. */
static const char *find_late_request(const cz_run *run, const comparison *now)
{
    static const char *const length_key[] = {LENGTH_KEY, NULL};
    static const char *const choice_keys[] = {"--mlm_probability", "--lora_dropout", "--seed",
                                              NULL};
    static const char *const config_keys[] = {"scheduler", "optimizer", "gradient_clipping", NULL};
    const cz_trainer_state *state = &run->state;
    const bool has_other_length = find_change(state->saved_choices, now->choices, length_key);
    if (run->has_other_rows)
        return "other rows";
    if (has_other_length && cz_run_counted_steps(run) > run->resolved.length)
        return "a shorter run";
    if (now->has_other_frozen)
        return "other frozen tensors";
    if (now->has_other_model)
        return "another config.json";
    const char *key = find_change(state->saved_choices, now->choices, choice_keys);
    return key ? key
               : find_change(run->resumed->config, now->config, config_keys + has_other_length);
}

static cz_status refuse_late(const cz_run *run, const char *request, cz_error *err)
{
    return cz_fail(err, CZ_ERR_CONFIG,
                   "%s is of step %" PRIu64 ", and no step is left to take%s%s%s; raise "
                   "--max_steps or --num_train_epochs, or start a new run from its model",
                   run->resumed->dir, cz_ckpt_step(run->resumed),
                   request ? " with what has changed (" : "", request ? request : "",
                   request ? ")" : "");
}

/* A tag may know fewer than today's. */
static void compare_choices(const cz_run *run, const cJSON *now)
{
    for (const cJSON *member = now->child; member; member = member->next) {
        const cJSON *saved = cz_json_get(run->state.saved_choices, member->string);
        if (saved)
            compare_member(run->log, "", 0, member->string, saved, member);
    }
}

/* A config leaves out the state's format where it is fp32. */
static void spell_out_state(cJSON *config)
{
    cJSON *block = cJSON_GetObjectItemCaseSensitive(config, "czero");
    if (!block)
        block = cJSON_AddObjectToObject(config, "czero");
    if (!cz_json_get(block, "optimizer_state"))
        cJSON_AddStringToObject(block, "optimizer_state", cz_choice_name(CZ_KEY_8BIT_STATE, false));
}

static void compare_configs(const cz_run *run, cJSON *now)
{
    cJSON *before = cJSON_Duplicate(run->resumed->config, true);
    spell_out_state(before);
    spell_out_state(now);
    compare_objects(run->log, "the config's ", 0, before, now);
    cJSON_Delete(before);
}

static cz_status parse_own(const char *text, cJSON **out, cz_error *err)
{
    return cz_json_parse(text, strlen(text), "this run's settings", 1, out, err);
}

void cz_run_report_row_changes(const cz_run *run)
{
    cz_string text = {0};
    cJSON *now = NULL;
    if (append_row_choices(run, &text, NULL) == CZ_OK && parse_own(text.data, &now, NULL) == CZ_OK)
        compare_choices(run, now);
    cJSON_Delete(now);
    free(text.data);
}

cz_status cz_run_report_changes(const cz_run *run, cz_error *err)
{
    if (!run->resumed || !run->options->do_train)
        return CZ_OK;
    const bool is_finished = cz_ckpt_step(run->resumed) >= run->resolved.total_steps;
    comparison now = {0};
    cz_status status;

    CZ_TRY(compare_frozen_sets(run, &now.has_other_frozen, err));
    if (run->state.is_foreign)
        return is_finished ? refuse_late(run, NULL, err) : CZ_OK;
    CZ_TRY(parse_own(run->state.choices.data, &now.choices, err));
    CZ_TRY_CLEANUP(parse_own(cz_run_engine_info(run).config, &now.config, err));
    compare_choices(run, now.choices);
    compare_configs(run, now.config);
    CZ_TRY_CLEANUP(compare_models(run, &now.has_other_model, err));
    const char *request = is_finished ? find_late_request(run, &now) : NULL;
    status = request ? refuse_late(run, request, err) : CZ_OK;

cleanup:
    cJSON_Delete(now.config);
    cJSON_Delete(now.choices);
    return status;
}
