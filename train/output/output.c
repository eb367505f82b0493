#include "train/output/output.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ckpt/ckpt.h"
#include "ckpt/find.h"
#include "ckpt/formats/deepspeed/reader.h"
#include "ckpt/formats/native/prune.h"
#include "ckpt/formats/native/reader.h"
#include "ckpt/hf/lora/adapter.h"
#include "ckpt/hf/model_config.h"
#include "core/folders.h"
#include "core/json.h"
#include "core/memory.h"
#include "core/numbers.h"
#include "train/output/folder.h"
#include "train/output/tensorboard.h"

#define BOARD_FOLDER_NAME "runs"

/* A run keeps this file from its start to its claim. It has OVERWRITES_WORD if that is so, and the
 * save id of each tag that the run found. So the next run can tell whether it committed one. */
#define UNCLAIMED_NAME ".czero-unclaimed"
#define OVERWRITES_WORD "overwrites\n"
#define MAX_UNCLAIMED_NBYTES (64 * CZ_MIB)

/* A run that overwrites keeps the same file under this name from its claim to its model, however
 * often it is resumed. The other run's logs wait as long. */
#define OVERWRITTEN_NAME ".czero-overwritten"
#define OVERWRITTEN_SUFFIX ".overwritten"

static const char *const log_names[] = {CZ_METRICS_NAME, CZ_EVAL_METRICS_NAME};

/* cz_run_take_folder() has made sure that there is room. */
static cz_path path_of(const cz_output *output, const char *name)
{
    return cz_path_in(output->dir, name);
}

/* Something of value in the folder that training would replace, or NULL. */
static const char *find_valuable(const cz_output *output, const cz_names *checkpoints)
{
    static const char *const names[] = {CZ_MODEL_WEIGHTS_NAME, CZ_ADAPTER_WEIGHTS, "latest",
                                        CZ_MODEL_CONFIG_FILE, CZ_ADAPTER_CONFIG};
    for (size_t i = 0; i < CZ_LENGTH(names); i++) {
        if (cz_is_file(cz_system_fs(), path_of(output, names[i]).text))
            return names[i];
    }
    return checkpoints->count > 0 ? checkpoints->names[checkpoints->count - 1] : NULL;
}

/* `tags` are czero's. `checkpoints` also has DeepSpeed's and the Trainer's. */
static cz_status check_owner(cz_output *output, const cz_train_options *options,
                             const cz_ckpt *resumed, const cz_tags *tags,
                             const cz_names *checkpoints, cz_error *err)
{
    if (options->resume_from_checkpoint && !resumed && checkpoints->count > 0)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "%s holds checkpoints, but no file \"latest\" that names one; continue with "
                       "--resume_from_checkpoint %s/%s",
                       output->dir, output->dir,
                       tags->count > 0 ? tags->tags[0].name
                                       : checkpoints->names[checkpoints->count - 1]);
    /* A run that was resumed elsewhere keeps its id, but is another run from then on. */
    for (size_t i = 0; resumed && i < tags->count; i++)
        output->continues |= tags->tags[i].save_id == resumed->save_id;
    /* A tag that the user has kept may be all that is left of a run that was overwritten. */
    if (resumed && tags->count > 0 && tags->tags[0].run_id != resumed->run.run_id)
        output->continues = false;
    if (resumed && resumed->format == CZ_CKPT_DEEPSPEED)
        output->continues = cz_lies_in(resumed->dir, output->dir);
    const char *valuable = output->continues ? NULL : find_valuable(output, checkpoints);
    output->overwrites = valuable != NULL;
    output->has_overwritten = cz_holds_file(cz_system_fs(), output->dir, OVERWRITTEN_NAME);
    if (valuable && !options->overwrite_output_dir)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "%s already holds %s from another run; choose another --output_dir, %sor "
                       "replace that run with --overwrite_output_dir",
                       output->dir, valuable,
                       resumed || checkpoints->count == 0
                           ? ""
                           : "continue it with --resume_from_checkpoint auto, ");
    return CZ_OK;
}

/* What only has a tag's name is never replaced, so it would stop the run at a save. */
static cz_status check_tag_names(const cz_output *output, uint64_t n_steps_done, cz_error *err)
{
    static const char prefix[] = "global_step";
    const cz_fs *fs = cz_system_fs();
    cz_names names = {0};
    cz_status status = cz_list_folder(fs, output->dir, &names, err);
    for (size_t i = 0; i < names.count && status == CZ_OK; i++) {
        const char *name = names.names[i];
        if (strncmp(name, prefix, strlen(prefix)) != 0)
            continue;
        const char *step = name + strlen(prefix);
        if (step[0] && step[strspn(step, "0123456789")] == '\0' &&
            strtoull(step, NULL, 10) > n_steps_done)
            status = cz_tag_check_free(fs, output->dir, name, err);
    }
    cz_names_clear(&names);
    return status;
}

