#include "train/output/guard.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ckpt/ckpt.h"
#include "ckpt/export/export.h"
#include "ckpt/formats/native/belongings.h"
#include "ckpt/formats/native/prune.h"
#include "ckpt/hf/lora/adapter.h"
#include "ckpt/hf/open.h"
#include "core/crc.h"
#include "core/memory.h"
#include "train/tokenizer/chat.h"

#define MAX_FILE_NBYTES (256 * CZ_MIB)
#define STEP_OPENING "{\"step\": "
#define PREDICTION_OPENING "{\"index\": "

typedef struct guard {
    cz_run *run;
    const char *dir;
    cz_names inputs; /* Paths. */
    size_t n_given;  /* The first so many are files that flags name, and not the model's. */
    cz_tags tags;
    cz_manifest *manifests; /* Of the tags. */
} guard;

/* The inputs. */

static cz_status add_inputs_in(guard *g, const char *dir, const char *const *names, cz_error *err)
{
    for (; dir && *names; names++)
        CZ_TRY(cz_names_add(&g->inputs, cz_path_in(dir, *names).text, err));
    return CZ_OK;
}

static cz_status list_inputs(guard *g, cz_error *err)
{
    const cz_run *run = g->run;
    const cz_train_options *options = run->options;
    const char *const given[] = {options->train_file, options->validation_file, options->test_file,
                                 options->deepspeed};
    for (size_t i = 0; i < CZ_LENGTH(given); i++) {
        if (given[i])
            CZ_TRY(cz_names_add(&g->inputs, given[i], err));
    }
    g->n_given = g->inputs.count;
    CZ_TRY(cz_names_add(&g->inputs, run->inputs.config_path, err));
    CZ_TRY(add_inputs_in(g, options->model_name_or_path, cz_weights_file_names(), err));
    CZ_TRY(add_inputs_in(g, run->inputs.adapter.base, cz_weights_file_names(), err));
    CZ_TRY(add_inputs_in(g, cz_repo_name(cz_inputs_tokenizer_repo(&run->inputs)),
                         cz_tokenizer_file_names(), err));
    if (!run->resumed || run->output.continues)
        return CZ_OK;
    return cz_names_add(&g->inputs, cz_path_in(run->resumed->dir, CZ_MANIFEST_NAME).text, err);
}

/* The one of the first `n_inputs` that is this file, by whatever links, or NULL. */
static const char *find_input(const guard *g, size_t n_inputs, const char *file)
{
    for (size_t i = 0; i < n_inputs; i++) {
        if (cz_is_same_file(g->inputs.names[i], file))
            return g->inputs.names[i];
    }
    return NULL;
}

static cz_status refuse_input(const guard *g, const char *input, cz_error *err)
{
    return cz_fail(err, CZ_ERR_CONFIG,
                   "%s is an input of this run, which would replace or remove it in %s; choose "
                   "another --output_dir, or give a copy that lies elsewhere",
                   input, g->dir);
}

/* The files at the top of the folder. */

/* For a file that the run will replace or remove. What a run has written is no input to the run
 * that continues it. */
static cz_status check_file(const guard *g, const char *name, bool is_czeros, cz_error *err)
{
    const cz_path file = cz_path_in(g->dir, name);
    const size_t n_inputs = g->run->output.continues ? g->n_given : g->inputs.count;
    const char *input = find_input(g, n_inputs, file.text);
    bool exists = false;
    if (input)
        return refuse_input(g, input, err);
    CZ_TRY(cz_path_exists(cz_system_fs(), file.text, &exists, err));
    if (!exists || is_czeros)
        return CZ_OK;
    return cz_fail(err, CZ_ERR_CONFIG,
                   "this run would replace or remove %s, which is not known as the work of "
                   "zero_train; move it away, or choose another --output_dir",
                   file.text);
}

