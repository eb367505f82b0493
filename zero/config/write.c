/* From settings back to a config file. cJSON's printer loses bits of numbers, so it is not used. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "core/json.h"
#include "core/numbers.h"
#include "core/text.h"
#include "zero/config/rules.h"
#include "zero/config/settings.h"

static const char *boolean(bool value)
{
    return value ? "true" : "false";
}

/* The total is left out, so that the file holds for any number of ranks. */
static cz_status write_batch(cz_string *json, const cz_settings *settings, cz_error *err)
{
    if (settings->micro_batch_rows > 0)
        CZ_TRY(cz_string_format(json, err, "  \"train_micro_batch_size_per_gpu\": %zu,\n",
                                settings->micro_batch_rows));
    if (settings->drop_last)
        CZ_TRY(cz_string_format(json, err, "  \"dataloader_drop_last\": true,\n"));
    return cz_string_format(json, err,
                            "  \"gradient_accumulation_steps\": %zu,\n"
                            "  \"gradient_clipping\": %s,\n",
                            settings->accumulation_steps,
                            cz_double_text(settings->max_grad_norm).text);
}

static cz_status write_optimizer(cz_string *json, const cz_settings *settings, cz_error *err)
{
    return cz_string_format(
        json, err,
        "  \"optimizer\": {\n"
        "    \"type\": \"%s\",\n"
        "    \"params\": {\n"
        "      \"lr\": %s,\n"
        "      \"betas\": [%s, %s],\n"
        "      \"eps\": %s,\n"
        "      \"weight_decay\": %s,\n"
        "      \"bias_correction\": %s,\n"
        "      \"adam_w_mode\": %s\n"
        "    }\n"
        "  },\n",
        settings->l2_decay ? "Adam" : "AdamW", cz_double_text(settings->schedule.peak_rate).text,
        cz_double_text(settings->beta1).text, cz_double_text(settings->beta2).text,
        cz_double_text(settings->eps).text, cz_double_text(settings->weight_decay).text,
        boolean(settings->bias_correction), boolean(!settings->l2_decay));
}

static cz_status write_scheduler(cz_string *json, const cz_schedule *schedule, cz_error *err)
{
    CZ_TRY(cz_string_format(json, err,
                            "  \"scheduler\": {\n"
                            "    \"type\": \"%s\",\n"
                            "    \"params\": {",
                            cz_choice_name(CZ_KEY_SCHEDULER_TYPE, (int)schedule->type)));
    const char *comma = "";
    for (cz_key_id id = CZ_KEY_FIRST_SCHEDULE; id <= CZ_KEY_LAST_SCHEDULE; id++) {
        const cz_key *key = cz_key_of(id);
        const cz_key_value value = cz_scheduler_value(schedule, id);
        if (value.state != CZ_KEY_IS_SET)
            continue;
        CZ_TRY(cz_string_format(json, err, "%s\n      \"%s\": %s", comma,
                                strrchr(key->path, '.') + 1, cz_key_value_text(key, &value).text));
        comma = ",";
    }
    return cz_string_format(json, err, "%s}\n  },\n", *comma ? "\n    " : "");
}

static cz_status write_fp16(cz_string *json, const cz_loss_scale_rule *rule, cz_error *err)
{
    if (!rule->dynamic)
        return cz_string_format(json, err, "  \"fp16\": {\"enabled\": true, \"loss_scale\": %s},\n",
                                cz_double_text(rule->initial).text);
    return cz_string_format(json, err,
                            "  \"fp16\": {\n"
                            "    \"enabled\": true,\n"
                            "    \"loss_scale\": 0,\n"
                            "    \"initial_scale_power\": %d,\n"
                            "    \"loss_scale_window\": %" PRIu64 ",\n"
                            "    \"hysteresis\": %" PRIu64 ",\n"
                            "    \"consecutive_hysteresis\": %s,\n"
                            "    \"min_loss_scale\": %s\n"
                            "  },\n",
                            ilogb(rule->initial), rule->window, rule->hysteresis,
                            boolean(rule->consecutive_hysteresis),
                            cz_double_text(rule->minimum).text);
}

static cz_status write_precision(cz_string *json, const cz_settings *settings, cz_error *err)
{
    if (settings->weight_dtype == CZ_FP16)
        CZ_TRY(write_fp16(json, &settings->loss_scale, err));
    if (settings->has_communication_dtype)
        CZ_TRY(cz_string_format(json, err, "  \"communication_data_type\": \"%s\",\n",
                                cz_dtype_name(settings->communication_dtype)));
    return cz_string_format(json, err,
                            "  \"bf16\": {\"enabled\": %s, \"check_grad_overflow\": %s},\n"
                            "  \"data_types\": {\"grad_accum_dtype\": \"%s\"},\n",
                            boolean(settings->weight_dtype == CZ_BF16),
                            boolean(settings->skip_overflow),
                            cz_dtype_name(settings->accumulation_dtype));
}

