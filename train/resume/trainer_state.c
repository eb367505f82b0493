#include "train/resume/trainer_state.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ckpt/ckpt.h"
#include "ckpt/formats/torch/file.h"
#include "core/dtype.h"
#include "core/json.h"
#include "core/numbers.h"
#include "train/resume/resumed_args.h"

#define TRAINER_STATE_NAME "trainer_state.json"
#define SCHEDULER_NAME "scheduler.pt"
#define MAX_TRAINER_STATE_NBYTES (256 * CZ_MIB)
#define MAX_EPOCHS 1e15
#define MAX_BATCH_ROWS 1000000000

void cz_trainer_state_clear(cz_trainer_state *state)
{
    cJSON_Delete(state->saved_choices);
    free(state->best_dir.data);
    free(state->choices.data);
    free(state->resumed_args.data);
    *state = (cz_trainer_state){0};
}

static cz_status append_best(const cz_trainer_state *state, cz_string *json, cz_error *err)
{
    const cz_best *best = &state->best;
    if (best->step == 0)
        return CZ_OK;
    CZ_TRY(cz_string_format(json, err,
                            ", \"best\": {\"step\": %" PRIu64 ", \"epoch\": %s, \"value\": \"%s\", "
                            "\"data\": \"%016" PRIx64 "\", \"metric\": ",
                            best->step, cz_double_text(best->epoch).text,
                            cz_double_text(best->value).text, best->data));
    CZ_TRY(cz_json_quote(json, best->metric.text, err));
    if (state->best_dir.length > 0) {
        CZ_TRY(cz_string_format(json, err, ", \"dir\": "));
        CZ_TRY(cz_json_quote(json, state->best_dir.data, err));
    }
    return cz_string_format(json, err, "}");
}

static uint64_t read_hash(const cJSON *json, const char *key)
{
    const char *text = cJSON_GetStringValue(cz_json_get(json, key));
    return text ? strtoull(text, NULL, 16) : 0;
}

static void read_best(const cJSON *json, cz_best *out)
{
    const char *value = cJSON_GetStringValue(cz_json_get(json, "value"));
    const char *metric = cJSON_GetStringValue(cz_json_get(json, "metric"));
    const double epoch = cJSON_GetNumberValue(cz_json_get(json, "epoch"));
    size_t step = 0;
    if (!value || !metric || !isfinite(epoch) || !cz_json_size(cz_json_get(json, "step"), &step))
        return;
    *out = (cz_best){step, epoch, .value = strtod(value, NULL), .data = read_hash(json, "data")};
    snprintf(out->metric.text, sizeof out->metric.text, "%s", metric);
}

static cz_status append_progress(const cz_trainer_state *state, cz_string *json, cz_error *err)
{
    return cz_string_format(json, err,
                            ", \"base\": \"%016" PRIx64 "\", \"nominal_rows\": %zu, "
                            "\"nominal_epoch_steps\": %zu, \"nominal_steps\": %zu, "
                            "\"is_nominal\": %s",
                            state->base, state->nominal_rows, state->nominal_epoch_steps,
                            state->n_nominal_steps, state->is_nominal ? "true" : "false");
}

/* A tag without these keys is of a run that counted every step as one. */
static void read_progress(const cz_ckpt *ckpt, const cJSON *json, cz_trainer_state *out)
{
    out->base = read_hash(json, "base");
    if (!cz_json_size(cz_json_get(json, "nominal_rows"), &out->nominal_rows))
        cz_json_size(cz_json_get(ckpt->config, "train_batch_size"), &out->nominal_rows);
    cz_json_size(cz_json_get(json, "nominal_epoch_steps"), &out->nominal_epoch_steps);
    if (!cz_json_size(cz_json_get(json, "nominal_steps"), &out->n_nominal_steps))
        out->n_nominal_steps = ckpt->run.n_steps;
    out->is_nominal = cJSON_IsTrue(cz_json_get(json, "is_nominal"));
}

