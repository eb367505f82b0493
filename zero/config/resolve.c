/* From a config to settings: defaults, and the values that follow from others. */
#include <math.h>
#include <stdio.h>

#include "zero/config/rules.h"
#include "zero/config/settings.h"

#define TORCH_WEIGHT_DECAY 0.01

static size_t count_of(const cz_config *config, cz_key_id id)
{
    return (size_t)cz_config_number(config, id);
}

/* Whether the settings can do without a value for a key that is still "auto". */
static bool may_stay_auto(const cz_config *config, cz_key_id id)
{
    const cz_schedule_type type = cz_config_schedule_type(config);
    if (id == CZ_KEY_TOTAL_BATCH || id == CZ_KEY_MICRO_BATCH || id == CZ_KEY_ACCUMULATION) {
        const int n_known = cz_config_is_set(config, CZ_KEY_TOTAL_BATCH) +
                            cz_config_is_set(config, CZ_KEY_MICRO_BATCH) +
                            cz_config_is_set(config, CZ_KEY_ACCUMULATION);
        return n_known == 2 ||
               (id == CZ_KEY_TOTAL_BATCH && cz_config_is_set(config, CZ_KEY_MICRO_BATCH));
    }
    if (id == CZ_KEY_OFFLOAD_RATIO) /* The plan decides it. */
        return true;
    if (id == CZ_KEY_TOTAL_STEPS)
        return !cz_schedule_needs_total(type);
    if (id >= CZ_KEY_FIRST_SCHEDULE && id <= CZ_KEY_LAST_SCHEDULE && !cz_schedule_takes(type, id))
        return true;
    return cz_key_of(id)->auto_is_fallback;
}

static void check_filled(const cz_config *config, cz_notes *faults)
{
    for (cz_key_id id = CZ_KEY_NONE + 1; id < CZ_KEY_COUNT; id++) {
        if (cz_config_is_auto(config, id) && !may_stay_auto(config, id))
            cz_notes_add(faults, CZ_ERR_CONFIG,
                         "%s, line %zu: %s is still \"auto\"; write its value there, or give it "
                         "with cz_config_fill()",
                         config->name, config->values[id].line, cz_key_of(id)->path);
    }
}

static void note_bad_total(const cz_config *config, size_t n_ranks, cz_notes *faults)
{
    const bool has_micro = cz_config_is_set(config, CZ_KEY_MICRO_BATCH);
    const bool has_accumulation = cz_config_is_set(config, CZ_KEY_ACCUMULATION);
    const cz_phrase none = {""};
    const cz_phrase micro = has_micro ? cz_config_describe(config, CZ_KEY_MICRO_BATCH) : none;
    const cz_phrase accumulation =
        has_accumulation ? cz_config_describe(config, CZ_KEY_ACCUMULATION) : none;
    cz_notes_add(faults, CZ_ERR_CONFIG,
                 "%s, but %s%s%s%s%s%zu rank%s to share out the rows; it must be micro-batch x "
                 "accumulation x ranks, so change one of these, or make it \"auto\"",
                 cz_config_describe(config, CZ_KEY_TOTAL_BATCH).text, micro.text,
                 has_micro ? ", " : "", accumulation.text, has_accumulation ? ", " : "",
                 has_micro || has_accumulation ? "and the run has " : "the run has ", n_ranks,
                 n_ranks == 1 ? "" : "s");
}

static void resolve_batch(const cz_config *config, size_t n_ranks, cz_settings *out,
                          cz_notes *faults)
{
    out->micro_batch_rows = count_of(config, CZ_KEY_MICRO_BATCH);
    out->accumulation_steps = count_of(config, CZ_KEY_ACCUMULATION);
    if (!cz_config_is_set(config, CZ_KEY_TOTAL_BATCH))
        return;
    const size_t total = count_of(config, CZ_KEY_TOTAL_BATCH);
    const size_t rank_rows = total / n_ranks;
    if (out->micro_batch_rows == 0)
        out->micro_batch_rows = rank_rows / out->accumulation_steps;
    else if (!cz_config_is_set(config, CZ_KEY_ACCUMULATION))
        out->accumulation_steps = rank_rows / out->micro_batch_rows;
    if (total % n_ranks != 0 || out->micro_batch_rows * out->accumulation_steps != rank_rows)
        note_bad_total(config, n_ranks, faults);
}

