#include "zero/config/rules.h"

#include <math.h>

#include "core/text.h"

cz_dtype cz_config_weight_dtype(const cz_config *config)
{
    if (cz_config_is_on(config, CZ_KEY_FP16))
        return CZ_FP16;
    return cz_config_is_on(config, CZ_KEY_BF16) ? CZ_BF16 : CZ_FP32;
}

void cz_config_check(const cz_config *config, cz_notes *faults)
{
    if (cz_config_is_on(config, CZ_KEY_FP16) && cz_config_is_on(config, CZ_KEY_BF16))
        cz_notes_add(faults, CZ_ERR_CONFIG, "%s and %s; turn one of them off",
                     cz_config_describe(config, CZ_KEY_FP16).text,
                     cz_config_describe(config, CZ_KEY_BF16).text);
    cz_scheduler_check(config, faults);
}

void cz_config_check_batch(const cz_config *config, cz_notes *faults)
{
    const double micro = fmax(1, cz_config_number(config, CZ_KEY_MICRO_BATCH));
    const double rank_rows = micro * cz_config_number(config, CZ_KEY_ACCUMULATION);
    if (fmod(cz_config_number(config, CZ_KEY_TOTAL_BATCH), rank_rows) != 0)
        cz_notes_add(
            faults, CZ_ERR_CONFIG,
            "%s, but micro-batch x accumulation is %.0f; make it that times the ranks, or \"auto\"",
            cz_config_describe(config, CZ_KEY_TOTAL_BATCH).text, rank_rows);
}

static void warn(cz_config *config, cz_key_id id, const char *text)
{
    cz_notes_add(&config->warnings, CZ_OK, "%s, but %s", cz_config_describe(config, id).text, text);
}

static void review_schedule(cz_config *config)
{
    const cz_schedule_type type = cz_config_schedule_type(config);
    const bool rates_differ =
        cz_config_is_set(config, CZ_KEY_LR) &&
        cz_config_number(config, CZ_KEY_LR) != cz_config_number(config, CZ_KEY_WARMUP_MAX_LR);
    if (rates_differ && cz_config_is_set(config, CZ_KEY_WARMUP_MAX_LR))
        warn(config, CZ_KEY_LR, "the schedule rises to warmup_max_lr instead; make the two equal");

    if (cz_config_is_set(config, CZ_KEY_SCHEDULER_TYPE) && type == CZ_SCHEDULE_CONSTANT &&
        cz_config_is_on(config, CZ_KEY_WARMUP_STEPS))
        warn(config, CZ_KEY_WARMUP_STEPS,
             "a constant rate has no warmup; use constant_with_warmup");

    const bool has_own_betas =
        cz_config_is_set(config, CZ_KEY_BETAS) && !*config->values[CZ_KEY_BETAS].origin;
    if (type == CZ_SCHEDULE_ONE_CYCLE && has_own_betas &&
        !cz_config_is_set(config, CZ_KEY_CYCLE_MOMENTUM))
        warn(config, CZ_KEY_BETAS,
             "OneCycle replaces the betas; to keep them, set scheduler.params.cycle_momentum to "
             "false");
}

void cz_config_review(cz_config *config)
{
    config->warnings = config->lasting_warnings;
    const double stage = cz_config_number(config, CZ_KEY_STAGE);
    if (stage == 0 && cz_config_is_on(config, CZ_KEY_OFFLOAD_OPTIMIZER))
        warn(config, CZ_KEY_OFFLOAD_OPTIMIZER, "stage 0 offloads nothing; use stage 1, 2 or 3");
    if (cz_config_number(config, CZ_KEY_OFFLOAD_RATIO) < 1 &&
        !cz_config_is_on(config, CZ_KEY_OFFLOAD_OPTIMIZER))
        warn(config, CZ_KEY_OFFLOAD_RATIO, "no state is offloaded; set the device beside it");
    if (stage != 3 && cz_config_is_on(config, CZ_KEY_OFFLOAD_PARAM))
        warn(config, CZ_KEY_OFFLOAD_PARAM, "only stage 3 offloads weights; use it, or remove this");
    if (!cz_config_is_on(config, CZ_KEY_LOAD_FROM_FP32))
        warn(config, CZ_KEY_LOAD_FROM_FP32, "czero always resumes from fp32 masters; remove it");
    if (!cz_config_is_on(config, CZ_KEY_ADAM_W_MODE) &&
        cz_config_number(config, CZ_KEY_OPTIMIZER_TYPE) == CZ_OPTIMIZER_ADAMW)
        warn(config, CZ_KEY_ADAM_W_MODE, "AdamW ignores it; use \"type\": \"Adam\" for L2 decay");
    review_schedule(config);
}
