#include "train/output/sentence.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ckpt/hf/model_config.h"
#include "core/files.h"
#include "core/json.h"

#define REMEDY "; remove it from a copy of the model, or train with sentence-transformers"

/* Every release loads these names of classes. */
static const char plain_modules[] =
    "[\n"
    "  {\"idx\": 0, \"name\": \"0\", \"path\": \"\", "
    "\"type\": \"sentence_transformers.models.Transformer\"},\n"
    "  {\"idx\": 1, \"name\": \"1\", \"path\": \"" CZ_POOLING_FOLDER "\", "
    "\"type\": \"sentence_transformers.models.Pooling\"}\n"
    "]\n";

static const char *text_of(const cJSON *object, const char *key)
{
    const char *text = cJSON_GetStringValue(cz_json_get(object, key));
    return text ? text : "";
}

/* As Python's bool(). */
static bool is_set(const cJSON *value)
{
    if (!value)
        return false;
    if (cJSON_IsString(value))
        return value->valuestring[0] != '\0';
    return cJSON_IsNumber(value) ? value->valuedouble != 0 : cJSON_IsTrue(value) || value->child;
}

static cz_status refuse(const char *path, const char *kind, const char *name, cz_error *err)
{
    return cz_fail(err, CZ_ERR_UNSUPPORTED,
                   "%s has the %s \"%.200s\", which czero does not implement" REMEDY, path, kind,
                   name);
}

static cz_status check_modules(const cJSON *modules, const char *path, cz_error *err)
{
    static const struct {
        const char *ending;
        const char *folder;
    } known[] = {
        {".Transformer", ""},
        {".Pooling", CZ_POOLING_FOLDER},
        {".Normalize", CZ_NORMALIZE_FOLDER},
    };
    size_t count = 0;
    for (const cJSON *module = cJSON_IsArray(modules) ? modules->child : NULL; module;
         module = module->next, count++) {
        const char *type = text_of(module, "type");
        if (count == CZ_LENGTH(known) || !cz_starts_with(type, "sentence_transformers.") ||
            !cz_ends_with(type, known[count].ending))
            return refuse(path, "module", type, err);
        if (strcmp(text_of(module, "path"), known[count].folder) != 0)
            return cz_fail(err, CZ_ERR_UNSUPPORTED,
                           "%s has %s in the folder \"%.200s\", not \"%s\"; load the model in "
                           "sentence-transformers, and save it again",
                           path, known[count].ending + 1, text_of(module, "path"),
                           known[count].folder);
    }
    if (count < 2)
        return cz_fail(err, CZ_ERR_UNSUPPORTED,
                       "%s lists no Transformer followed by a Pooling; remove the file from a copy "
                       "of the model, to train it with mean pooling",
                       path);
    return CZ_OK;
}

static cz_status read_modules(const char *path, cz_error *err)
{
    cz_string text = {0};
    cJSON *modules = NULL;
    CZ_TRY(cz_read_text(cz_system_fs(), path, CZ_MAX_CONFIG_NBYTES, &text, err));
    cz_status status = cz_json_parse(text.data, text.length, path, 1, &modules, err);
    if (status == CZ_OK)
        status = check_modules(modules, path, err);
    cJSON_Delete(modules);
    free(text.data);
    return status;
}

static cz_status read_settings(const cJSON *json, const char *path, cz_sentence_model *out,
                               cz_error *err)
{
    const char *type = text_of(json, "model_type");
    if (type[0] && strcmp(type, "SentenceTransformer") != 0)
        return refuse(path, "model_type", type, err);
    if (is_set(cz_json_get(json, "truncate_dim")))
        return refuse(path, "setting", "truncate_dim", err);
    const cJSON *prompts = cz_json_get(json, "prompts");
    const char *chosen = text_of(json, "default_prompt_name");
    if (is_set(cz_json_get(prompts, chosen)))
        return refuse(path, "default prompt", chosen, err);
    for (const cJSON *prompt = prompts ? prompts->child : NULL; prompt; prompt = prompt->next)
        out->has_prompts |= is_set(prompt);
    return CZ_OK;
}