cz_status cz_output_check(cz_output *output, const cz_train_options *options,
                          const cz_ckpt *resumed, cz_error *err)
{
    const cz_fs *fs = cz_system_fs();
    if (!options->do_train)
        return CZ_OK;
    if (cz_native_is_tag(fs, output->dir) || cz_deepspeed_is_tag(fs, output->dir))
        return cz_fail(err, CZ_ERR_CONFIG,
                       "--output_dir %s is the folder of one tag; choose the folder of the run, or "
                       "a new one",
                       output->dir);
    CZ_TRY(check_tag_names(output, resumed ? cz_ckpt_step(resumed) : 0, err));

    cz_tags tags;
    cz_names checkpoints = {0};
    cz_status status = cz_tags_list(fs, output->dir, &tags, err);
    if (status == CZ_OK)
        status = cz_list_tags(fs, output->dir, &checkpoints, err);
    if (status == CZ_OK)
        status = check_owner(output, options, resumed, &tags, &checkpoints, err);
    cz_names_clear(&checkpoints);
    cz_tags_clear(&tags);
    return status;
}

static cz_label id_line(const cz_tag *tag)
{
    cz_label line;
    snprintf(line.text, sizeof line.text, "%016" PRIx64 "\n", tag->save_id);
    return line;
}

static cz_status mark_unclaimed(const cz_output *output, cz_error *err)
{
    const cz_fs *fs = cz_system_fs();
    cz_string text = {0};
    cz_tags tags;
    cz_status status;

    CZ_TRY_CLEANUP(cz_tags_list(fs, output->dir, &tags, err));
    CZ_TRY_CLEANUP(cz_string_format(&text, err, "%s", output->overwrites ? OVERWRITES_WORD : "\n"));
    for (size_t i = 0; i < tags.count; i++)
        CZ_TRY_CLEANUP(cz_string_format(&text, err, "%s", id_line(&tags.tags[i]).text));
    status = cz_write_bytes(fs, path_of(output, UNCLAIMED_NAME).text, text.data, text.length, err);

cleanup:
    free(text.data);
    cz_tags_clear(&tags);
    return status;
}

static cz_path log_path(const cz_output *output, size_t index, const char *suffix)
{
    cz_path result;
    snprintf(result.text, sizeof result.text, "%s/%s%s", output->dir, log_names[index], suffix);
    return result;
}

/* Gives the logs that were set aside another suffix, or with NULL removes them. */
static cz_status move_previous_logs(const cz_output *output, const char *suffix, cz_error *err)
{
    const cz_fs *fs = cz_system_fs();
    for (size_t i = 0; i < CZ_LENGTH(log_names); i++) {
        const cz_path previous = log_path(output, i, CZ_METRICS_LOG_PREVIOUS);
        if (!suffix)
            CZ_TRY(cz_remove_tree(fs, previous.text, err));
        else if (cz_is_file(fs, previous.text))
            CZ_TRY(cz_rename(fs, previous.text, log_path(output, i, suffix).text, err));
    }
    return cz_sync_folder(fs, output->dir, err);
}

/* The logs that were set aside go first, since a later run would put them back. */
static cz_status finish_claim(const cz_output *output, bool overwrites, cz_error *err)
{
    const cz_fs *fs = cz_system_fs();
    const cz_path mark = path_of(output, UNCLAIMED_NAME);
    CZ_TRY(move_previous_logs(output, overwrites ? OVERWRITTEN_SUFFIX : NULL, err));
    return overwrites ? cz_rename(fs, mark.text, path_of(output, OVERWRITTEN_NAME).text, err)
                      : cz_remove_tree(fs, mark.text, err);
}

/* A tag gets its name only when it is whole, so `latest` may follow even if its run never did. */
static cz_status claim_for_the_dead(const cz_output *output, const char *mark, const char *newest,
                                    cz_error *err)
{
    const cz_fs *fs = cz_system_fs();
    CZ_TRY(cz_write_bytes(fs, path_of(output, CZ_LATEST_NAME).text, newest, strlen(newest), err));
    return finish_claim(output, cz_starts_with(mark, OVERWRITES_WORD), err);
}

/* A run that committed nothing has not overwritten the other, whose logs come back. */
static cz_status withdraw(const cz_output *output, const char *mark, cz_error *err)
{
    if (cz_starts_with(mark, OVERWRITES_WORD))
        CZ_TRY(move_previous_logs(output, "", err));
    return cz_remove_tree(cz_system_fs(), path_of(output, UNCLAIMED_NAME).text, err);
}

