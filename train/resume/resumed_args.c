#include "train/resume/resumed_args.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "ckpt/formats/torch/file.h"
#include "core/numbers.h"
#include "train/args/flags.h"
#include "zero/config/keys.h"
#include "zero/config/rules.h"

#define ARGUMENTS_NAME "training_args.bin"
#define MAX_VALUE 1e15
#define MAX_KEYWORDS 64 /* More than any schedule takes, so cutting a list hides no error. */

static bool is_sane(double number)
{
    return number >= 0 && number <= MAX_VALUE;
}

/* An enum of Python's is pickled as a call of its class. */
static const char *enum_text(const cz_value *value)
{
    const char *text = cz_value_text(value);
    return text ? text : cz_value_text(cz_value_item(cz_value_arguments(value), 0));
}

static cz_status append_text(const char *key, const char *text, cz_string *json, cz_error *err)
{
    if (!text)
        return CZ_OK;
    CZ_TRY(cz_string_format(json, err, ", \"%s\": ", key));
    return cz_json_quote(json, text, err);
}

static cz_status append_keyword(const cz_value *keywords, size_t index, cz_string *json,
                                cz_error *err)
{
    const char *name = cz_value_text(cz_value_key(keywords, index));
    const cz_value *value = cz_value_item(keywords, index);
    double number = 0;
    CZ_TRY(cz_string_format(json, err, "%s", index == 0 ? "{" : ", "));
    CZ_TRY(cz_json_quote(json, name ? name : "?", err));
    CZ_TRY(cz_string_format(json, err, ": "));
    if (cz_value_number(value, &number) && isfinite(number))
        return cz_string_format(json, err, "%s", cz_double_text(number).text);
    if (cz_value_type_of(value) == CZ_VALUE_NONE)
        return cz_string_format(json, err, "null");
    /* A value of any other type becomes "?", which is refused where the keyword is used. */
    return cz_json_quote(json, cz_value_text(value) ? cz_value_text(value) : "?", err);
}

/* The keywords are kept as text, in the form that --lr_scheduler_kwargs takes. */
static cz_status append_keywords(const cz_value *keywords, cz_string *json, cz_error *err)
{
    const size_t n_keywords = cz_min(cz_value_count(keywords), MAX_KEYWORDS);
    if (n_keywords == 0)
        return append_text("lr_scheduler_kwargs", cz_value_text(keywords), json, err);
    cz_string text = {0};
    cz_status status;
    for (size_t i = 0; i < n_keywords; i++)
        CZ_TRY_CLEANUP(append_keyword(keywords, i, &text, err));
    CZ_TRY_CLEANUP(cz_string_format(&text, err, "}"));
    status = append_text("lr_scheduler_kwargs", text.data, json, err);

cleanup:
    free(text.data);
    return status;
}

/* The type in the scheduler block of the run's DeepSpeed config, or NULL. */
static const char *find_deepspeed_schedule(const cz_value *arguments)
{
    const cz_value *config = cz_value_get(cz_value_get(arguments, "hf_deepspeed_config"), "config");
    return cz_value_text(cz_value_get(cz_value_get(config, "scheduler"), "type"));
}

static cz_status append_arguments(const cz_value *arguments, cz_string *json, cz_error *err)
{
    for (size_t i = 0; i < cz_train_command.n_flags; i++) {
        if (!cz_train_command.flags[i].inherited)
            continue;
        const char *name = cz_train_command.flags[i].name;
        double number = 0;
        if (cz_value_number(cz_value_get(arguments, name), &number) && is_sane(number))
            CZ_TRY(cz_string_format(json, err, ", \"%s\": %s", name, cz_double_text(number).text));
    }
    const cz_value *accelerator = cz_value_get(arguments, "accelerator_config");
    double splits = 0;
    if (cz_value_number(cz_value_get(accelerator, "split_batches"), &splits) && splits != 0)
        CZ_TRY(cz_string_format(json, err, ", \"split_batches\": true"));
    const char *deepspeed_schedule = find_deepspeed_schedule(arguments);
    if (deepspeed_schedule)
        return append_text("deepspeed_schedule", deepspeed_schedule, json, err);
    CZ_TRY(append_keywords(cz_value_get(arguments, "lr_scheduler_kwargs"), json, err));
    return append_text("lr_scheduler_type", enum_text(cz_value_get(arguments, "lr_scheduler_type")),
                       json, err);
}