/* The hashes and the loss are strings, since a JSON number holds neither 64 bits nor a NaN. */
cz_status cz_trainer_state_to_json(const cz_trainer_state *state, char **out, cz_error *err)
{
    cz_string json = {0};
    cz_status status = cz_string_format(
        &json, err,
        "{\"epoch\": %zu, \"rows_done\": %zu, \"data_order\": \"%016" PRIx64 "\", "
        "\"loss_sum\": \"%s\", \"losses\": %zu, \"source_dtype\": \"%s\", \"heritage\": ",
        state->epoch, state->n_rows_done, state->data_order, cz_double_text(state->loss_sum).text,
        state->n_losses, cz_dtype_name(state->source_dtype));
    if (status == CZ_OK)
        status =
            cz_json_quote(&json, state->resumed_args.data ? state->resumed_args.data : "", err);
    if (status == CZ_OK)
        status = append_progress(state, &json, err);
    if (status == CZ_OK)
        status = append_best(state, &json, err);
    if (status == CZ_OK)
        status = cz_string_format(&json, err, ", \"choices\": %s}", state->choices.data);
    *out = json.data;
    return status;
}

static bool read_fields(const cJSON *json, cz_trainer_state *out)
{
    const char *data_order = cJSON_GetStringValue(cz_json_get(json, "data_order"));
    const char *loss_sum = cJSON_GetStringValue(cz_json_get(json, "loss_sum"));
    const char *source_dtype = cJSON_GetStringValue(cz_json_get(json, "source_dtype"));
    if (!data_order || !loss_sum || !source_dtype)
        return false;
    out->data_order = strtoull(data_order, NULL, 16);
    out->loss_sum = strtod(loss_sum, NULL);
    read_best(cz_json_get(json, "best"), &out->best);
    return cz_json_size(cz_json_get(json, "epoch"), &out->epoch) &&
           cz_json_size(cz_json_get(json, "rows_done"), &out->n_rows_done) &&
           cz_json_size(cz_json_get(json, "losses"), &out->n_losses) &&
           cz_dtype_from_name(source_dtype, &out->source_dtype) &&
           cz_dtype_is_float(out->source_dtype);
}

static cz_status read_own(const cz_ckpt *ckpt, cz_trainer_state *out, cz_error *err)
{
    const char *text = cz_ckpt_user_state(ckpt);
    cJSON *json = NULL;
    cz_json_parse(text, strlen(text), "", 1, &json, NULL);
    const char *resumed_args = cJSON_GetStringValue(cz_json_get(json, "heritage"));
    out->saved_choices = cJSON_DetachItemFromObjectCaseSensitive(json, "choices");
    read_progress(ckpt, json, out);
    cz_status status;
    if (resumed_args && read_fields(json, out))
        status = cz_string_format(&out->resumed_args, err, "%s", resumed_args);
    else
        status =
            cz_fail(err, CZ_ERR_FORMAT,
                    "%s was not saved by zero_train, so it has no position in the data; export "
                    "its weights with zero_to_fp32, and start a new run from those",
                    ckpt->dir);
    const char *best_dir = cJSON_GetStringValue(cz_json_get(cz_json_get(json, "best"), "dir"));
    if (status == CZ_OK && best_dir)
        status = cz_string_format(&out->best_dir, err, "%s", best_dir);
    cJSON_Delete(json);
    return status;
}

/* The Trainer saves this file for a schedule that it steps itself, whatever DeepSpeed has counted.
 */
static cz_status read_schedule_position(cz_ckpt *ckpt, cz_error *err)
{
    if (!cz_holds_file(ckpt->fs, ckpt->files_dir, SCHEDULER_NAME))
        return CZ_OK;
    char *path = NULL;
    cz_torch_file *file = NULL;
    size_t n_updates = 0;
    CZ_TRY(cz_join(ckpt->files_dir, SCHEDULER_NAME, &path, err));
    const cz_status status = cz_torch_open(ckpt->fs, path, &file, err);
    if (status == CZ_OK &&
        cz_value_size(cz_value_get(cz_torch_root(file), "last_epoch"), &n_updates))
        ckpt->run.n_updates = n_updates;
    cz_torch_close(file);
    free(path);
    return status;
}

