/* What goes with the weights into tags and the output folder, so that transformers, PEFT and
 * sentence-transformers load the model as it was trained. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ckpt/hf/lora/adapter.h"
#include "core/files.h"
#include "train/output/lora.h"
#include "train/setup/id2label.h"
#include "train/setup/inputs.h"
#include "train/tokenizer/tokenizer_class.h"

#define MAX_FILE_NBYTES (256 * CZ_MIB)
#define TOKENIZER_CONFIG "tokenizer_config.json"
#define SPECIAL_TOKENS_MAP "special_tokens_map.json"

static cz_status fetch(cz_inputs *inputs, cz_repo *repo, const char *name, cz_error *err)
{
    const char *path = NULL;
    cz_string bytes = {0};
    CZ_TRY(cz_repo_find(repo, name, &path, err));
    if (!path || cz_comm_rank(inputs->comm) != 0)
        return CZ_OK;
    CZ_TRY(cz_read_bytes(cz_system_fs(), path, MAX_FILE_NBYTES, &bytes, err));
    return cz_model_files_put(&inputs->files, name, &bytes, err);
}

cz_status cz_inputs_fetch_tokenizer(cz_inputs *inputs, cz_error *err)
{
    for (const char *const *name = cz_tokenizer_file_names(); *name; name++)
        CZ_TRY(fetch(inputs, cz_inputs_tokenizer_repo(inputs), *name, err));
    return CZ_OK;
}

/* A config that goes with the model. Start it zeroed, and clear it also after a failure. */
typedef struct source {
    cz_string text;
    cJSON *json;
} source;

/* A file that is not there reads as an empty object. */
static cz_status read_source(const char *path, source *out, cz_error *err)
{
    if (!path)
        return cz_string_format(&out->text, err, "{}");
    CZ_TRY(cz_json_load_masked(cz_system_fs(), path, CZ_MAX_CONFIG_NBYTES, &out->json, err));
    return cz_read_text(cz_system_fs(), path, CZ_MAX_CONFIG_NBYTES, &out->text, err);
}

static void clear_source(source *s)
{
    cJSON_Delete(s->json);
    free(s->text.data);
}

/* A token that a config names, or the first of several. */
static int32_t token_in(const cz_inputs *inputs, const cJSON *config, const char *key)
{
    const cJSON *value = cz_json_get(config, key);
    size_t id = 0;
    if (!cz_json_size(cJSON_IsArray(value) ? value->child : value, &id))
        return CZ_NO_TOKEN;
    return id < inputs->config.vocab_size ? (int32_t)id : CZ_NO_TOKEN;
}

static cz_label id_text(int32_t id)
{
    cz_label label;
    snprintf(label.text, sizeof label.text, "%d", id);
    return label;
}

/* Padding. */

static cz_status find_closing_token(const cz_tokenizer *tokenizer, int32_t *id, cz_error *err)
{
    int32_t word = CZ_NO_TOKEN;
    const cz_token_list text = {.ids = &word, .count = 1};
    cz_wrapped wrapped = {0};
    const size_t n_tokens = cz_tokenizer_n_wrapping(tokenizer, false) + 1;
    const cz_status status = cz_tokenizer_wrap(tokenizer, &text, NULL, n_tokens, &wrapped, err);
    if (status == CZ_OK)
        *id = wrapped.tokens.ids[wrapped.tokens.count - 1];
    free(wrapped.tokens.ids);
    free(wrapped.types.ids);
    return status;
}

/* In transformers a decoder classifies by the last token that is not padding, so the token that
 * closes each text cannot pad. */
static cz_status choose_pad(const cz_inputs *inputs, const cJSON *config, int32_t *pad,
                            cz_error *err)
{
    const cz_tokenizer *tokenizer = inputs->tokenizer;
    *pad = token_in(inputs, config, "pad_token_id");
    if (!tokenizer) {
        if (*pad == CZ_NO_TOKEN)
            *pad = token_in(inputs, config, "eos_token_id");
        return CZ_OK;
    }
    int32_t closing = CZ_NO_TOKEN;
    if (cz_task_predicts_label(inputs->config.task))
        CZ_TRY(find_closing_token(tokenizer, &closing, err));
    const int32_t candidates[] = {cz_tokenizer_pad_id(tokenizer), *pad,
                                  cz_tokenizer_end_id(tokenizer), cz_tokenizer_begin_id(tokenizer)};
    for (size_t i = 0; i < CZ_LENGTH(candidates); i++) {
        const int32_t id = candidates[i];
        if (id != CZ_NO_TOKEN && id != closing && (size_t)id < inputs->config.vocab_size &&
            cz_tokenizer_is_special(tokenizer, id)) {
            *pad = id;
            return CZ_OK;
        }
    }
    *pad = CZ_NO_TOKEN;
    return CZ_OK;
}

/* The tokenizer. */