static bool has_bytes(const guard *g, const char *name, const void *bytes, size_t nbytes)
{
    cz_string found = {0};
    const bool is_same = cz_read_bytes(cz_system_fs(), cz_path_in(g->dir, name).text, nbytes,
                                       &found, NULL) == CZ_OK &&
                         found.length == nbytes &&
                         (nbytes == 0 || memcmp(found.data, bytes, nbytes) == 0);
    free(found.data);
    return is_same;
}

/* A log or a result is known by how it opens, as far as a killed run has written that. */
static cz_status check_record(const guard *g, const char *name, const char *opening, cz_error *err)
{
    cz_file *file = NULL;
    cz_label start = {""};
    if (cz_file_open(cz_system_fs(), cz_path_in(g->dir, name).text, &file, NULL) != CZ_OK)
        return check_file(g, name, false, err);
    const size_t nbytes = cz_min(strlen(opening), cz_file_nbytes(file));
    const cz_status status = cz_file_read(file, 0, start.text, nbytes, err);
    cz_file_close(file);
    CZ_TRY(status);
    return check_file(g, name, cz_starts_with(opening, start.text), err);
}

static cz_status check_records(const guard *g, cz_error *err)
{
    const cz_train_options *options = g->run->options;
    const bool overwrites = g->run->output.overwrites || g->run->output.has_overwritten;
    if (options->do_train) {
        CZ_TRY(check_record(g, CZ_METRICS_NAME, STEP_OPENING, err));
        CZ_TRY(check_record(g, CZ_PICTURE_NAME, CZ_PICTURE_OPENING, err));
    }
    CZ_TRY(check_record(g, CZ_EVAL_METRICS_NAME, STEP_OPENING, err));
    if (options->do_eval || overwrites)
        CZ_TRY(check_record(g, CZ_EVAL_RESULTS_NAME, STEP_OPENING, err));
    const bool has_predicted =
        options->do_train && cz_output_read_result(g->dir, CZ_PREDICT_RESULTS_NAME).is_known;
    if (!options->do_predict && !overwrites && !has_predicted)
        return CZ_OK;
    CZ_TRY(check_record(g, CZ_PREDICT_RESULTS_NAME, STEP_OPENING, err));
    return check_record(g, CZ_PREDICTIONS_NAME, PREDICTION_OPENING, err);
}

static cz_status check_resolved_config(const guard *g, cz_error *err)
{
    char *json = NULL;
    CZ_TRY(cz_settings_to_json(&g->run->resolved.settings, &json, err));
    const bool stays = has_bytes(g, CZ_RESOLVED_CONFIG_NAME, json, strlen(json));
    /* Every resolved config opens with the same key. */
    json[cz_min(strcspn(json, ":"), sizeof(cz_label) - 1)] = '\0';
    const cz_status status = stays ? CZ_OK : check_record(g, CZ_RESOLVED_CONFIG_NAME, json, err);
    free(json);
    return status;
}

static bool holds_a_run(const guard *g)
{
    return g->tags.count > 0 || cz_holds_file(cz_system_fs(), g->dir, CZ_RESOLVED_CONFIG_NAME);
}

/* A model's config is its tag's, with the type in which the model was written. */
static bool is_config_of_tag(const guard *g, size_t index, const cz_string *bytes)
{
    static const cz_dtype dtypes[] = {CZ_FP32, CZ_BF16, CZ_FP16};
    char *folder = NULL;
    if (cz_tag_path(cz_system_fs(), g->dir, g->tags.tags[index].name, &folder, NULL) != CZ_OK)
        return false;
    const cz_path path = cz_path_in(folder, CZ_MODEL_CONFIG_FILE);
    free(folder);
    cz_string own = {0};
    bool is_same = false;
    cz_read_bytes(cz_system_fs(), path.text, CZ_MAX_CONFIG_NBYTES, &own, NULL);
    for (size_t i = 0; i < CZ_LENGTH(dtypes) && own.data && !is_same; i++) {
        const cz_config_changes changes = {.dtype = dtypes[i]};
        cz_string edited = {0};
        is_same = cz_model_config_edit(own.data, path.text, &changes, &edited, NULL) == CZ_OK &&
                  strcmp(edited.data, bytes->data) == 0;
        free(edited.data);
    }
    free(own.data);
    return is_same;
}

