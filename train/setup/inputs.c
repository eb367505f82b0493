#include "train/setup/inputs.h"

#include <stdlib.h>
#include <string.h>

#include "ckpt/ckpt.h"
#include "ckpt/hf/index.h"
#include "ckpt/hf/lora/adapter.h"
#include "ckpt/hf/open.h"
#include "core/comm/comm.h"
#include "core/folders.h"
#include "core/json.h"
#include "core/memory.h"
#include "train/model/weights.h"
#include "train/output/lora.h"

/* Rank 0 goes first and fills the hub's cache. The others then find the same files there. */
static cz_status in_turn(cz_inputs *inputs, cz_status (*fetch)(cz_inputs *, cz_error *),
                         cz_error *err)
{
    const bool leads = cz_comm_rank(inputs->comm) == 0;
    CZ_TRY(cz_comm_agree(inputs->comm, leads ? fetch(inputs, err) : CZ_OK, err));
    return cz_comm_agree(inputs->comm, leads ? CZ_OK : fetch(inputs, err), err);
}

static cz_status open_repo(const cz_inputs *inputs, const char *name, const char *revision,
                           cz_repo **out, cz_error *err)
{
    const cz_repo_options options = {
        .revision = revision,
        .trust_cache = cz_comm_rank(inputs->comm) != 0,
        .log = inputs->log,
    };
    return cz_repo_open(name, &options, out, err);
}

static cz_status require_config(cz_repo *repo, const char **path, cz_error *err)
{
    CZ_TRY(cz_repo_find(repo, CZ_MODEL_CONFIG_FILE, path, err));
    if (!*path)
        CZ_TRY(cz_lora_refuse_as_model(repo, err));
    return cz_repo_require(repo, CZ_MODEL_CONFIG_FILE, path, err);
}

/* If the model is an adapter, its base takes its place. */
static cz_status find_model_config(cz_inputs *inputs, const char **path, cz_error *err)
{
    const cz_source_adapter *adapter = &inputs->adapter;
    /* This comes first, so that the error for a model out of reach names its config. */
    CZ_TRY(cz_repo_find(inputs->model_repo, CZ_MODEL_CONFIG_FILE, path, err));
    CZ_TRY(cz_source_adapter_take(&inputs->model_repo, &inputs->adapter, err));
    if (!adapter->repo)
        return *path ? CZ_OK : require_config(inputs->model_repo, path, err);
    cz_status status =
        open_repo(inputs, adapter->base, adapter->base_revision, &inputs->model_repo, err);
    if (status == CZ_OK)
        status = require_config(inputs->model_repo, path, err);
    cz_error_prefix(status, err, "base_model_name_or_path in the " CZ_ADAPTER_CONFIG " of %s",
                    cz_repo_name(adapter->repo));
    return status;
}

/* --config_name may name the file itself, whose folder then holds the tokenizer. */
static cz_status find_config(cz_inputs *inputs, const char **path, cz_error *err)
{
    const cz_train_options *options = inputs->options;
    const char *name = options->config_name ? options->config_name : options->model_name_or_path;
    if (!options->config_name || !cz_is_file(cz_system_fs(), name)) {
        CZ_TRY(open_repo(inputs, name, options->model_revision, &inputs->model_repo, err));
        return options->config_name ? require_config(inputs->model_repo, path, err)
                                    : find_model_config(inputs, path, err);
    }
    char *folder = NULL;
    CZ_TRY(cz_format(&folder, err, "%.*s.", (int)(cz_base_name(name) - name), name));
    const cz_status status = open_repo(inputs, folder, NULL, &inputs->model_repo, err);
    free(folder);
    *path = name;
    return status;
}

static cz_status list_and_split(cz_inputs *inputs, const cz_log *log, cz_error *err)
{
    size_t row_length = 0;
    CZ_TRY(cz_inputs_list_tensors(inputs, log, err));
    if (inputs->options->pipeline_stages > 1)
        CZ_TRY(cz_inputs_row_limit(inputs, &row_length, err));
    return cz_split_make(inputs->options, &inputs->config, &inputs->tensors, &inputs->freezing,
                         row_length, &inputs->split, err);
}

static cz_status settle_model(cz_inputs *inputs, bool asks_data, const cz_log *log, cz_error *err)
{
    cz_repo *sentence_repo = NULL;
    CZ_TRY(find_config(inputs, &inputs->config_path, err));
    CZ_TRY(cz_model_config_load(cz_system_fs(), inputs->config_path, &inputs->config, err));
    CZ_TRY(cz_inputs_repo_of(inputs, cz_sentence_files()[CZ_SENTENCE_MODULES].name, &sentence_repo,
                             err));
    CZ_TRY(cz_sentence_model_read(sentence_repo, &inputs->sentence, err));
    CZ_TRY(cz_inputs_choose_task(inputs, asks_data, err));
    CZ_TRY(cz_inputs_set_lora(inputs, err));
    return list_and_split(inputs, log, err);
}