/* Leaves the block open. */
static cz_status write_device(cz_string *json, const char *block, cz_offload_device device,
                              const char *nvme_path, cz_error *err)
{
    CZ_TRY(cz_string_format(json, err, "    \"%s\": {\"device\": \"%s\"", block,
                            cz_choice_name(CZ_KEY_OFFLOAD_OPTIMIZER, (int)device)));
    if (device != CZ_OFFLOAD_NVME)
        return CZ_OK;
    CZ_TRY(cz_string_format(json, err, ", \"nvme_path\": "));
    return cz_json_quote(json, nvme_path, err);
}

static cz_status write_offload(cz_string *json, const cz_settings *settings, cz_error *err)
{
    CZ_TRY(write_device(json, "offload_optimizer", settings->offload_optimizer,
                        settings->optimizer_nvme_path, err));
    if (settings->has_auto_ratio)
        CZ_TRY(cz_string_format(json, err, ", \"ratio\": \"auto\""));
    else if (settings->offload_optimizer != CZ_OFFLOAD_NONE && settings->offload_ratio < 1)
        CZ_TRY(cz_string_format(json, err, ", \"ratio\": %s",
                                cz_double_text(settings->offload_ratio).text));
    CZ_TRY(cz_string_format(json, err, "},\n"));
    CZ_TRY(write_device(json, "offload_param", settings->offload_param, settings->param_nvme_path,
                        err));
    return cz_string_format(json, err, "},\n");
}

static cz_status write_limit(cz_string *json, const char *key, size_t numel, cz_error *err)
{
    return numel == SIZE_MAX ? CZ_OK
                             : cz_string_format(json, err, "    \"%s\": %zu,\n", key, numel);
}

static cz_status write_zero(cz_string *json, const cz_settings *settings, cz_error *err)
{
    CZ_TRY(cz_string_format(json, err,
                            "  \"zero_optimization\": {\n"
                            "    \"stage\": %d,\n",
                            settings->stage));
    CZ_TRY(write_offload(json, settings, err));
    CZ_TRY(write_limit(json, "stage3_max_live_parameters", settings->max_live_numel, err));
    CZ_TRY(write_limit(json, "stage3_max_reuse_distance", settings->max_reuse_numel, err));
    return cz_string_format(json, err,
                            "    \"stage3_gather_16bit_weights_on_model_save\": %s,\n"
                            "    \"ignore_unused_parameters\": %s\n"
                            "  }\n",
                            boolean(settings->gather_on_save), boolean(settings->allow_unused));
}

/* czero's own block holds only what differs from the defaults. */
static cz_status write_czero(cz_string *json, const cz_settings *settings, cz_error *err)
{
    const char *const members[] = {
        settings->spare_biases ? "\"decay_biases_and_norms\": false" : NULL,
        settings->has_8bit_state ? "\"optimizer_state\": \"8bit\"" : NULL,
        settings->waits_for_update ? "\"overlap_update\": false" : NULL,
    };
    bool is_open = false;
    for (size_t i = 0; i < CZ_LENGTH(members); i++) {
        if (!members[i])
            continue;
        CZ_TRY(cz_string_format(json, err, "%s%s", is_open ? ", " : "  \"czero\": {", members[i]));
        is_open = true;
    }
    return is_open ? cz_string_format(json, err, "},\n") : CZ_OK;
}

static cz_status write_all(cz_string *json, const cz_settings *settings, cz_error *err)
{
    CZ_TRY(cz_string_format(json, err, "{\n"));
    CZ_TRY(write_batch(json, settings, err));
    CZ_TRY(write_optimizer(json, settings, err));
    CZ_TRY(write_czero(json, settings, err));
    CZ_TRY(write_scheduler(json, &settings->schedule, err));
    CZ_TRY(write_precision(json, settings, err));
    CZ_TRY(write_zero(json, settings, err));
    return cz_string_format(json, err, "}\n");
}

cz_status cz_settings_to_json(const cz_settings *settings, char **out, cz_error *err)
{
    cz_string json = {0};
    const cz_status status = write_all(&json, settings, err);
    if (status != CZ_OK)
        free(json.data);
    *out = status == CZ_OK ? json.data : NULL;
    return status;
}
