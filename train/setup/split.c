#include "train/setup/split.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "ckpt/hf/lora/adapter.h"
#include "core/memory.h"

#define N_BISECTIONS 64
#define MAX_LAYER_DIGITS 9

void cz_split_apply(const cz_split *split, size_t stage, cz_model *model)
{
    const size_t n_units = cz_head_unit(model->config) + 1;
    model->n_earlier_units = split->first_units[stage];
    model->n_later_units = stage < split->n_cuts ? n_units - split->first_units[stage + 1] : 0;
}

/* Whether a module of the name, or a run of them, is called `word`. */
static bool has_module(const char *name, const char *word)
{
    const size_t length = strlen(word);
    for (const char *found = strstr(name, word); found; found = strstr(found + 1, word)) {
        if ((found == name || found[-1] == '.') && (found[length] == '.' || !found[length]))
            return true;
    }
    return false;
}

/* The first unit that the word names, or SIZE_MAX. */
static size_t find_unit(const cz_model *model, const char *word)
{
    const size_t head_unit = cz_head_unit(model->config);
    const size_t n_digits = strspn(word, "0123456789");
    if (strcmp(word, "head") == 0)
        return head_unit;
    if (!word[n_digits]) {
        const size_t layer = n_digits <= MAX_LAYER_DIGITS ? strtoul(word, NULL, 10) : SIZE_MAX;
        return layer < model->config->n_blocks ? layer + 1 : SIZE_MAX;
    }
    size_t unit = SIZE_MAX;
    for (size_t i = 0; i < model->tensors->count; i++) {
        const cz_model_tensor *tensor = &model->tensors->items[i];
        if (has_module(cz_adapter_unwrap(tensor->name).text, word))
            unit = cz_min(unit, i == CZ_TOKEN_EMBEDDING ? 0 : tensor->unit);
        if (tensor->tied_name && has_module(tensor->tied_name, word))
            unit = cz_min(unit, head_unit);
    }
    return unit;
}

static cz_status follow_names(const cz_model *model, const char *const *names, cz_split *split,
                              cz_error *err)
{
    cz_words words = {.values = names};
    for (size_t stage = 1; stage <= split->n_cuts && cz_words_next(&words); stage++) {
        const cz_name word = cz_name_of("%.*s", (int)words.length, words.text);
        const size_t unit = find_unit(model, word.text);
        if (unit == SIZE_MAX)
            return cz_fail(err, CZ_ERR_CONFIG,
                           "--pipeline_split '%s' names no layer; give a number from 0 to %zu, a "
                           "name such as %s.%zu, or head",
                           word.text, model->config->n_blocks - 1, model->config->family->blocks,
                           model->config->n_blocks - 1);
        if (unit <= split->first_units[stage - 1])
            return cz_fail(err, CZ_ERR_CONFIG,
                           "--pipeline_split '%s' would leave the stage before it empty; name "
                           "where each stage after the first starts, in the model's order",
                           word.text);
        split->first_units[stage] = unit;
    }
    return CZ_OK;
}

/* Fills the pipeline from its end, so that the first stages, which hold the most activations, get
 * the least work.
 * Returns whether none has more work than the limit. */
static bool fill_stages(const double *work, size_t n_units, double limit, cz_split *split)
{
    size_t unit = n_units;
    bool fits = true;
    for (size_t stage = split->n_cuts + 1; stage-- > 0;) {
        double total = work[--unit];
        while (unit > stage && (stage == 0 || total + work[unit - 1] <= limit))
            total += work[--unit];
        split->first_units[stage] = unit;
        fits &= total <= limit;
    }
    return fits;
}

static void balance(const double *work, size_t n_units, cz_split *split)
{
    double too_low = 0;
    double enough = 2; /* The work adds up to 1. */
    for (int i = 0; i < N_BISECTIONS; i++) {
        const double limit = (too_low + enough) / 2;
        *(fill_stages(work, n_units, limit, split) ? &enough : &too_low) = limit;
    }
    fill_stages(work, n_units, enough, split);
}