cz_status cz_resumed_args_from_trainer(const char *dir, const cJSON *state, cz_string *json,
                                       cz_error *err)
{
    const cz_fs *fs = cz_system_fs();
    char *path = NULL;
    cz_torch_file *file = NULL;
    cz_status status;

    size_t max_steps = 0;
    cz_json_size(cz_json_get(state, "max_steps"), &max_steps);
    CZ_TRY(cz_string_format(json, err, "{\"max_steps\": %zu", max_steps));
    CZ_TRY(cz_join(dir, ARGUMENTS_NAME, &path, err));
    if (cz_is_file(fs, path)) {
        CZ_TRY_CLEANUP(cz_torch_open(fs, path, &file, err));
        CZ_TRY_CLEANUP(append_arguments(cz_torch_root(file), json, err));
    }
    status = cz_string_format(json, err, "}");

cleanup:
    cz_torch_close(file);
    free(path);
    return status;
}

/* The Trainer's run keeps its length, unless a flag asks for another. */
static cz_status inherit_length(const cJSON *resumed_args, cz_train_options *options,
                                cz_string *taken, cz_error *err)
{
    const double n_epochs = cJSON_GetNumberValue(cz_json_get(resumed_args, "num_train_epochs"));
    const bool has_other_epochs = options->given.num_train_epochs && !isnan(n_epochs) &&
                                  options->num_train_epochs != n_epochs;
    size_t max_steps = 0;
    cz_json_size(cz_json_get(resumed_args, "max_steps"), &max_steps);
    if (max_steps == 0 || options->max_steps > 0 || has_other_epochs)
        return CZ_OK;
    options->max_steps = (int64_t)max_steps;
    options->inherits_max_steps = true;
    options->given.num_train_epochs = false;
    return cz_string_format(taken, err, " --max_steps %zu", max_steps);
}

static bool is_given(const cz_train_options *options, const cz_flag *flag)
{
    const cz_given_options *given = &options->given;
    /* Each of the two warmup flags stands for both. */
    if (cz_starts_with(flag->name, "warmup_"))
        return given->warmup_steps || given->warmup_ratio;
    return *(const bool *)((const char *)options + flag->given_offset);
}

static cz_status inherit_number(const cJSON *resumed_args, const cz_flag *flag,
                                cz_train_options *options, cz_string *taken, cz_error *err)
{
    const double number = cJSON_GetNumberValue(cz_json_get(resumed_args, flag->name));
    void *field = (char *)options + flag->offset;
    const bool is_count = flag->type == CZ_FLAG_COUNT;
    const double before = is_count ? (double)*(size_t *)field : *(double *)field;
    const bool is_outranked = field == &options->num_train_epochs && options->max_steps > 0;
    if (!is_sane(number) || number == before || is_given(options, flag) || is_outranked)
        return CZ_OK;
    if (is_count)
        *(size_t *)field = (size_t)number;
    else
        *(double *)field = number;
    return cz_string_format(taken, err, " --%s %s", flag->name, cz_double_text(number).text);
}

/* split_batches goes with the Trainer's batch size, so a new batch size drops it. */
static cz_status inherit_split_batches(const cJSON *resumed_args, cz_train_options *options,
                                       cz_string *taken, cz_error *err)
{
    if (!cJSON_IsTrue(cz_json_get(resumed_args, "split_batches")) ||
        options->given.per_device_train_batch_size)
        return CZ_OK;
    options->split_batches = true;
    return cz_string_format(taken, err, " --split_batches");
}

static cz_status inherit_schedule(const cJSON *resumed_args, cz_train_options *options,
                                  cz_string *taken, cz_error *err)
{
    const char *name = cJSON_GetStringValue(cz_json_get(resumed_args, "lr_scheduler_type"));
    if (!name || options->given.lr_scheduler_type)
        return CZ_OK;
    for (const cz_choice *choice = cz_key_of(CZ_KEY_SCHEDULER_TYPE)->choices; choice->name;
         choice++) {
        if (strcmp(choice->name, name) != 0)
            continue;
        if ((cz_schedule_type)choice->value == options->lr_scheduler_type)
            return CZ_OK;
        options->lr_scheduler_type = (cz_schedule_type)choice->value;
        return cz_string_format(taken, err, " --lr_scheduler_type %s", name);
    }
    return cz_fail(err, CZ_ERR_UNSUPPORTED,
                   "the Trainer's run had the schedule \"%s\", which czero lacks; choose another "
                   "with --lr_scheduler_type",
                   name);
}