static cz_status read_transformer(const cJSON *json, const char *path, cz_sentence_model *out,
                                  cz_error *err)
{
    static const char *const lacking[] = {
        "model_args",    "model_kwargs", "tokenizer_args",  "processor_kwargs",  "config_args",
        "config_kwargs", "query_length", "document_length", "processing_kwargs", "query_expansion",
    };
    for (size_t i = 0; i < CZ_LENGTH(lacking); i++) {
        if (is_set(cz_json_get(json, lacking[i])))
            return refuse(path, "setting", lacking[i], err);
    }
    const char *task = text_of(json, "transformer_task");
    if (task[0] && strcmp(task, "feature-extraction") != 0)
        return refuse(path, "transformer_task", task, err);
    if (cz_json_get(cz_json_get(json, "modality_config"), "message"))
        return refuse(path, "modality", "message", err);

    const cJSON *length = cz_json_get(json, "max_seq_length");
    if (is_set(length) && !cz_json_size(length, &out->max_tokens))
        return cz_fail(err, CZ_ERR_FORMAT, "%s: max_seq_length is no whole number; make it one",
                       path);
    out->lowers_case = is_set(cz_json_get(json, "do_lower_case"));
    return CZ_OK;
}

static cz_status choose_pooling(const char *mode, const char *path, cz_pooling *out, cz_error *err)
{
    static const struct {
        const char *mode;
        const char *old_mode;
        cz_pooling pooling;
    } known[] = {
        {"mean", "mean_tokens", CZ_POOL_MEAN},
        {"cls", "cls_token", CZ_POOL_FIRST},
        {"lasttoken", "lasttoken", CZ_POOL_LAST},
    };
    for (size_t i = 0; i < CZ_LENGTH(known); i++) {
        if (strcmp(mode, known[i].mode) == 0 || strcmp(mode, known[i].old_mode) == 0) {
            *out = known[i].pooling;
            return CZ_OK;
        }
    }
    return cz_fail(err, CZ_ERR_UNSUPPORTED,
                   "%s has the pooling \"%.200s\", but czero implements mean, cls and lasttoken; "
                   "choose one of those in a copy of the model",
                   path, mode);
}

/* New releases write one pooling_mode or a list, and old ones a boolean for each mode. */
static cz_status read_pooling(const cJSON *json, const char *path, cz_sentence_model *out,
                              cz_error *err)
{
    static const char old_prefix[] = "pooling_mode_";
    const cJSON *modes = cz_json_get(json, "pooling_mode");
    size_t n_modes = 0;
    if (is_set(modes)) {
        const char *mode = cJSON_GetStringValue(cJSON_IsArray(modes) ? modes->child : modes);
        CZ_TRY(choose_pooling(mode ? mode : "", path, &out->pooling, err));
        n_modes = (size_t)cJSON_GetArraySize(modes);
    }
    for (const cJSON *member = is_set(modes) ? NULL : json->child; member; member = member->next) {
        if (!cz_starts_with(member->string, old_prefix) || !is_set(member))
            continue;
        CZ_TRY(choose_pooling(member->string + strlen(old_prefix), path, &out->pooling, err));
        n_modes++;
    }
    if (n_modes > 1)
        return cz_fail(err, CZ_ERR_UNSUPPORTED,
                       "%s joins %zu poolings, but czero implements one at a time; keep one in a "
                       "copy of the model",
                       path, n_modes);
    return CZ_OK;
}

/* New releases keep the length with the tokenizer. */
static cz_status read_tokenizer(const cJSON *json, const char *path, cz_sentence_model *out,
                                cz_error *err)
{
    (void)path;
    (void)err;
    if (out->max_tokens == 0)
        cz_json_size(cz_json_get(json, "model_max_length"), &out->max_tokens);
    return CZ_OK;
}

typedef cz_status reader(const cJSON *json, const char *path, cz_sentence_model *out,
                         cz_error *err);

