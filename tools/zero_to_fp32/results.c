#include "tools/zero_to_fp32/results.h"

#include <stdlib.h>
#include <string.h>

#include "ckpt/best.h"
#include "ckpt/export/export.h"
#include "ckpt/find.h"
#include "ckpt/formats/native/tags.h"
#include "ckpt/hf/base/base.h"
#include "ckpt/hf/model_config.h"
#include "ckpt/hf/open.h"
#include "core/dtype.h"

static const char *const scores[] = {"eval_results.json", "predict_results.json",
                                     "all_results.json", NULL};
static const char *const logs[] = {"train_results.json", "metrics.jsonl", CZ_TRAINER_STATE, NULL};

static bool holds_any(const cz_fs *fs, const char *dir, const char *const *names)
{
    while (*names && !cz_holds_file(fs, dir, *names))
        names++;
    return *names != NULL;
}

/* zero_train's scores say which step they are of. The Trainer's do not. */
static bool find_scored_step(const cz_fs *fs, const char *dir, size_t *step)
{
    bool is_found = false;
    for (const char *const *name = scores; *name && !is_found; name++) {
        cJSON *result = NULL;
        cz_model_json_load(fs, dir, *name, &result, NULL);
        is_found = cz_json_size(cz_json_get(result, "step"), step);
        cJSON_Delete(result);
    }
    return is_found;
}

typedef struct described_model {
    bool exists;   /* The folder's model is meant to be that of one tag. */
    cz_label tag;  /* Empty for the newest. */
    bool is_guess; /* The Trainer's model is its best only with load_best_model_at_end. */
} described_model;

static described_model describe(const cz_fs *fs, const char *dir)
{
    size_t step = 0;
    if (find_scored_step(fs, dir, &step))
        return (described_model){.exists = true, .tag = cz_step_tag(step)};
    const bool has_scores = holds_any(fs, dir, scores);
    if (!has_scores && !cz_weights_in_folder(fs, dir))
        return (described_model){0};
    /* The model in one of the Trainer's checkpoints is that checkpoint's, whichever is the best. */
    if (cz_holds_file(fs, dir, CZ_TRAINER_STATE) && cz_holds_file(fs, dir, CZ_LATEST_NAME))
        return (described_model){.exists = true};
    const cz_best_tag best = cz_find_best_tag(fs, dir);
    if (best.step > 0)
        return (described_model){.exists = true, .tag = best.name, .is_guess = true};
    return (described_model){.exists = has_scores || holds_any(fs, dir, logs)};
}

typedef enum likeness {
    UNKNOWN, /* They have no tensor in common. */
    SAME,
    OTHER,
} likeness;

/* Compares the start of each tensor that trained with the folder's model. */
static cz_status compare_model(const cz_fs *fs, const char *dir, cz_table *weights, likeness *out,
                               cz_error *err)
{
    cz_table *model = NULL;
    cz_error unreadable;
    *out = UNKNOWN;
    if (!cz_weights_in_folder(fs, dir) || cz_weights_open(fs, dir, &model, &unreadable) != CZ_OK)
        return CZ_OK;
    cz_status status = CZ_OK;
    for (size_t i = 0; i < cz_table_n_entries(weights) && *out != OTHER && status == CZ_OK; i++) {
        const cz_entry *entry = cz_table_entry(weights, i);
        const cz_entry *twin = cz_table_find(model, entry->name, entry->role);
        if (!twin || entry->kind != CZ_KIND_TRAINABLE ||
            !cz_shape_equal(&entry->shape, &twin->shape))
            continue;
        bool alike = false;
        status = cz_begin_alike(weights, entry, model, twin, &alike, err);
        *out = alike ? SAME : OTHER;
    }
    cz_table_close(model);
    return status;
}

static cz_status check_tag(const char *dir, const char *tag, const cz_ckpt *ckpt, cz_error *err)
{
    char *described = NULL;
    cz_error absent;
    if (cz_find_tag(ckpt->fs, dir, *tag ? tag : NULL, &described, &absent) != CZ_OK)
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "the results in %s are of a model that has no checkpoint there; choose "
                       "another OUTPUT",
                       dir);
    cz_status status = CZ_OK;
    if (!cz_is_same_file(described, ckpt->dir))
        status = cz_fail(err, CZ_ERR_ARGUMENT,
                         "the model and the results in %s are those of %s, not of %s; give that as "
                         "CHECKPOINT, or choose another OUTPUT",
                         dir, described, ckpt->dir);
    free(described);
    return status;
}

static cz_status check_folder(const char *dir, const cz_ckpt *ckpt, cz_table *weights,
                              const cz_weights_options *options, cz_error *err)
{
    const described_model d = describe(ckpt->fs, dir);
    if (!d.exists)
        return CZ_OK;
    likeness model = UNKNOWN;
    if (d.is_guess)
        CZ_TRY(compare_model(ckpt->fs, dir, weights, &model, err));
    if (model == OTHER)
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "the model in %s is not that of %s, and the run's best is %s; choose "
                       "another OUTPUT, or the model's own step with --tag",
                       dir, ckpt->dir, d.tag.text);
    if (model == UNKNOWN)
        CZ_TRY(check_tag(dir, d.tag.text, ckpt, err));
    if (!options->exclude_frozen || !cz_weights_in_folder(ckpt->fs, dir))
        return CZ_OK;
    return cz_fail(err, CZ_ERR_ARGUMENT,
                   "the results in %s are of a whole model, which the output would replace with "
                   "its trained part; choose another OUTPUT",
                   dir);
}

cz_status cz_check_results(const char *output, const cz_ckpt *ckpt, cz_table *weights,
                           const cz_weights_options *options, cz_error *err)
{
    if (!cz_export_is_file(output))
        return check_folder(output, ckpt, weights, options, err);
    const char *const *name = cz_weights_file_names();
    while (*name && strcmp(*name, cz_base_name(output)) != 0)
        name++;
    if (!*name)
        return CZ_OK;
    char *dir = NULL;
    CZ_TRY(cz_parent_folder(output, &dir, err));
    const cz_status status = check_folder(dir, ckpt, weights, options, err);
    free(dir);
    return status;
}