static bool has_tokenizer_files(const cz_inputs *inputs)
{
    for (const char *const *name = cz_tokenizer_file_names(); *name; name++) {
        if (cz_model_files_find(&inputs->files, *name))
            return true;
    }
    return false;
}

typedef struct class_choice {
    const char *name; /* NULL for none. */
    bool overrules;   /* It replaces one that the tokenizer's config names. */
} class_choice;

/* What transformers would go by, were the model's config beside the tokenizer. */
static class_choice tokenizer_class(const cz_inputs *inputs, const cJSON *config)
{
    const char *own = cJSON_GetStringValue(cz_json_get(config, "tokenizer_class"));
    const char *type = inputs->config.family->type;
    const char *overruling = cz_tokenizer_class_overruling(type);
    if (overruling && cz_model_files_find(&inputs->files, "tokenizer.json"))
        return (class_choice){overruling, true};
    return (class_choice){own ? own : cz_tokenizer_class_of_type(type), false};
}

static cz_status quote_token(const cz_tokenizer *tokenizer, int32_t id, cz_string *json,
                             cz_error *err)
{
    cz_string text = {0};
    cz_status status = cz_tokenizer_decode(tokenizer, &id, 1, &text, err);
    if (status == CZ_OK && text.data)
        status = cz_json_quote(json, text.data, err);
    free(text.data);
    return status;
}

/* `pad_json` may be NULL. */
static cz_status edit_tokenizer_file(cz_inputs *inputs, const char *name, const char *pad_json,
                                     class_choice choice, cz_error *err)
{
    const char *path = NULL;
    source file = {0};
    cz_string class_json = {0};
    cz_config_member members[2];
    size_t count = 0;
    cz_status status;

    CZ_TRY(cz_repo_find(cz_inputs_tokenizer_repo(inputs), name, &path, err));
    CZ_TRY_CLEANUP(read_source(path, &file, err));
    if (pad_json)
        members[count++] = (cz_config_member){"pad_token", pad_json};
    const bool names_class = cJSON_IsString(cz_json_get(file.json, "tokenizer_class"));
    if (choice.name && (choice.overrules || !names_class)) {
        CZ_TRY_CLEANUP(cz_json_quote(&class_json, choice.name, err));
        members[count++] = (cz_config_member){"tokenizer_class", class_json.data};
    }
    if (count > 0)
        status = cz_model_files_edit(&inputs->files, name, file.text.data, members, count, err);

cleanup:
    free(class_json.data);
    clear_source(&file);
    return status;
}

static cz_status edit_tokenizer(cz_inputs *inputs, const cJSON *config, int32_t pad, cz_error *err)
{
    const cz_tokenizer *tokenizer = inputs->tokenizer;
    const bool needs_class = inputs->config.lora.rank > 0 && has_tokenizer_files(inputs);
    const class_choice none = {0};
    const class_choice choice = needs_class ? tokenizer_class(inputs, config) : none;
    cz_string pad_json = {0};
    cz_status status = CZ_OK;

    if (tokenizer && pad != CZ_NO_TOKEN && pad != cz_tokenizer_pad_id(tokenizer))
        CZ_TRY_CLEANUP(quote_token(tokenizer, pad, &pad_json, err));
    if (pad_json.data || choice.name)
        CZ_TRY_CLEANUP(edit_tokenizer_file(inputs, TOKENIZER_CONFIG, pad_json.data, choice, err));
    if (pad_json.data && cz_model_files_find(&inputs->files, SPECIAL_TOKENS_MAP))
        status = edit_tokenizer_file(inputs, SPECIAL_TOKENS_MAP, pad_json.data, none, err);

cleanup:
    free(pad_json.data);
    return status;
}

/* The model's configs. */

static cz_status attach_config(cz_inputs *inputs, const char *text, int32_t pad, cz_error *err)
{
    const bool classifies = cz_task_predicts_label(inputs->config.task);
    const cz_name classes = cz_name_of("[\"%s\"]", cz_model_class(&inputs->config));
    const cz_label pad_id = id_text(pad);
    cz_string id2label = {0};
    cz_string label2id = {0};
    cz_status status =
        classifies ? cz_id2label_to_json(&inputs->labels, &id2label, &label2id, err) : CZ_OK;
    const cz_config_member members[] = {
        {"architectures", classes.text},
        {"id2label", id2label.data},
        {"label2id", label2id.data},
        {"num_labels", NULL},
        {"_num_labels", NULL},
        {"transformers_weights", NULL},
        {"auto_map", NULL},
        {"problem_type", classifies ? "\"single_label_classification\"" : NULL},
        /* Only a classifier gets a pad token here, and only a language model has a head to part. */
        classifies ? (cz_config_member){"pad_token_id", pad_id.text}
                   : (cz_config_member){"tie_word_embeddings", "false"},
    };
    const size_t count = CZ_LENGTH(members) - (pad == CZ_NO_TOKEN && !inputs->config.parts_head);
    if (status == CZ_OK)
        status =
            cz_model_files_edit(&inputs->files, CZ_MODEL_CONFIG_FILE, text, members, count, err);
    free(label2id.data);
    free(id2label.data);
    return status;
}

