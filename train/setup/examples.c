/* A run's data files, as examples for its task. */
#include <string.h>

#include "ckpt/hf/names.h"
#include "core/comm/comm.h"
#include "core/json.h"
#include "train/data/formats/foreign.h"
#include "train/prepare/rows.h"
#include "train/setup/inputs.h"
#include "train/tokenizer/chat.h"

typedef struct data_file {
    const char *path; /* NULL if the run has no use for it. */
    cz_data_use use;
    size_t max_rows;
    cz_dataset **data;
    const char *converted_path;
} data_file;

static data_file file_of(cz_inputs *inputs, size_t index)
{
    const cz_train_options *o = inputs->options;
    const data_file files[CZ_N_DATA_FILES] = {
        {o->do_train ? o->train_file : NULL, CZ_DATA_TO_TRAIN, o->max_train_samples,
         &inputs->train_data, inputs->converted_paths[0]},
        {o->do_eval ? o->validation_file : NULL, CZ_DATA_TO_EVALUATE, o->max_eval_samples,
         &inputs->eval_data, inputs->converted_paths[1]},
        {o->do_predict ? o->test_file : NULL, CZ_DATA_TO_PREDICT, o->max_predict_samples,
         &inputs->test_data, inputs->converted_paths[2]},
    };
    return files[index];
}

static cz_hub_split split_for(const cz_inputs *inputs, cz_data_use use)
{
    const cz_train_options *o = inputs->options;
    cz_hub_split split = {
        .name = o->dataset_name,
        .config = o->dataset_config,
        .revision = o->dataset_revision,
        .choices = {o->dataset_test_split ? o->dataset_test_split : "test"},
        .flag = "--dataset_test_split",
        .follows = cz_comm_rank(inputs->comm) != 0,
    };
    if (use == CZ_DATA_TO_TRAIN || (use == CZ_DATA_TO_EVALUATE && o->splits_train_file)) {
        split.choices[0] = o->dataset_train_split;
        split.flag = "--dataset_train_split";
    } else if (use == CZ_DATA_TO_EVALUATE && !o->dataset_test_split) {
        split.choices[0] = "validation";
        split.choices[1] = "test";
    }
    return split;
}

cz_status cz_inputs_convert_data(cz_inputs *inputs, cz_error *err)
{
    char **paths = inputs->converted_paths;
    for (size_t i = 0; i < CZ_N_DATA_FILES; i++) {
        const data_file file = file_of(inputs, i);
        if (!file.path || paths[i])
            continue;
        if (file.use == CZ_DATA_TO_EVALUATE && inputs->options->splits_train_file && paths[0]) {
            CZ_TRY(cz_format(&paths[i], err, "%s", paths[0]));
        } else if (file.path == inputs->options->dataset_name) {
            const cz_hub_split split = split_for(inputs, file.use);
            CZ_TRY(cz_prepare_split(&split, inputs->log, &paths[i], err));
        } else if (cz_is_arrow_file(file.path)) {
            CZ_TRY(cz_prepare_file(file.path, inputs->log, &paths[i], err));
        } else if (cz_is_folder(cz_system_fs(), file.path)) {
            return cz_fail(err, CZ_ERR_CONFIG,
                           "%s is a folder; name a file, or give the folder as --dataset_name",
                           file.path);
        }
    }
    return CZ_OK;
}

static cz_status open_tokenizer(cz_inputs *inputs, cz_error *err)
{
    cJSON *config = NULL;
    size_t end_id = 0;
    CZ_TRY(cz_json_load_masked(cz_system_fs(), inputs->config_path, CZ_MAX_CONFIG_NBYTES, &config,
                               err));
    const cJSON *ends = cz_json_get(config, "eos_token_id");
    const bool has_end = cz_json_size(cJSON_IsArray(ends) ? ends->child : ends, &end_id) &&
                         end_id < inputs->config.vocab_size;
    cJSON_Delete(config);
    CZ_TRY(cz_tokenizer_open(cz_inputs_tokenizer_repo(inputs),
                             has_end ? (int32_t)end_id : CZ_NO_TOKEN, &inputs->tokenizer, err));
    if (cz_task_embeds_sentences(inputs->config.task) && inputs->sentence.lowers_case)
        return cz_tokenizer_lower_case(inputs->tokenizer, err);
    return CZ_OK;
}