cz_status cz_inputs_load_model(cz_inputs *inputs, cz_error *err)
{
    return settle_model(inputs, false, inputs->log, err);
}

static cz_status open_tokenizer_repo(cz_inputs *inputs, cz_error *err)
{
    static const char *const vocabularies[] = {"tokenizer.json", "tokenizer.model", "vocab.json",
                                               "vocab.txt"};
    const cz_train_options *options = inputs->options;
    if (options->tokenizer_name)
        return open_repo(inputs, options->tokenizer_name, NULL, &inputs->tokenizer_repo, err);
    for (size_t i = 0; i < CZ_LENGTH(vocabularies); i++) {
        cz_repo *repo = NULL;
        CZ_TRY(cz_inputs_repo_of(inputs, vocabularies[i], &repo, err));
        if (repo != inputs->model_repo)
            return open_repo(inputs, cz_repo_name(repo), options->model_revision,
                             &inputs->tokenizer_repo, err);
    }
    return CZ_OK;
}

/* The labels change no tensor's name, so a wrong pattern shows before any data is tokenized. */
static cz_status fetch_files(cz_inputs *inputs, cz_error *err)
{
    CZ_TRY(settle_model(inputs, true, NULL, err));
    CZ_TRY(cz_lora_check_base(inputs, err));
    CZ_TRY(open_tokenizer_repo(inputs, err));
    CZ_TRY(cz_inputs_convert_data(inputs, err));
    CZ_TRY(cz_inputs_fetch_tokenizer(inputs, err));
    return cz_inputs_fetch_chat_template(inputs, err);
}

static cz_status finish_loading(cz_inputs *inputs, cz_error *err)
{
    CZ_TRY(list_and_split(inputs, inputs->log, err));
    if (cz_comm_rank(inputs->comm) == 0)
        CZ_TRY(cz_inputs_attach(inputs, err));
    cz_tokenizer_close(inputs->tokenizer);
    inputs->tokenizer = NULL;
    cz_return_freed_memory();
    return CZ_OK;
}

cz_status cz_inputs_load(cz_inputs *inputs, cz_ckpt *resumed, cz_error *err)
{
    inputs->resumed = resumed;
    CZ_TRY(in_turn(inputs, fetch_files, err));
    CZ_TRY(cz_inputs_load_data(inputs, err));
    return cz_comm_agree(inputs->comm, finish_loading(inputs, err), err);
}

/* As in transformers, the config may name the file, and then no other will do. */
static cz_status find_named_weights(const cz_inputs *inputs, const char **path, cz_error *err)
{
    cJSON *config = NULL;
    CZ_TRY(cz_json_load_masked(cz_system_fs(), inputs->config_path, CZ_MAX_CONFIG_NBYTES, &config,
                               err));
    const char *name = NULL;
    cz_status status = cz_weights_named_in(config, inputs->config_path, &name, err);
    if (status == CZ_OK && name) {
        status = cz_repo_require(inputs->model_repo, name, path, err);
        cz_error_prefix(status, err, CZ_WEIGHTS_KEY " in %s", inputs->config_path);
    }
    cJSON_Delete(config);
    return status;
}

/* Leaves the path of the best file that the model has in `*path`, or NULL. */
static cz_status find_weights(const cz_inputs *inputs, const char **path, cz_error *err)
{
    cz_repo *repo = inputs->model_repo;
    *path = NULL;
    CZ_TRY(find_named_weights(inputs, path, err));
    for (const char *const *name = cz_weights_file_names(); *name && !*path; name++)
        CZ_TRY(cz_repo_find(repo, *name, path, err));
    return CZ_OK;
}

static cz_status fetch_shards(cz_repo *repo, const char *index_path, cz_error *err)
{
    cz_names shards = {0};
    cz_status status = cz_weights_list_shards(cz_system_fs(), index_path, &shards, err);
    for (size_t i = 0; i < shards.count && status == CZ_OK; i++) {
        const char *path = NULL;
        status = cz_repo_require(repo, shards.names[i], &path, err);
    }
    cz_names_clear(&shards);
    return status;
}

static cz_status open_model_file(void *context, cz_table **out, cz_error *err)
{
    const cz_inputs *inputs = context;
    cz_repo *repo = inputs->model_repo;
    const char *path = NULL;
    CZ_TRY(find_weights(inputs, &path, err));
    if (!path || cz_starts_with(cz_base_name(path), CZ_ADAPTER_WEIGHTS_STEM))
        CZ_TRY(cz_lora_refuse_as_model(repo, err));
    if (!path)
        return cz_fail(err, CZ_ERR_NOT_FOUND,
                       "found no " CZ_MODEL_WEIGHTS_NAME
                       " or pytorch_model.bin for %s, whole or in "
                       "shards; give a model that has its weights, or start from random ones with "
                       "--config_name",
                       cz_repo_name(repo));
    if (cz_ends_with(path, CZ_INDEX_SUFFIX))
        CZ_TRY(fetch_shards(repo, path, err));
    return cz_table_open(path, out, err);
}