static void resolve_precision(const cz_config *config, cz_settings *out, cz_notes *faults)
{
    out->weight_dtype = cz_config_weight_dtype(config);
    out->accumulation_dtype = out->accumulation_steps > 1 ? CZ_FP32 : out->weight_dtype;
    if (cz_config_is_set(config, CZ_KEY_SUM_DTYPE))
        out->accumulation_dtype = (cz_dtype)cz_config_number(config, CZ_KEY_SUM_DTYPE);
    if (out->accumulation_dtype != CZ_FP32 && out->accumulation_dtype != out->weight_dtype)
        cz_notes_add(faults, CZ_ERR_CONFIG,
                     "%s, but the weights are %s; make it \"fp32\" or the weights' type",
                     cz_config_describe(config, CZ_KEY_SUM_DTYPE).text,
                     cz_dtype_name(out->weight_dtype));
    out->has_communication_dtype = cz_config_is_set(config, CZ_KEY_COMM_DTYPE);
    out->communication_dtype = (cz_dtype)cz_config_number(config, CZ_KEY_COMM_DTYPE);
    /* The loss scale of fp16 cannot work without the check. */
    out->skip_overflow =
        out->weight_dtype == CZ_FP16 || cz_config_is_on(config, CZ_KEY_CHECK_OVERFLOW);
}

static cz_loss_scale_rule resolve_loss_scale(const cz_config *config)
{
    if (!cz_config_is_on(config, CZ_KEY_FP16))
        return (cz_loss_scale_rule){.initial = 1};
    if (cz_config_is_on(config, CZ_KEY_LOSS_SCALE))
        return (cz_loss_scale_rule){.initial = cz_config_number(config, CZ_KEY_LOSS_SCALE)};
    return (cz_loss_scale_rule){
        .dynamic = true,
        .initial = ldexp(1, (int)cz_config_number(config, CZ_KEY_INITIAL_SCALE_POWER)),
        .minimum = cz_config_number(config, CZ_KEY_MIN_LOSS_SCALE),
        .window = count_of(config, CZ_KEY_LOSS_SCALE_WINDOW),
        .hysteresis = count_of(config, CZ_KEY_HYSTERESIS),
        .consecutive_hysteresis = cz_config_is_on(config, CZ_KEY_CONSECUTIVE_HYSTERESIS),
    };
}

static void resolve_adam(const cz_config *config, cz_settings *out)
{
    const bool has_betas = cz_config_is_set(config, CZ_KEY_BETAS);
    out->beta1 = has_betas ? config->values[CZ_KEY_BETAS].number : 0.9;
    out->beta2 = has_betas ? config->values[CZ_KEY_BETAS].second : 0.999;
    out->eps = cz_config_number(config, CZ_KEY_EPS);
    out->bias_correction = cz_config_is_on(config, CZ_KEY_BIAS_CORRECTION);
    out->l2_decay = cz_config_number(config, CZ_KEY_OPTIMIZER_TYPE) == CZ_OPTIMIZER_ADAM &&
                    !cz_config_is_on(config, CZ_KEY_ADAM_W_MODE);
    out->weight_decay = cz_config_number(config, CZ_KEY_WEIGHT_DECAY);
    if (!cz_config_is_set(config, CZ_KEY_WEIGHT_DECAY) && !out->l2_decay &&
        cz_config_is_on(config, CZ_KEY_TORCH_ADAM))
        out->weight_decay = TORCH_WEIGHT_DECAY;
}