cz_status cz_inputs_get_tokenizer(cz_inputs *inputs, cz_tokenizer **out, cz_error *err)
{
    if (!inputs->tokenizer)
        CZ_TRY(open_tokenizer(inputs, err));
    *out = inputs->tokenizer;
    return CZ_OK;
}

static cz_status get_tokenizer(void *context, cz_tokenizer **out, cz_error *err)
{
    return cz_inputs_get_tokenizer(context, out, err);
}

static cz_status read_chat_template(cz_inputs *inputs, const char *name, cz_error *err)
{
    if (cz_ends_with(name, ".jinja") || cz_ends_with(name, ".j2") ||
        cz_is_file(cz_system_fs(), name))
        return cz_chat_read_template(name, &inputs->chat_template, err);
    const cz_repo_options options = {.trust_cache = cz_comm_rank(inputs->comm) != 0,
                                     .log = inputs->log};
    cz_repo *repo;
    CZ_TRY(cz_repo_open(name, &options, &repo, err));
    const cz_status status = cz_chat_find_template(repo, &inputs->chat_template, err);
    cz_repo_close(repo);
    return status;
}

cz_status cz_inputs_fetch_chat_template(cz_inputs *inputs, cz_error *err)
{
    const char *name = inputs->options->chat_template_path;
    if (!name)
        return CZ_OK;
    const cz_status status = read_chat_template(inputs, name, err);
    cz_error_prefix(status, err, "--chat_template_path");
    CZ_TRY(status);
    if (inputs->chat_template.length == 0)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "--chat_template_path: %s holds no chat template; give a .jinja file, or an "
                       "instruction-tuned model",
                       name);
    if (cz_comm_rank(inputs->comm) != 0)
        return CZ_OK;
    cz_string copy = {0};
    CZ_TRY(cz_string_format(&copy, err, "%s", inputs->chat_template.data));
    return cz_model_files_put(&inputs->files, CZ_CHAT_TEMPLATE_FILE, &copy, err);
}

static cz_dataset_options limits_of(const cz_inputs *inputs)
{
    const cz_model_config *config = &inputs->config;
    size_t length = inputs->options->max_seq_length;
    if (length == 0 && cz_task_embeds_sentences(config->task))
        length = cz_min(inputs->sentence.max_tokens, config->n_positions);
    return (cz_dataset_options){
        .task = config->task,
        .for_encoder = config->is_encoder,
        .n_types = config->n_types,
        .vocab_size = config->vocab_size,
        .max_positions = config->n_positions,
        .max_seq_length = length,
    };
}

cz_status cz_inputs_row_limit(const cz_inputs *inputs, size_t *out, cz_error *err)
{
    const cz_dataset_options limits = limits_of(inputs);
    return cz_dataset_block_tokens(&limits, out, err);
}

static cz_wish wish_of(bool value, bool is_given)
{
    if (!is_given)
        return CZ_UNSAID;
    return value ? CZ_WANTED : CZ_UNWANTED;
}

static cz_dataset_options options_for(cz_inputs *inputs, const data_file *file)
{
    const cz_train_options *flags = inputs->options;
    cz_dataset_options options = limits_of(inputs);
    options.use = file->use;
    options.converted_path = file->converted_path;
    options.labels = inputs->labels.count > 0 ? &inputs->labels : NULL;
    options.labels_are_fixed = inputs->labels_are_fixed;
    options.packing = flags->packing;
    options.packing_is_given = flags->given.packing;
    options.text_column = flags->dataset_text_field;
    options.text_columns = flags->text_columns;
    options.label_column = flags->label_column;
    options.score_max = flags->score_max;
    options.prompt_column = flags->prompt_column;
    options.completion_column = flags->completion_column;
    options.chat_template = inputs->chat_template.data;
    options.apply_chat_template =
        wish_of(flags->apply_chat_template, flags->given.apply_chat_template);
    options.assistant_only_loss =
        flags->assistant_only_loss ? wish_of(true, flags->given.assistant_only_loss) : CZ_UNWANTED;
    options.completion_only_loss =
        wish_of(flags->completion_only_loss, flags->given.completion_only_loss);
    if (file->use != CZ_DATA_TO_PREDICT && flags->splits_train_file)
        options.held_out_percent = flags->validation_split_percentage;
    options.mlm_probability = flags->mlm_probability;
    options.max_rows = file->max_rows;
    /* Rather than a /tmp that may be RAM. A file without a name leaves the folder as it was. */
    options.spill_dir = flags->output_dir;
    options.get_tokenizer = get_tokenizer;
    options.context = inputs;
    options.log = inputs->log;
    return options;
}