/* Leaves each unit's fraction of the work in `work`. */
static void weigh_units(const cz_model *model, const cz_train_options *options, size_t row_length,
                        double *work)
{
    const size_t n_units = cz_head_unit(model->config) + 1;
    const double predicted =
        cz_task_predicts_masked_tokens(model->config->task) ? options->mlm_probability : 1;
    double total = 0;
    for (size_t unit = 0; unit < n_units; unit++)
        total += work[unit] = cz_model_work(model, unit, row_length, predicted);
    for (size_t unit = 0; unit < n_units; unit++)
        work[unit] /= total;
}

static bool ever_trains(const cz_freezing *freezing, size_t tensor)
{
    for (size_t phase = 0; phase < freezing->n_phases; phase++) {
        if (!cz_frozen_in(freezing, phase)[tensor])
            return true;
    }
    return false;
}

cz_status cz_split_make(const cz_train_options *options, const cz_model_config *config,
                        const cz_model_tensors *tensors, const cz_freezing *freezing,
                        size_t row_length, cz_split *out, cz_error *err)
{
    const size_t n_units = cz_head_unit(config) + 1;
    const size_t n_stages = options->pipeline_stages;
    *out = (cz_split){0};
    if (n_stages <= 1)
        return CZ_OK;
    if (n_stages > cz_min(n_units, CZ_MAX_PIPELINE_STAGES))
        return cz_fail(err, CZ_ERR_CONFIG,
                       "%zu pipeline stages are too many for the embedding, %zu layer%s and the "
                       "head; use at most %zu",
                       n_stages, config->n_blocks, config->n_blocks == 1 ? "" : "s",
                       cz_min(n_units, CZ_MAX_PIPELINE_STAGES));

    cz_model_tensors weighed = {.count = tensors->count, .graphs = tensors->graphs};
    const cz_model model = {config, &weighed, .checkpointing = options->gradient_checkpointing};
    double *work = NULL;
    cz_status status;
    CZ_TRY(CZ_NEW(work, n_units, err));
    CZ_TRY_CLEANUP(CZ_NEW(weighed.items, weighed.count, err));
    for (size_t i = 0; i < weighed.count; i++) {
        weighed.items[i] = tensors->items[i];
        weighed.items[i].frozen = !options->do_train || !ever_trains(freezing, i);
    }
    weigh_units(&model, options, row_length, work);
    out->n_cuts = n_stages - 1;
    balance(work, n_units, out);
    CZ_TRY_CLEANUP(follow_names(&model, options->pipeline_split, out, err));
    for (size_t unit = 0, stage = 0; unit < n_units; unit++) {
        stage += stage < out->n_cuts && unit == out->first_units[stage + 1];
        out->work[stage] += work[unit];
    }

cleanup:
    free(weighed.items);
    free(work);
    return status;
}

/* The first micro-batch takes the time of the whole pipeline, and each other one that of the
 * slowest. */
double cz_split_idle_share(const cz_split *split, size_t n_micro_batches)
{
    double slowest = 0;
    for (size_t stage = 0; stage <= split->n_cuts; stage++)
        slowest = fmax(slowest, split->work[stage]);
    const double count = (double)n_micro_batches;
    const double rank_time = (double)(split->n_cuts + 1) * (1 + (count - 1) * slowest);
    return split->n_cuts > 0 ? 1 - count / rank_time : 0;
}

static cz_label unit_text(const cz_model_config *config, size_t unit)
{
    cz_label label = {"embedding"};
    if (unit == cz_head_unit(config))
        label = (cz_label){"head"};
    else if (unit > 0)
        snprintf(label.text, sizeof label.text, "layer %zu", unit - 1);
    return label;
}

cz_label cz_split_stage_text(const cz_split *split, const cz_model_config *config, size_t stage)
{
    cz_model model = {.config = config};
    cz_split_apply(split, stage, &model);
    const size_t last = cz_end_unit(&model) - 1;
    const cz_label first = unit_text(config, model.n_earlier_units);
    cz_label label = first;
    if (last > model.n_earlier_units)
        snprintf(label.text, sizeof label.text, "%.12s to %.12s", first.text,
                 unit_text(config, last).text);
    return label;
}