/* Whether the tag has this file of the model's folder. */
static bool has_twin(const guard *g, size_t index, const char *name, const cz_string *bytes)
{
    const cz_manifest *manifest = &g->manifests[index];
    const bool is_adapter = cz_manifest_owns(manifest, CZ_ADAPTER_CONFIG);
    if (strcmp(name, CZ_MODEL_CONFIG_FILE) == 0)
        return is_config_of_tag(g, index, bytes);
    for (size_t i = 0; i < manifest->n_files; i++) {
        const cz_manifest_file *file = &manifest->files[i];
        if (strcmp(cz_name_in_folder(file->name, is_adapter), name) == 0)
            return file->crc == cz_crc32(0, bytes->data, bytes->length);
    }
    return false;
}

/* Tags list what their run writes beside its weights. Without them, the name has to do. */
static bool is_czeros_attachment(const guard *g, const char *name)
{
    if (g->tags.count == 0)
        return holds_a_run(g);
    cz_string bytes = {0};
    bool is_known = false;
    cz_read_bytes(cz_system_fs(), cz_path_in(g->dir, name).text, MAX_FILE_NBYTES, &bytes, NULL);
    for (size_t i = 0; i < g->tags.count && bytes.data; i++)
        is_known |= has_twin(g, i, name, &bytes);
    free(bytes.data);
    return is_known;
}

/* `name` is that of a file that a model's folder may have. */
static cz_status check_model_file(const guard *g, const char *name, cz_error *err)
{
    const cz_inputs *inputs = &g->run->inputs;
    if (strcmp(name, CZ_MODEL_WEIGHTS_NAME) == 0 || strcmp(name, CZ_ADAPTER_WEIGHTS) == 0) {
        const bool is_own =
            cz_is_exported_safetensors(cz_system_fs(), cz_path_in(g->dir, name).text);
        return check_file(g, name, is_own && holds_a_run(g), err);
    }
    const cz_output *output = &g->run->output;
    bool is_touched = !output->continues || output->has_overwritten;
    for (size_t i = 0; i < inputs->files.count; i++) {
        const cz_attachment *file = &inputs->files.files[i];
        if (strcmp(cz_name_in_folder(file->name, inputs->config.lora.rank > 0), name) != 0)
            continue;
        if (has_bytes(g, name, file->data, file->nbytes))
            return CZ_OK;
        is_touched = true;
    }
    /* A run that is resumed with its own output as the model writes that model's files again. */
    const bool is_rewritten =
        output->continues && find_input(g, g->inputs.count, cz_path_in(g->dir, name).text);
    return check_file(g, name, !is_touched || is_rewritten || is_czeros_attachment(g, name), err);
}

/* A resumed run may lack the template that it had, which transformers would go on to load. */
static void find_old_template(const guard *g)
{
    cz_run *run = g->run;
    const cz_path path = cz_path_in(g->dir, CZ_CHAT_TEMPLATE_FILE);
    if (!run->output.continues || !cz_is_file(cz_system_fs(), path.text) ||
        cz_model_files_find(&run->inputs.files, CZ_CHAT_TEMPLATE_FILE))
        return;
    run->output.has_old_template = is_czeros_attachment(g, CZ_CHAT_TEMPLATE_FILE);
    cz_log_message(run->log, CZ_LOG_WARNING, "%s is not this run's template, %s", path.text,
                   run->output.has_old_template
                       ? "and will be removed; to keep it, give it as --chat_template_path"
                       : "but will be loaded with its model; remove it, unless you put it there");
}

/* A file that the new model does not have would be loaded with it, so it counts too. */
static cz_status check_model(const guard *g, cz_error *err)
{
    const cz_run *run = g->run;
    const char *base = run->options->model_name_or_path;
    if (base && !run->output.continues && cz_is_same_file(base, g->dir))
        return refuse_input(g, base, err);
    if (run->output.overwrites)
        CZ_TRY(check_file(g, CZ_TEMPLATES_FOLDER, false, err));
    find_old_template(g);
    cz_names names = {0};
    cz_status status = cz_output_model_names(&names, err);
    for (size_t i = 0; i < names.count && status == CZ_OK; i++)
        status = check_model_file(g, names.names[i], err);
    cz_names_clear(&names);
    return status;
}