cz_status cz_inputs_find_task(cz_inputs *inputs, cz_train_task *out, cz_error *err)
{
    size_t first = 0;
    CZ_TRY(cz_inputs_convert_data(inputs, err));
    while (first + 1 < CZ_N_DATA_FILES && !file_of(inputs, first).path)
        first++;
    const data_file file = file_of(inputs, first);
    cz_dataset_options options = options_for(inputs, &file);
    options.task = CZ_TASK_UNDECIDED;
    return cz_dataset_find_task(file.path, &options, out, err);
}

/* A head of the right shape is loaded, whatever its outputs stood for. */
static void report_renamed_labels(cz_inputs *inputs, const cz_names *labels)
{
    const cz_names *old = &inputs->labels;
    if (inputs->resumed || old->count != labels->count)
        return;
    for (size_t i = 0; i < labels->count; i++) {
        if (strcmp(old->names[i], labels->names[i]) == 0)
            continue;
        inputs->has_other_labels = true;
        cz_log_message(inputs->log, CZ_LOG_INFO,
                       "the model's classifier is trained for other labels: what was \"%s\" is now "
                       "\"%s\"",
                       old->names[i], labels->names[i]);
        return;
    }
}

static cz_status adopt_labels(cz_inputs *inputs, const data_file *file, cz_error *err)
{
    const cz_names *labels = &cz_dataset_describe(*file->data)->labels;
    if (!cz_task_predicts_label(inputs->config.task) || inputs->labels_are_fixed)
        return CZ_OK;
    if (labels->count < 2)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "neither %s nor the model has two labels to choose from; give a model that "
                       "was trained as a classifier, or train one with --train_file",
                       file->path);
    report_renamed_labels(inputs, labels);
    cz_names_clear(&inputs->labels);
    for (size_t i = 0; i < labels->count; i++)
        CZ_TRY(cz_names_add(&inputs->labels, labels->names[i], err));
    inputs->labels_are_fixed = true;
    return CZ_OK;
}

static cz_status load_file(cz_inputs *inputs, const data_file *file, cz_error *err)
{
    static const char *const purposes[] = {[CZ_DATA_TO_TRAIN] = "to train on",
                                           [CZ_DATA_TO_EVALUATE] = "to evaluate on",
                                           [CZ_DATA_TO_PREDICT] = "to predict"};
    const cz_dataset_options options = options_for(inputs, file);
    const cz_name split = cz_name_of("%s (%s)", file->path, purposes[file->use]);
    const char *path = file->path == inputs->options->dataset_name ? split.text : file->path;
    CZ_TRY(cz_make_folders(cz_system_fs(), options.spill_dir, err));
    CZ_TRY(cz_dataset_load(path, &options, file->data, err));
    return adopt_labels(inputs, file, err);
}

cz_status cz_inputs_load_data(cz_inputs *inputs, cz_error *err)
{
    for (size_t i = 0; i < CZ_N_DATA_FILES; i++) {
        const data_file file = file_of(inputs, i);
        size_t rank = 0;
        if (!file.path)
            continue;
        CZ_TRY(cz_comm_agree(inputs->comm, load_file(inputs, &file, err), err));
        const uint64_t fingerprint = cz_dataset_describe(*file.data)->fingerprint;
        CZ_TRY(cz_comm_find_dissent(inputs->comm, fingerprint, &rank, err));
        if (rank != 0)
            return cz_fail(err, CZ_ERR_FORMAT,
                           "%s holds other rows on rank %zu than on rank 0; give all the same file",
                           file.path, rank);
    }
    return CZ_OK;
}