static cz_status read_object(const char *path, reader *read, cz_sentence_model *out, cz_error *err)
{
    cJSON *json = NULL;
    if (!path)
        return CZ_OK;
    CZ_TRY(cz_json_load_masked(cz_system_fs(), path, CZ_MAX_CONFIG_NBYTES, &json, err));
    const cz_status status = read(json, path, out, err);
    cJSON_Delete(json);
    return status;
}

static cz_status read_all(const char *tokenizer_path, cz_sentence_model *out, cz_error *err)
{
    const char *const *paths = out->paths;
    CZ_TRY(read_object(paths[CZ_SENTENCE_SETTINGS], read_settings, out, err));
    CZ_TRY(read_modules(paths[CZ_SENTENCE_MODULES], err));
    if (!paths[CZ_SENTENCE_POOLING])
        return cz_fail(err, CZ_ERR_NOT_FOUND,
                       "%s lists a Pooling, but " CZ_POOLING_FOLDER "/config.json is missing; copy "
                       "the model with its folders",
                       paths[CZ_SENTENCE_MODULES]);
    CZ_TRY(read_object(paths[CZ_SENTENCE_POOLING], read_pooling, out, err));
    CZ_TRY(read_object(paths[CZ_SENTENCE_TRANSFORMER], read_transformer, out, err));
    return read_object(tokenizer_path, read_tokenizer, out, err);
}

cz_status cz_sentence_model_read(cz_repo *repo, cz_sentence_model *out, cz_error *err)
{
    const char *tokenizer_path = NULL;
    *out = (cz_sentence_model){.pooling = CZ_POOL_MEAN};
    for (cz_sentence_role role = 0; role < CZ_N_SENTENCE_ROLES; role++) {
        CZ_TRY(cz_repo_find(repo, cz_sentence_files()[role].name, &out->paths[role], err));
        if (!cz_is_sentence_model(out))
            return CZ_OK;
    }
    CZ_TRY(cz_repo_find(repo, "tokenizer_config.json", &tokenizer_path, err));
    out->refusal.status = read_all(tokenizer_path, out, &out->refusal);
    return CZ_OK;
}

static cz_status make_text(cz_sentence_role role, size_t width, cz_string *text, cz_error *err)
{
    switch (role) {
    case CZ_SENTENCE_MODULES:
        return cz_string_format(text, err, "%s", plain_modules);
    case CZ_SENTENCE_POOLING:
        return cz_string_format(text, err,
                                "{\n  \"word_embedding_dimension\": %zu,\n"
                                "  \"pooling_mode_mean_tokens\": true\n}\n",
                                width);
    case CZ_SENTENCE_NORMALIZE:
        return CZ_OK;
    default:
        return cz_string_format(text, err, "{}");
    }
}

/* The files say what the model was trained for: this length, and the cosine. */
static cz_status attach_text(cz_sentence_role role, cz_string *text, size_t max_tokens,
                             cz_model_files *files, cz_error *err)
{
    const char *name = cz_sentence_files()[role].name_in_tag;
    if (role != CZ_SENTENCE_TRANSFORMER && role != CZ_SENTENCE_SETTINGS)
        return cz_model_files_put(files, name, text, err);
    cz_label length;
    snprintf(length.text, sizeof length.text, "%zu", max_tokens);
    const cz_config_member member = role == CZ_SENTENCE_TRANSFORMER
                                        ? (cz_config_member){"max_seq_length", length.text}
                                        : (cz_config_member){"similarity_fn_name", "\"cosine\""};
    return cz_model_files_edit(files, name, text->data, &member, 1, err);
}

cz_status cz_sentence_model_attach(const cz_sentence_model *model, size_t width, size_t max_tokens,
                                   cz_model_files *files, cz_error *err)
{
    for (cz_sentence_role role = 0; role < CZ_N_SENTENCE_ROLES; role++) {
        const char *path = model->paths[role];
        cz_string text = {0};
        cz_status status =
            path ? cz_read_text(cz_system_fs(), path, CZ_MAX_CONFIG_NBYTES, &text, err)
                 : make_text(role, width, &text, err);
        if (status == CZ_OK && text.data)
            status = attach_text(role, &text, max_tokens, files, err);
        free(text.data);
        CZ_TRY(status);
    }
    return CZ_OK;
}