static cz_status read_trainer_state(const cJSON *state, const char *path, cz_ckpt *ckpt,
                                    cz_trainer_state *out, cz_error *err)
{
    size_t n_steps = 0;
    if (!cz_json_size(cz_json_get(state, "global_step"), &n_steps))
        return cz_fail(err, CZ_ERR_FORMAT, "%s has no global_step" CZ_RESTORE_HINT, path);
    CZ_TRY(read_schedule_position(ckpt, err));
    /* DeepSpeed counts on its own, and falls behind where an epoch ends in a short step. */
    cz_run_state *run = &ckpt->run;
    run->n_steps = n_steps;
    run->n_skipped = cz_min(run->n_skipped, n_steps);
    run->n_updates = cz_min(run->n_updates, n_steps);

    out->has_foreign_best = cJSON_IsString(cz_json_get(state, "best_model_checkpoint"));
    size_t n_batches = 0;
    size_t n_accumulated = 0;
    CZ_TRY(cz_resumed_args_from_trainer(ckpt->files_dir, state, &out->resumed_args, err));
    CZ_TRY(cz_resumed_args_batch(out->resumed_args.data, ckpt->n_ranks, &n_batches, &n_accumulated,
                                 err));
    const double n_epochs = cJSON_GetNumberValue(cz_json_get(state, "epoch"));
    size_t batch_rows = 0;
    if (n_epochs >= 0 && n_epochs <= MAX_EPOCHS &&
        cz_json_size(cz_json_get(state, "train_batch_size"), &batch_rows)) {
        out->n_foreign_epochs = n_epochs;
        out->foreign_batch_rows = cz_min(batch_rows, MAX_BATCH_ROWS) * n_batches;
        out->nominal_rows = out->foreign_batch_rows * cz_min(n_accumulated, MAX_BATCH_ROWS);
    }
    return CZ_OK;
}

static cz_status read_foreign(cz_ckpt *ckpt, cz_trainer_state *out, cz_error *err)
{
    char *path = NULL;
    cJSON *state = NULL;
    cz_status status;

    out->is_foreign = true;
    if (!cz_holds_file(ckpt->fs, ckpt->files_dir, TRAINER_STATE_NAME))
        return CZ_OK;
    CZ_TRY(cz_join(ckpt->files_dir, TRAINER_STATE_NAME, &path, err));
    CZ_TRY_CLEANUP(cz_json_load_masked(ckpt->fs, path, MAX_TRAINER_STATE_NBYTES, &state, err));
    status = read_trainer_state(state, path, ckpt, out, err);

cleanup:
    cJSON_Delete(state);
    free(path);
    return status;
}

cz_status cz_trainer_state_from_ckpt(cz_ckpt *ckpt, cz_trainer_state *out, cz_error *err)
{
    return ckpt->format == CZ_CKPT_NATIVE ? read_own(ckpt, out, err) : read_foreign(ckpt, out, err);
}

void cz_trainer_state_settle(cz_trainer_state *state, uint64_t n_steps, size_t n_rows,
                             size_t step_rows)
{
    state->n_nominal_steps = n_steps;
    const size_t batch_rows = state->foreign_batch_rows ? state->foreign_batch_rows : step_rows;
    const size_t batches_per_epoch = cz_divide_up(n_rows, batch_rows);
    size_t n_batches = n_steps % batches_per_epoch;
    state->epoch = n_steps / batches_per_epoch;
    if (state->foreign_batch_rows) {
        double whole = 0;
        const double part = modf(state->n_foreign_epochs, &whole);
        n_batches = (size_t)round(part * (double)batches_per_epoch);
        state->epoch = (size_t)whole + n_batches / batches_per_epoch;
    }
    state->n_rows_done = n_batches % batches_per_epoch * batch_rows;
}