/* Appends the list of `stop` and the `others`, or nothing if it is among those. */
static cz_status list_stops(int32_t stop, const cJSON *others, cz_string *json, cz_error *err)
{
    const bool is_list = cJSON_IsArray(others);
    const cJSON *first = is_list ? others->child : others;
    size_t id = 0;
    for (const cJSON *item = first; item; item = is_list ? item->next : NULL) {
        if (cz_json_size(item, &id) && id == (size_t)stop)
            return CZ_OK;
    }
    CZ_TRY(cz_string_format(json, err, "[%d", stop));
    for (const cJSON *item = first; item; item = is_list ? item->next : NULL) {
        if (cz_json_size(item, &id))
            CZ_TRY(cz_string_format(json, err, ", %zu", id));
    }
    return cz_string_format(json, err, "]");
}

/* generate() must stop at the token that ended the answers of the training. Without a file of its
 * own it goes by the model's config, and it prefers a file that does not say it was made from that.
 */
static cz_status attach_generation_config(cz_inputs *inputs, const cJSON *config, cz_error *err)
{
    const int32_t stop = cz_dataset_describe(inputs->train_data)->stop_id;
    const char *path = NULL;
    source file = {0};
    cz_string stops = {0};
    cz_status status;

    cz_repo *repo = NULL;
    CZ_TRY(cz_inputs_repo_of(inputs, CZ_GENERATION_CONFIG_FILE, &repo, err));
    CZ_TRY(fetch(inputs, repo, CZ_GENERATION_CONFIG_FILE, err));
    if (stop == CZ_NO_TOKEN)
        return CZ_OK;
    CZ_TRY(cz_repo_find(repo, CZ_GENERATION_CONFIG_FILE, &path, err));
    CZ_TRY_CLEANUP(read_source(path, &file, err));
    const cJSON *settings = path ? file.json : config;
    CZ_TRY_CLEANUP(list_stops(stop, cz_json_get(settings, "eos_token_id"), &stops, err));
    const int32_t begin = token_in(inputs, settings, "bos_token_id");
    const cz_label begin_id = id_text(begin);
    const cz_config_member members[] = {
        {"_from_model_config", NULL},
        {"eos_token_id", stops.data},
        {"bos_token_id", begin == CZ_NO_TOKEN ? NULL : begin_id.text},
    };
    if (stops.data)
        status = cz_model_files_edit(&inputs->files, CZ_GENERATION_CONFIG_FILE, file.text.data,
                                     members, CZ_LENGTH(members), err);

cleanup:
    free(stops.data);
    clear_source(&file);
    return status;
}

/* Only a decoder may lack a pad token, and a language model does not get one: transformers would
 * stop training its embedding. */
static cz_status attach_configs(cz_inputs *inputs, const source *config, cz_error *err)
{
    const cz_train_task task = inputs->config.task;
    int32_t pad = CZ_NO_TOKEN;
    if (!inputs->config.is_encoder && !cz_task_predicts_tokens(task)) {
        /* Rows of ids need no tokenizer, so one that czero cannot read is no failure. */
        cz_tokenizer *tokenizer = NULL;
        cz_inputs_get_tokenizer(inputs, &tokenizer, &(cz_error){0});
        CZ_TRY(choose_pad(inputs, config->json, &pad, err));
    }
    CZ_TRY(attach_config(inputs, config->text.data,
                         cz_task_predicts_label(task) ? pad : CZ_NO_TOKEN, err));
    CZ_TRY(edit_tokenizer(inputs, config->json, pad, err));
    if (cz_task_predicts_next_tokens(task))
        return attach_generation_config(inputs, config->json, err);
    if (!cz_task_embeds_sentences(task))
        return CZ_OK;
    size_t max_tokens = 0;
    CZ_TRY(cz_inputs_row_limit(inputs, &max_tokens, err));
    return cz_sentence_model_attach(&inputs->sentence, inputs->config.width, max_tokens,
                                    &inputs->files, err);
}

cz_status cz_inputs_attach(cz_inputs *inputs, cz_error *err)
{
    source config = {0};
    cz_string adapter = {0};
    cz_status status = CZ_OK;

    if (inputs->config.lora.rank > 0)
        CZ_TRY_CLEANUP(cz_lora_describe(inputs, &adapter, err));
    if (inputs->resumed)
        CZ_TRY_CLEANUP(cz_lora_check_resumed(inputs->resumed, adapter.data, err));
    if (adapter.data)
        CZ_TRY_CLEANUP(cz_model_files_put(&inputs->files, CZ_ADAPTER_CONFIG, &adapter, err));
    if (inputs->options->do_train) {
        CZ_TRY_CLEANUP(read_source(inputs->config_path, &config, err));
        status = attach_configs(inputs, &config, err);
    }

cleanup:
    free(adapter.data);
    clear_source(&config);
    return status;
}