/* The keywords only hold for the Trainer's type of schedule. A constant rate ignores them. */
static cz_status inherit_keywords(const cJSON *resumed_args, cz_train_options *options,
                                  cz_string *taken, cz_error *err)
{
    const char *name = cJSON_GetStringValue(cz_json_get(resumed_args, "lr_scheduler_type"));
    const char *text = cJSON_GetStringValue(cz_json_get(resumed_args, "lr_scheduler_kwargs"));
    if (!name || !text || options->lr_scheduler_kwargs || cz_starts_with(name, "constant") ||
        strcmp(name, cz_choice_name(CZ_KEY_SCHEDULER_TYPE, (int)options->lr_scheduler_type)) != 0)
        return CZ_OK;
    if (strlen(text) >= sizeof options->inherited_scheduler_kwargs)
        return cz_fail(err, CZ_ERR_UNSUPPORTED,
                       "the Trainer's lr_scheduler_kwargs are longer than any schedule needs; "
                       "give others with --lr_scheduler_kwargs");
    memcpy(options->inherited_scheduler_kwargs, text, strlen(text) + 1);
    return cz_string_format(taken, err, " --lr_scheduler_kwargs '%s'", text);
}

static cz_status parse(const char *json, cJSON **out, cz_error *err)
{
    return cz_json_parse(json, strlen(json), "the Trainer's arguments", 1, out, err);
}

cz_status cz_resumed_args_batch(const char *json, size_t n_ranks, size_t *n_batches,
                                size_t *n_accumulated, cz_error *err)
{
    cJSON *resumed_args = NULL;
    CZ_TRY(parse(json, &resumed_args, err));
    *n_batches = cJSON_IsTrue(cz_json_get(resumed_args, "split_batches")) ? 1 : n_ranks;
    *n_accumulated = 0;
    cz_json_size(cz_json_get(resumed_args, "gradient_accumulation_steps"), n_accumulated);
    cJSON_Delete(resumed_args);
    return CZ_OK;
}

cz_status cz_resumed_args_apply(const char *json, cz_train_options *options, const cz_log *log,
                                cz_error *err)
{
    cJSON *resumed_args = NULL;
    cz_string taken = {0};
    cz_status status;

    CZ_TRY(parse(json, &resumed_args, err));
    CZ_TRY_CLEANUP(inherit_length(resumed_args, options, &taken, err));
    for (size_t i = 0; i < cz_train_command.n_flags; i++) {
        const cz_flag *flag = &cz_train_command.flags[i];
        if (flag->inherited)
            CZ_TRY_CLEANUP(inherit_number(resumed_args, flag, options, &taken, err));
    }
    CZ_TRY_CLEANUP(inherit_split_batches(resumed_args, options, &taken, err));
    CZ_TRY_CLEANUP(inherit_schedule(resumed_args, options, &taken, err));
    CZ_TRY_CLEANUP(inherit_keywords(resumed_args, options, &taken, err));
    if (taken.length > 0)
        cz_log_message(log, CZ_LOG_INFO, "defaults from the Trainer's run:%s", taken.data);

cleanup:
    free(taken.data);
    cJSON_Delete(resumed_args);
    return status;
}

void cz_resumed_args_keep_state(const cJSON *config, cz_train_options *options)
{
    const cJSON *state = cz_json_get(cz_json_get(config, "czero"), "optimizer_state");
    options->resumes_8bit_state =
        cJSON_IsString(state) &&
        strcmp(state->valuestring, cz_choice_name(CZ_KEY_8BIT_STATE, true)) == 0;
}

cz_status cz_resumed_args_check(const char *json, const cz_resolved_args *resolved, cz_error *err)
{
    if (resolved->options->given.lr_scheduler_type || !resolved->options->do_train ||
        cz_schedule_is_deepspeed(resolved->settings.schedule.type))
        return CZ_OK;
    cJSON *resumed_args = NULL;
    CZ_TRY(parse(json, &resumed_args, err));
    const char *name = cJSON_GetStringValue(cz_json_get(resumed_args, "deepspeed_schedule"));
    cz_status status = CZ_OK;
    if (name)
        status =
            cz_fail(err, CZ_ERR_CONFIG,
                    "the Trainer's run had the scheduler %s in its DeepSpeed config; give that "
                    "config with --deepspeed, or choose another schedule with "
                    "--lr_scheduler_type",
                    name);
    cJSON_Delete(resumed_args);
    return status;
}