/* Reads the mark of that name and the folder's tags. Without the mark, both stay empty. */
static cz_status read_mark(const cz_output *output, const char *name, cz_string *mark,
                           cz_tags *tags, cz_error *err)
{
    const cz_fs *fs = cz_system_fs();
    if (!cz_holds_file(fs, output->dir, name))
        return CZ_OK;
    CZ_TRY(cz_read_bytes(fs, path_of(output, name).text, MAX_UNCLAIMED_NBYTES, mark, err));
    return cz_tags_list(fs, output->dir, tags, err);
}

static bool has_new_tag(const char *mark, const cz_tags *tags)
{
    return tags->count > 0 && !strstr(mark, id_line(&tags->tags[0]).text);
}

static cz_status settle_unclaimed(const cz_output *output, cz_error *err)
{
    cz_string mark = {0};
    cz_tags tags = {0};
    cz_status status = read_mark(output, UNCLAIMED_NAME, &mark, &tags, err);
    if (status == CZ_OK && mark.data)
        status = has_new_tag(mark.data, &tags)
                     ? claim_for_the_dead(output, mark.data, tags.tags[0].name, err)
                     : withdraw(output, mark.data, err);
    cz_tags_clear(&tags);
    free(mark.data);
    return status;
}

/* A user who has removed the newer run's tags has gone back to the one that it overwrote. */
static cz_status settle_overwritten(const cz_output *output, cz_error *err)
{
    cz_string mark = {0};
    cz_tags tags = {0};
    cz_status status = read_mark(output, OVERWRITTEN_NAME, &mark, &tags, err);
    if (status == CZ_OK && mark.data && !has_new_tag(mark.data, &tags))
        status = cz_remove_tree(cz_system_fs(), path_of(output, OVERWRITTEN_NAME).text, err);
    cz_tags_clear(&tags);
    free(mark.data);
    return status;
}

cz_status cz_output_recover(const cz_output *output, cz_error *err)
{
    CZ_TRY(settle_unclaimed(output, err));
    return settle_overwritten(output, err);
}

static cz_status open_board(cz_output *output, const char *dir, uint64_t first_step, cz_error *err)
{
    const cz_path usual = path_of(output, BOARD_FOLDER_NAME);
    return cz_board_open(dir ? dir : usual.text, first_step, &output->board, err);
}

cz_status cz_output_open(cz_output *output, const cz_train_options *options,
                         const cz_settings *settings, uint64_t n_steps, bool is_finished,
                         cz_error *err)
{
    output->settings = settings;
    /* A run that only evaluates adds to what is there. */
    uint64_t first_step = CZ_METRICS_LOG_KEEP_ALL;
    if (options->do_train) {
        cz_remove_drafts(cz_system_fs(), output->dir);
        cz_tags_sweep(cz_system_fs(), output->dir);
        CZ_TRY(mark_unclaimed(output, err));
        first_step = output->continues ? n_steps + 1 : 0;
        CZ_TRY(
            cz_metrics_log_open(&output->metrics, output->dir, CZ_METRICS_NAME, first_step, err));
        if (cz_reports_to_tensorboard(options))
            CZ_TRY(open_board(output, options->logging_dir, first_step, err));
        if (output->continues && is_finished && options->do_eval)
            first_step = n_steps;
    }
    return cz_metrics_log_open(&output->eval_metrics, output->dir, CZ_EVAL_METRICS_NAME, first_step,
                               err);
}

cz_status cz_output_sync(const cz_output *output, cz_error *err)
{
    CZ_TRY(cz_metrics_log_sync(&output->metrics, err));
    return cz_metrics_log_sync(&output->eval_metrics, err);
}

cz_status cz_output_close(cz_output *output, cz_error *err)
{
    const cz_status board_status = cz_board_close(output->board, err);
    output->board = NULL;
    free(output->history);
    output->history = NULL;
    cz_status status = cz_metrics_log_close(&output->metrics, err);
    status = status != CZ_OK ? status : board_status;
    const cz_status eval_status = cz_metrics_log_close(&output->eval_metrics, err);
    return eval_status != CZ_OK ? eval_status : status;
}