/* The tags. */

static const char *find_input_in_tag(const guard *g, size_t index)
{
    const cz_manifest *manifest = &g->manifests[index];
    const cz_path folder = cz_path_in(g->dir, g->tags.tags[index].name);
    const size_t n_inputs = g->inputs.count;
    const char *input = find_input(g, n_inputs, cz_path_in(folder.text, CZ_MANIFEST_NAME).text);
    for (size_t i = 0; i < manifest->n_files && !input; i++)
        input = find_input(g, n_inputs, cz_path_in(folder.text, manifest->files[i].name).text);
    return input;
}

/* On request, any step is saved. */
static bool may_be_saved(const cz_run *run, const char *name)
{
    const uint64_t step = strtoull(name + strcspn(name, "0123456789"), NULL, 10);
    const uint64_t n_done = run->resumed ? cz_ckpt_step(run->resumed) : 0;
    return strcmp(cz_step_tag(step).text, name) == 0 && step > n_done &&
           step <= run->resolved.total_steps;
}

static cz_status check_tag(const guard *g, size_t index, cz_error *err)
{
    cz_run *run = g->run;
    const cz_tag *tag = &g->tags.tags[index];
    const bool is_kept = cz_tag_is_kept(g->dir, &g->tags, tag, &g->manifests[index]);
    if (is_kept && may_be_saved(run, tag->name))
        return cz_fail(err, CZ_ERR_CONFIG,
                       "%s/%s was copied, moved or linked to, so it is kept, but this run may save "
                       "under that name; rename it, or choose another --output_dir",
                       g->dir, tag->name);
    const char *input = is_kept ? NULL : find_input_in_tag(g, index);
    if (!input)
        return CZ_OK;
    if (run->output.overwrites || run->output.has_overwritten || may_be_saved(run, tag->name))
        return refuse_input(g, input, err);
    if (run->options->save_total_limit == 0)
        return CZ_OK;
    /* Pruning can spare one tag. */
    if (cz_best_flag(run->options) || run->saves.input_tag.text[0])
        return refuse_input(g, input, err);
    snprintf(run->saves.input_tag.text, sizeof run->saves.input_tag.text, "%s", tag->name);
    return CZ_OK;
}

static cz_status read_tags(guard *g, cz_error *err)
{
    const cz_fs *fs = cz_system_fs();
    CZ_TRY(cz_tags_list(fs, g->dir, &g->tags, err));
    CZ_TRY(CZ_NEW(g->manifests, g->tags.count, err));
    for (size_t i = 0; i < g->tags.count; i++) {
        char *folder = NULL;
        CZ_TRY(cz_tag_path(fs, g->dir, g->tags.tags[i].name, &folder, err));
        const cz_status status = cz_manifest_read(fs, folder, &g->manifests[i], err);
        free(folder);
        CZ_TRY(status);
    }
    return CZ_OK;
}

static cz_status check_all(guard *g, cz_error *err)
{
    CZ_TRY(list_inputs(g, err));
    CZ_TRY(check_records(g, err));
    if (!g->run->options->do_train)
        return CZ_OK;
    CZ_TRY(read_tags(g, err));
    for (size_t i = 0; i < g->tags.count; i++)
        CZ_TRY(check_tag(g, i, err));
    CZ_TRY(check_resolved_config(g, err));
    return check_model(g, err);
}

cz_status cz_run_guard_folder(cz_run *run, cz_error *err)
{
    guard g = {.run = run, .dir = run->options->output_dir};
    const cz_status status = check_all(&g, err);
    for (size_t i = 0; g.manifests && i < g.tags.count; i++)
        cz_manifest_clear(&g.manifests[i]);
    free(g.manifests);
    cz_tags_clear(&g.tags);
    cz_names_clear(&g.inputs);
    return status;
}
