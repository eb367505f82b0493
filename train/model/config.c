#include "train/model/config.h"

#include <assert.h>
#include <stdio.h>
#include <string.h>

#include "core/numbers.h"
#include "train/model/families/list.h"
#include "train/model/members.h"

#define MAX_FILE_NBYTES (16 * CZ_MIB)
#define OTHER_WAY                                                                                  \
    "train it with any Trainer or TRL script: czero run deepspeed train.py --deepspeed ds.json"

static cz_status refuse_type(const cJSON *type, cz_error *err)
{
    char remedy[512] = "choose a model of type";
    for (size_t i = 0; cz_families[i]; i++) {
        const char *separator = cz_families[i + 1] ? "," : " or";
        const size_t length = strlen(remedy);
        snprintf(remedy + length, sizeof remedy - length, "%s \"%s\"", i > 0 ? separator : "",
                 cz_families[i]->type);
    }
    const size_t length = strlen(remedy);
    snprintf(remedy + length, sizeof remedy - length, ", or " OTHER_WAY);
    return cz_member_refuse(type, CZ_ERR_UNSUPPORTED, remedy, err);
}

static cz_status read_family(const cJSON *root, cz_model_config *config, cz_error *err)
{
    const cJSON *type = cz_member_find(root, "model_type");
    if (!type)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "\"model_type\" is missing; if this describes a GPT-2 model, "
                       "add \"model_type\": \"gpt2\"");
    config->family = cJSON_IsString(type) ? cz_family_find(type->valuestring) : NULL;
    if (!config->family)
        return refuse_type(type, err);
    config->is_encoder = config->family->is_encoder;
    return CZ_OK;
}

static cz_status refuse_other_variants(const cJSON *root, const cz_family *family, cz_error *err)
{
    static const struct {
        const char *key;
        const char *remedy;
    } variants[] = {
        {"add_cross_attention",
         "czero has no cross-attention, so choose a plain decoder or encoder"},
        {"pruned_heads", "czero has no pruned heads, so choose the unpruned model"},
        {"quantization_config", "czero trains no quantized weights, so choose the original model"},
    };
    for (size_t i = 0; i < CZ_LENGTH(variants); i++) {
        const cJSON *member = cz_member_find(root, variants[i].key);
        if (member && !cz_member_is_off(member))
            return cz_member_refuse(member, CZ_ERR_UNSUPPORTED, variants[i].remedy, err);
    }
    const cJSON *own_code = cz_member_find(root, "auto_map");
    if (own_code && !cz_member_is_off(own_code) && !family->ignores_auto_map)
        return cz_member_refuse(own_code, CZ_ERR_UNSUPPORTED,
                                "zero_train cannot run a model's own code; remove the key if the "
                                "model needs none, or " OTHER_WAY,
                                err);
    return CZ_OK;
}

static cz_status check_direction(const cJSON *root, const cz_model_config *config, cz_error *err)
{
    const cJSON *causal = cz_member_find_set(root, "is_causal");
    const cJSON *decoder = cz_member_find(root, "is_decoder");
    const char *remedy = config->is_encoder ? "czero's encoders are not causal, so remove the key"
                                            : "czero's decoders are causal, so remove the key";
    if (causal && (cJSON_IsTrue(causal) != 0) == config->is_encoder)
        return cz_member_refuse(causal, CZ_ERR_UNSUPPORTED, remedy, err);
    if (config->is_encoder && decoder && !cz_member_is_off(decoder))
        return cz_member_refuse(decoder, CZ_ERR_UNSUPPORTED, remedy, err);
    return CZ_OK;
}

static cz_dtype read_stored_dtype(const cJSON *root)
{
    const char *name = cJSON_GetStringValue(cz_member_find(root, "dtype"));
    if (!name)
        name = cJSON_GetStringValue(cz_member_find(root, "torch_dtype"));
    if (name && strcmp(name, "bfloat16") == 0)
        return CZ_BF16;
    return name && strcmp(name, "float16") == 0 ? CZ_FP16 : CZ_FP32;
}

static cz_train_task read_stored_task(const cJSON *root, const cz_model_config *config)
{
    const cJSON *classes = cz_member_find(root, "architectures");
    const char *name = cJSON_IsArray(classes) ? cJSON_GetStringValue(classes->child) : NULL;
    for (cz_train_task task = 0; name && task < CZ_TASK_UNDECIDED; task++) {
        if (cz_task_embeds_sentences(task))
            continue; /* The bare model's class tells no task. */
        if (config->family->classes[task] && strcmp(name, config->family->classes[task]) == 0)
            return task;
    }
    const char *pretraining = config->family->pretraining_class;
    return name && pretraining && strcmp(name, pretraining) == 0 ? CZ_TASK_MASKED_LM
                                                                 : CZ_TASK_UNDECIDED;
}

static cz_status read_labels(const cJSON *root, cz_model_config *config, cz_error *err)
{
    static const char *const other_problems[] = {"regression", "multi_label_classification"};
    for (size_t i = 0; i < CZ_LENGTH(other_problems); i++) {
        if (cz_member_is(cz_member_find(root, "problem_type"), other_problems[i]))
            config->other_problem = other_problems[i];
    }
    const cJSON *names = cz_member_find(root, "id2label");
    if (cJSON_IsObject(names) && names->child) {
        config->n_labels = (size_t)cJSON_GetArraySize(names);
        return CZ_OK;
    }
    config->n_labels = 2;
    return cz_member_size(cz_member_find_set(root, "num_labels"), CZ_MAX_LABELS, &config->n_labels,
                          err);
}

static cz_status read_config(const cJSON *root, cz_model_config *config, cz_error *err)
{
    *config = (cz_model_config){
        .embedding_scale = 1,
        .tied_head = true,
        .init_deviation = 0.02,
        .stored_dtype = read_stored_dtype(root),
    };
    CZ_TRY(read_family(root, config, err));
    assert(config->family);
    CZ_TRY(refuse_other_variants(root, config->family, err));
    CZ_TRY(check_direction(root, config, err));
    CZ_TRY(config->family->read_config(root, config, err));
    config->stored_task = read_stored_task(root, config);
    config->task = cz_language_task(config->is_encoder);
    CZ_TRY(cz_member_flag(cz_member_find(root, "tie_word_embeddings"), &config->tied_head, err));
    CZ_TRY(cz_member_number(cz_member_find(root, "initializer_range"), 0, 1000,
                            &config->init_deviation, err));
    return read_labels(root, config, err);
}

cz_status cz_model_config_load(const cz_fs *fs, const char *path, cz_model_config *out,
                               cz_error *err)
{
    cJSON *root = NULL;
    CZ_TRY(cz_json_load(fs, path, MAX_FILE_NBYTES, &root, err));
    const cz_status status = read_config(root, out, err);
    cz_error_prefix(status, err, "%s", path);
    cJSON_Delete(root);
    return status;
}

const char *cz_model_class(const cz_model_config *config)
{
    return config->task < CZ_TASK_UNDECIDED ? config->family->classes[config->task] : NULL;
}