static cz_status remove_listed_run(const cz_output *output, const char *mark, const cz_tags *tags,
                                   cz_error *err)
{
    const cz_fs *fs = cz_system_fs();
    if (!has_new_tag(mark, tags))
        CZ_TRY(cz_remove_tree(fs, path_of(output, CZ_LATEST_NAME).text, err));
    for (size_t i = 0; i < CZ_LENGTH(log_names); i++)
        CZ_TRY(cz_remove_tree(fs, log_path(output, i, OVERWRITTEN_SUFFIX).text, err));
    for (size_t i = 0; i < tags->count; i++) {
        if (strstr(mark, id_line(&tags->tags[i]).text))
            CZ_TRY(cz_tag_vacate(fs, output->dir, tags, &tags->tags[i], err));
    }
    return cz_remove_tree(fs, path_of(output, OVERWRITTEN_NAME).text, err);
}

static cz_status remove_overwritten_run(const cz_output *output, cz_error *err)
{
    cz_string mark = {0};
    cz_tags tags = {0};
    cz_status status = read_mark(output, OVERWRITTEN_NAME, &mark, &tags, err);
    if (status == CZ_OK && mark.data)
        status = remove_listed_run(output, mark.data, &tags, err);
    cz_tags_clear(&tags);
    free(mark.data);
    return status;
}

static cz_status write_resolved_config(const cz_output *output, cz_error *err)
{
    char *json = NULL;
    CZ_TRY(cz_settings_to_json(output->settings, &json, err));
    const cz_status status = cz_write_bytes(
        cz_system_fs(), path_of(output, CZ_RESOLVED_CONFIG_NAME).text, json, strlen(json), err);
    free(json);
    return status;
}

static cz_status claim(cz_output *output, cz_error *err)
{
    output->is_claimed = true;
    CZ_TRY(write_resolved_config(output, err));
    CZ_TRY(cz_output_sync(output, err));
    return finish_claim(output, output->overwrites, err);
}

cz_status cz_output_claim(cz_output *output, const char *tag, cz_error *err)
{
    if (!output->is_claimed)
        CZ_TRY(claim(output, err));
    return tag ? CZ_OK : remove_overwritten_run(output, err);
}

cz_status cz_output_metrics(cz_output *output, const char *line, cz_error *err)
{
    CZ_TRY(cz_metrics_log_append(&output->metrics, line, err));
    return cz_board_add(output->board, "train", line, err);
}

cz_status cz_output_evaluation(cz_output *output, const char *line, cz_error *err)
{
    CZ_TRY(cz_metrics_log_append(&output->eval_metrics, line, err));
    return cz_board_add(output->board, "eval", line, err);
}

cz_status cz_output_picture(cz_output *output, const cz_picture_caption *caption, cz_error *err)
{
    if (!output->is_claimed || !output->metrics.file)
        return CZ_OK;
    if (!output->history)
        CZ_TRY(CZ_NEW(output->history, 1, err));
    CZ_TRY(
        cz_history_update(output->history, output->metrics.path, output->eval_metrics.path, err));
    cz_string svg = {0};
    cz_status status = cz_picture_draw(output->history, caption, &svg, err);
    if (status == CZ_OK)
        status = cz_output_result(output, CZ_PICTURE_NAME, svg.data, err);
    free(svg.data);
    return status;
}

cz_moment cz_output_read_result(const char *dir, const char *name)
{
    cJSON *result = NULL;
    cz_moment moment = {0};
    cz_json_load(cz_system_fs(), cz_path_in(dir, name).text, CZ_MAX_CONFIG_NBYTES, &result, NULL);
    moment.is_known = cz_json_size(cz_json_get(result, "step"), &moment.step);
    const cJSON *epoch = cz_json_get(result, "epoch");
    moment.epoch = cJSON_IsNumber(epoch) ? epoch->valuedouble : 0;
    cJSON_Delete(result);
    return moment;
}

static cz_status drop_result(const cz_output *output, const char *name, uint64_t kept_step,
                             const char *companion, cz_error *err)
{
    const cz_moment moment = cz_output_read_result(output->dir, name);
    if (!moment.is_known || moment.step == kept_step)
        return CZ_OK;
    if (companion)
        CZ_TRY(cz_remove_tree(cz_system_fs(), path_of(output, companion).text, err));
    return cz_remove_tree(cz_system_fs(), path_of(output, name).text, err);
}

cz_status cz_output_drop_results(const cz_output *output, uint64_t kept_step, cz_error *err)
{
    CZ_TRY(drop_result(output, CZ_EVAL_RESULTS_NAME, kept_step, NULL, err));
    return drop_result(output, CZ_PREDICT_RESULTS_NAME, kept_step, CZ_PREDICTIONS_NAME, err);
}

cz_status cz_output_result(const cz_output *output, const char *name, const char *line,
                           cz_error *err)
{
    return cz_write_bytes(cz_system_fs(), path_of(output, name).text, line, strlen(line), err);
}