static cz_offload_device resolve_device(const cz_config *config, cz_key_id id, cz_key_id path_id,
                                        char path[PATH_MAX], cz_notes *faults)
{
    const cz_offload_device device = (cz_offload_device)cz_config_number(config, id);
    if (device != CZ_OFFLOAD_NVME)
        return device;
    if (!cz_config_is_set(config, path_id))
        cz_notes_add(faults, CZ_ERR_CONFIG,
                     "%s, but there is no nvme_path beside it; set %s to a folder on a fast disk",
                     cz_config_describe(config, id).text, cz_key_of(path_id)->path);
    snprintf(path, PATH_MAX, "%s", config->values[path_id].path);
    if (path[0] == '~')
        cz_notes_add(faults, CZ_ERR_CONFIG,
                     "%s, but only a shell takes ~ for a home folder; write the whole path",
                     cz_config_describe(config, path_id).text);
    return device;
}

static void resolve_offload(const cz_config *config, cz_settings *out, cz_notes *faults)
{
    if (out->stage > 0)
        out->offload_optimizer =
            resolve_device(config, CZ_KEY_OFFLOAD_OPTIMIZER, CZ_KEY_OPTIMIZER_NVME_PATH,
                           out->optimizer_nvme_path, faults);
    if (out->stage == 3)
        out->offload_param = resolve_device(config, CZ_KEY_OFFLOAD_PARAM, CZ_KEY_PARAM_NVME_PATH,
                                            out->param_nvme_path, faults);
    if (out->offload_optimizer != CZ_OFFLOAD_NONE) {
        out->offload_ratio = cz_config_number(config, CZ_KEY_OFFLOAD_RATIO);
        out->has_auto_ratio = cz_config_is_auto(config, CZ_KEY_OFFLOAD_RATIO);
    }
}

/* 1e15 is more than any model has, and is written exactly. */
static size_t resolve_limit(const cz_config *config, cz_key_id id)
{
    return cz_config_is_set(config, id) ? (size_t)fmin(cz_config_number(config, id), 1e15)
                                        : SIZE_MAX;
}

cz_status cz_config_resolve(const cz_config *config, size_t n_ranks, cz_settings *out,
                            cz_error *err)
{
    if (!config || n_ranks == 0)
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "settings need a config and at least one rank; \"{}\" is a valid config");
    *out = (cz_settings){
        .stage = (int)cz_config_number(config, CZ_KEY_STAGE),
        .offload_ratio = 1,
        .has_8bit_state = cz_config_is_on(config, CZ_KEY_8BIT_STATE),
        .waits_for_update = !cz_config_is_on(config, CZ_KEY_OVERLAP_UPDATE),
        .max_grad_norm = cz_config_number(config, CZ_KEY_CLIPPING),
        .allow_unused = cz_config_is_on(config, CZ_KEY_IGNORE_UNUSED),
        .drop_last = cz_config_is_on(config, CZ_KEY_DROP_LAST),
        .gather_on_save = cz_config_is_on(config, CZ_KEY_GATHER_ON_SAVE),
        .max_live_numel = resolve_limit(config, CZ_KEY_MAX_LIVE),
        .max_reuse_numel = resolve_limit(config, CZ_KEY_MAX_REUSE),
        .spare_biases = !cz_config_decays_all(config),
        .loss_scale = resolve_loss_scale(config),
    };
    cz_notes faults = {0};
    cz_config_check(config, &faults);
    check_filled(config, &faults);
    out->schedule = cz_scheduler_resolve(config, &faults);
    resolve_batch(config, n_ranks, out, &faults);
    resolve_precision(config, out, &faults);
    resolve_adam(config, out);
    resolve_offload(config, out, &faults);
    return cz_notes_raise(&faults, err);
}

cz_status cz_config_check_groups(const cz_config *config, size_t n_groups, cz_error *err)
{
    cz_notes faults = {0};
    for (cz_key_id id = CZ_KEY_FIRST_SCHEDULE; id <= CZ_KEY_LAST_SCHEDULE; id++) {
        const size_t n_rates = config->values[id].list.count;
        if (n_rates > 0 && n_rates != n_groups)
            cz_notes_add(
                &faults, CZ_ERR_CONFIG,
                "%s, but the parameters are in %zu group%s; give one rate, or one for each group",
                cz_config_describe(config, id).text, n_groups, n_groups == 1 ? "" : "s");
    }
    return cz_notes_raise(&faults, err);
}
