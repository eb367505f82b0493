#include "train/setup/scoring.h"

#include <string.h>

#include "ckpt/ckpt.h"
#include "ckpt/formats/native/tags.h"
#include "ckpt/hf/lora/adapter.h"
#include "ckpt/hf/open.h"
#include "core/dtype.h"
#include "train/model/sample.h"

cz_status cz_open_scored_tag(const char *dir, const cz_ckpt_options *options, cz_ckpt **out,
                             cz_error *err)
{
    const bool has_model = cz_weights_in_folder(cz_system_fs(), dir);
    const uint64_t step = has_model ? cz_output_read_result(dir, CZ_EVAL_RESULTS_NAME).step : 0;
    const cz_label tag = cz_step_tag(step);
    const cz_status status =
        cz_ckpt_open_with(cz_system_fs(), dir, step > 0 ? tag.text : NULL, options, out, err);
    if (status != CZ_ERR_NOT_FOUND || step == 0)
        return status;
    return cz_fail(err, CZ_ERR_NOT_FOUND,
                   "the model in %s is that of %s, which is not there; give the folder as "
                   "--model_name_or_path instead, or name another tag's folder",
                   dir, tag.text);
}

/* A model's file has each tensor under its own name, and an adapter's under PEFT's. */
static const cz_entry *find_twin(const cz_table *file, const cz_entry *entry)
{
    const cz_entry *twin = cz_table_find(file, entry->name, CZ_ROLE_WEIGHT);
    cz_name name;
    if (twin || cz_adapter_classify(entry->name, &name) == CZ_PART_OF_MODEL)
        return twin;
    return cz_table_find(file, name.text, CZ_ROLE_WEIGHT);
}

static cz_status was_written_from(cz_table *file, cz_table *scored, bool *was, cz_error *err)
{
    *was = false;
    for (size_t i = 0; i < cz_table_n_entries(scored); i++) {
        const cz_entry *entry = cz_table_entry(scored, i);
        const cz_entry *twin = entry->role == CZ_ROLE_WEIGHT ? find_twin(file, entry) : NULL;
        cz_sample a;
        cz_sample b;
        if (!twin || !cz_dtype_is_float(twin->dtype))
            continue;
        CZ_TRY(cz_sample_read(file, twin, twin->dtype, &a, err));
        CZ_TRY(cz_sample_read(scored, entry, twin->dtype, &b, err));
        *was = a.numel == b.numel && memcmp(a.values, b.values, a.numel * sizeof(float)) == 0;
        if (!*was)
            return CZ_OK;
    }
    return CZ_OK;
}

/* Whether the weights to be scored are those of the file `name` in `dir`. */
static cz_status scores_model(const cz_run *run, const char *dir, const char *name, bool *scores,
                              cz_error *err)
{
    const char *model = run->options->model_name_or_path;
    *scores = !run->resumed && model && cz_is_same_file(model, dir);
    if (*scores)
        return CZ_OK;
    cz_table *file = NULL;
    CZ_TRY(cz_table_open(cz_path_in(dir, name).text, &file, err));
    const cz_status status = was_written_from(
        file, run->resumed ? run->resumed->table : run->inputs.weights, scores, err);
    cz_table_close(file);
    return status;
}

/* A run that went on without saving, or was stopped, has a model that is none of its tags. */
static cz_status check_resumed_folder(const cz_run *run, cz_error *err)
{
    const char *dir = run->options->resume_from_checkpoint;
    const bool is_native = run->resumed && run->resumed->format == CZ_CKPT_NATIVE;
    const char *name = is_native ? cz_weights_in_folder(cz_system_fs(), dir) : NULL;
    bool scores = true;
    if (name)
        CZ_TRY(scores_model(run, dir, name, &scores, err));
    if (scores)
        return CZ_OK;
    return cz_fail(err, CZ_ERR_CONFIG,
                   "the model in %s is not that of %s; give the folder as --model_name_or_path "
                   "instead, or a tag's own folder as --resume_from_checkpoint",
                   dir, run->resumed->dir);
}

cz_status cz_run_check_scored(cz_run *run, cz_error *err)
{
    const cz_train_options *options = run->options;
    const char *dir = run->output.dir;
    const char *name = cz_weights_in_folder(cz_system_fs(), dir);
    bool is_meant = run->resumed || !cz_holds_file(cz_system_fs(), dir, CZ_LATEST_NAME);
    CZ_TRY(check_resumed_folder(run, err));
    if (name)
        CZ_TRY(scores_model(run, dir, name, &is_meant, err));
    if (is_meant) {
        if (name && !run->resumed)
            run->scored = cz_output_read_result(dir, CZ_EVAL_RESULTS_NAME);
        return CZ_OK;
    }
    const char *model = options->config_name ? options->config_name : options->model_name_or_path;
    return cz_fail(err, CZ_ERR_CONFIG,
                   "this would score %s, but %s holds another model; to score the folder's, give "
                   "%s%s, or else choose another --output_dir",
                   run->resumed ? run->resumed->dir : model, dir,
                   name ? "just --model_name_or_path " : "--resume_from_checkpoint ", dir);
}