/* The weights of --model_name_or_path, under the model's names. */
static cz_status open_source(cz_inputs *inputs, const cz_log *log, cz_table **out, cz_error *err)
{
    cz_table *file = NULL;
    cz_table *adapter = NULL;
    CZ_TRY(open_model_file(inputs, &file, err));
    const char *path = inputs->adapter.weights_path;
    const cz_status status = path ? cz_table_open(path, &adapter, err) : CZ_OK;
    if (status == CZ_OK)
        return cz_model_join_weights(&inputs->tensors, file, adapter, inputs->options->seed, log,
                                     out, err);
    cz_table_close(file);
    return status;
}

static cz_status open_weights(cz_inputs *inputs, cz_error *err)
{
    const cz_model_tensors *tensors = &inputs->tensors;
    const bool has_file = !inputs->options->config_name;
    if (inputs->foreign) {
        const cz_spare_weights spare = {has_file ? open_model_file : NULL, inputs};
        cz_table **table = &inputs->foreign->table;
        return cz_model_adapt_weights(tensors, *table, &spare, inputs->options->seed, inputs->log,
                                      table, err);
    }
    if (!has_file)
        return cz_model_random_weights(tensors, inputs->options->seed, &inputs->weights, err);
    /* A checkpoint replaces whatever would be announced as new. */
    return open_source(inputs, inputs->resumed ? NULL : inputs->log, &inputs->weights, err);
}

cz_status cz_inputs_open_weights(cz_inputs *inputs, cz_ckpt *foreign, cz_error *err)
{
    inputs->foreign = foreign;
    return in_turn(inputs, open_weights, err);
}

cz_status cz_inputs_open_base(cz_inputs *inputs, cz_table **out, cz_error *err)
{
    const cz_train_options *options = inputs->options;
    const char *path = NULL;
    *out = NULL;
    CZ_TRY(find_weights(inputs, &path, err));
    /* An adapter names its base. */
    if (!path && !(inputs->config.lora.rank > 0 && options->do_train))
        return CZ_OK;
    return open_source(inputs, NULL, out, err);
}

void cz_inputs_clear(cz_inputs *inputs)
{
    cz_table_close(inputs->weights);
    cz_dataset_free(inputs->test_data);
    cz_dataset_free(inputs->eval_data);
    cz_dataset_free(inputs->train_data);
    for (size_t i = 0; i < CZ_N_DATA_FILES; i++)
        free(inputs->converted_paths[i]);
    cz_freezing_clear(&inputs->freezing);
    free(inputs->tensors.items);
    cz_names_clear(&inputs->lora_copies);
    cz_names_clear(&inputs->lora_targets);
    cz_names_clear(&inputs->labels);
    cz_model_files_clear(&inputs->files);
    free(inputs->chat_template.data);
    cz_tokenizer_close(inputs->tokenizer);
    cz_repo_close(inputs->tokenizer_repo);
    cz_repo_close(inputs->model_repo);
    cz_source_adapter_clear(&inputs->adapter);
    *inputs = (cz_inputs){0};
}

static cz_status place_units(const cz_inputs *inputs, cz_params *params, cz_error *err)
{
    const size_t n_units = cz_head_unit(&inputs->config) + 1 + cz_head_is_tied(&inputs->config);
    cz_model model = {.config = &inputs->config};
    for (size_t stage = 0; stage <= inputs->split.n_cuts; stage++) {
        cz_split_apply(&inputs->split, stage, &model);
        for (size_t unit = 0; unit < n_units; unit++) {
            if (cz_model_holds(&model, unit))
                CZ_TRY(cz_params_place(params, unit, stage, err));
        }
    }
    return CZ_OK;
}

cz_status cz_inputs_declare(const cz_inputs *inputs, bool decay_all, cz_params **out, cz_error *err)
{
    cz_group group = CZ_GROUP_INIT;
    CZ_TRY(cz_params_create(out, err));
    CZ_TRY(cz_params_add_group(*out, &group, err));
    group.decay_factor = 0;
    if (!decay_all)
        CZ_TRY(cz_params_add_group(*out, &group, err));

    for (size_t i = 0; i < inputs->tensors.count; i++) {
        const cz_model_tensor *tensor = &inputs->tensors.items[i];
        cz_param param = CZ_PARAM_INIT;
        param.name = tensor->name;
        param.shape = tensor->shape;
        param.group = tensor->no_decay && !decay_all;
        param.unit = tensor->unit;
        param.frozen = tensor->frozen || !inputs->options->do_train;
        CZ_TRY(cz_params_add(*out, &param, err));
        if (tensor->tied_name)
            CZ_TRY(cz_params_tie(*out, i, tensor->tied_name, err));
    }
    return place_units(inputs, *out, err);
}
