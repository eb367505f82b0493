#include "zero/config/scheduler.h"

#include <math.h>

#include "core/text.h"

#define DEEPSPEED_WARMUP_STEPS 1000
#define TIMESCALE_WITHOUT_WARMUP 10000

/* Sets of types. */
#define OF(type) (1U << CZ_SCHEDULE_##type)
#define TRAINER (OF(WARMUP_LR) - 1)
#define WARMUPS (OF(WARMUP_LR) | OF(WARMUP_DECAY_LR) | OF(WARMUP_COSINE_LR))
#define FLOORED (OF(COSINE_WITH_MIN_LR) | OF(COSINE_WARMUP_WITH_MIN_LR))
#define COSINES (OF(COSINE) | OF(COSINE_WITH_RESTARTS) | FLOORED | OF(WARMUP_STABLE_DECAY))
#define ENDING (OF(LINEAR) | COSINES | OF(POLYNOMIAL) | OF(WARMUP_DECAY_LR) | OF(WARMUP_COSINE_LR))

/* A key of scheduler.params. Its field's type follows from the key: a bool, a cz_curve, a
 * cz_group_rates, a uint64_t for a whole number, or a double. */
typedef struct param {
    size_t offset;
    unsigned taken_by;
    unsigned needed_by;
} param;

#define AT(field) offsetof(cz_schedule, field)

static const param params[CZ_KEY_COUNT] = {
    [CZ_KEY_TOTAL_STEPS] = {AT(total_steps), TRAINER | ENDING, ENDING},
    [CZ_KEY_WARMUP_STEPS] = {AT(warmup_steps), TRAINER | WARMUPS, 0},
    [CZ_KEY_WARMUP_TYPE] = {AT(warmup_curve), WARMUPS | OF(WARMUP_STABLE_DECAY), 0},
    [CZ_KEY_WARMUP_MIN_LR] = {AT(low), OF(WARMUP_LR) | OF(WARMUP_DECAY_LR), 0},
    [CZ_KEY_WARMUP_MAX_LR] = {AT(high), OF(WARMUP_LR) | OF(WARMUP_DECAY_LR), 0},
    [CZ_KEY_WARMUP_MIN_RATIO] = {AT(start_ratio), OF(WARMUP_COSINE_LR), 0},
    [CZ_KEY_COS_MIN_RATIO] = {AT(end_ratio), OF(WARMUP_COSINE_LR), 0},

    [CZ_KEY_CYCLE_MIN_LR] = {AT(low), OF(ONE_CYCLE), OF(ONE_CYCLE)},
    [CZ_KEY_CYCLE_MAX_LR] = {AT(high), OF(ONE_CYCLE), OF(ONE_CYCLE)},
    [CZ_KEY_CYCLE_RISE_STEPS] = {AT(cycle.rise_steps), OF(ONE_CYCLE), 0},
    [CZ_KEY_CYCLE_FALL_STEPS] = {AT(cycle.fall_steps), OF(ONE_CYCLE), 0},
    [CZ_KEY_CYCLE_RISE_STAIRS] = {AT(cycle.rise_stairs), OF(ONE_CYCLE), 0},
    [CZ_KEY_CYCLE_FALL_STAIRS] = {AT(cycle.fall_stairs), OF(ONE_CYCLE), 0},
    [CZ_KEY_CYCLE_DECAY_STEPS] = {AT(cycle.decay_steps), OF(ONE_CYCLE), 0},
    [CZ_KEY_CYCLE_RATE_DECAY] = {AT(cycle.rate_decay), OF(ONE_CYCLE), 0},
    [CZ_KEY_CYCLE_MOMENTUM] = {AT(cycle.moves_betas), OF(ONE_CYCLE), 0},
    [CZ_KEY_CYCLE_MIN_MOM] = {AT(cycle.min_beta1), OF(ONE_CYCLE), 0},
    [CZ_KEY_CYCLE_MAX_MOM] = {AT(cycle.max_beta1), OF(ONE_CYCLE), 0},
    [CZ_KEY_CYCLE_MOM_GROWTH] = {AT(cycle.beta1_growth), OF(ONE_CYCLE), 0},

    [CZ_KEY_RANGE_MIN_LR] = {AT(low), OF(RANGE_TEST), 0},
    [CZ_KEY_RANGE_STEPS] = {AT(range_test.steps), OF(RANGE_TEST), 0},
    [CZ_KEY_RANGE_GROWTH] = {AT(range_test.growth), OF(RANGE_TEST), 0},
    [CZ_KEY_RANGE_STAIRCASE] = {AT(range_test.staircase), OF(RANGE_TEST), 0},

    [CZ_KEY_NUM_CYCLES] = {AT(n_cycles), COSINES, 0},
    [CZ_KEY_MIN_LR] = {AT(end_rate), FLOORED, 0},
    [CZ_KEY_MIN_LR_RATE] = {AT(end_ratio), FLOORED, 0},
    [CZ_KEY_WARMUP_LR_RATE] = {AT(start_ratio), OF(COSINE_WARMUP_WITH_MIN_LR), 0},
    [CZ_KEY_LR_END] = {AT(end_rate), OF(POLYNOMIAL), 0},
    [CZ_KEY_POWER] = {AT(power), OF(POLYNOMIAL), 0},
    [CZ_KEY_TIMESCALE] = {AT(timescale), OF(INVERSE_SQRT), 0},
    [CZ_KEY_DECAY_STEPS] = {AT(decay_steps), OF(WARMUP_STABLE_DECAY), OF(WARMUP_STABLE_DECAY)},
    [CZ_KEY_STABLE_STEPS] = {AT(stable_steps), OF(WARMUP_STABLE_DECAY), 0},
    [CZ_KEY_DECAY_TYPE] = {AT(decay_curve), OF(WARMUP_STABLE_DECAY), 0},
    [CZ_KEY_MIN_LR_RATIO] = {AT(end_ratio), OF(WARMUP_STABLE_DECAY), 0},
};

static bool is_in(cz_schedule_type type, unsigned types)
{
    return (types >> type) & 1;
}

cz_schedule_type cz_config_schedule_type(const cz_config *config)
{
    return (cz_schedule_type)cz_config_number(config, CZ_KEY_SCHEDULER_TYPE);
}

bool cz_schedule_takes(cz_schedule_type type, cz_key_id id)
{
    return is_in(type, params[id].taken_by);
}

bool cz_schedule_needs_total(cz_schedule_type type)
{
    return is_in(type, ENDING);
}

/* Some types take a key only so that one config serves several. */
static bool is_used(cz_schedule_type type, cz_key_id id)
{
    if (id == CZ_KEY_TOTAL_STEPS)
        return cz_schedule_needs_total(type);
    return cz_schedule_takes(type, id) && type != CZ_SCHEDULE_CONSTANT;
}

static void check_warmup_curve(const cz_config *config, cz_notes *faults)
{
    const cz_schedule_type type = cz_config_schedule_type(config);
    if (!cz_config_is_set(config, CZ_KEY_WARMUP_TYPE))
        return;
    const cz_curve curve = (cz_curve)cz_config_number(config, CZ_KEY_WARMUP_TYPE);
    const char *choices = NULL;
    if (is_in(type, WARMUPS) && curve > CZ_CURVE_LINEAR)
        choices = "\"log\" or \"linear\"";
    if (type == CZ_SCHEDULE_WARMUP_STABLE_DECAY && curve == CZ_CURVE_LOG)
        choices = "\"linear\", \"cosine\" or \"1-sqrt\"";
    if (choices)
        cz_notes_add(faults, CZ_ERR_CONFIG, "%s, which the schedule %s lacks; make it %s",
                     cz_config_describe(config, CZ_KEY_WARMUP_TYPE).text,
                     cz_choice_name(CZ_KEY_SCHEDULER_TYPE, (int)type), choices);
}

void cz_scheduler_check(const cz_config *config, cz_notes *faults)
{
    if (!cz_config_is_set(config, CZ_KEY_SCHEDULER_TYPE))
        return;
    const cz_schedule_type type = cz_config_schedule_type(config);
    for (cz_key_id id = CZ_KEY_FIRST_SCHEDULE; id <= CZ_KEY_LAST_SCHEDULE; id++) {
        /* A caller may fill in the length of the run, whatever the schedule is. */
        const bool is_filled = id == CZ_KEY_TOTAL_STEPS && config->values[id].line == 0;
        if (cz_config_is_set(config, id) && !is_filled && !cz_schedule_takes(type, id))
            cz_notes_add(faults, CZ_ERR_CONFIG,
                         "%s, but the schedule %s does not take it; remove it, or choose another "
                         "schedule",
                         cz_config_describe(config, id).text,
                         cz_choice_name(CZ_KEY_SCHEDULER_TYPE, (int)type));
    }
    check_warmup_curve(config, faults);
    if (cz_config_is_set(config, CZ_KEY_MIN_LR) && cz_config_is_set(config, CZ_KEY_MIN_LR_RATE))
        cz_notes_add(faults, CZ_ERR_CONFIG, "%s and %s; keep one",
                     cz_config_describe(config, CZ_KEY_MIN_LR).text,
                     cz_config_describe(config, CZ_KEY_MIN_LR_RATE).text);
}

static void note_missing(const cz_config *config, cz_key_id id, const char *other, cz_notes *faults)
{
    const bool is_keyword = id >= CZ_KEY_NUM_CYCLES;
    cz_notes_add(faults, CZ_ERR_CONFIG, "%s, which needs %s%s; add it%s",
                 cz_config_describe(config, CZ_KEY_SCHEDULER_TYPE).text, cz_key_of(id)->path, other,
                 is_keyword ? " there, or to zero_train's --lr_scheduler_kwargs" : "");
}

/* In DeepSpeed, the default of the key `id` silently replaces the optimizer's rate. */
static void check_default_rate(const cz_config *config, cz_key_id id, cz_notes *faults)
{
    const cz_key *key = cz_key_of(id);
    if (config->values[id].state != CZ_KEY_IS_ABSENT || !cz_config_is_set(config, CZ_KEY_LR) ||
        cz_config_number(config, CZ_KEY_LR) == key->fallback)
        return;
    cz_notes_add(faults, CZ_ERR_CONFIG,
                 "%s, but %s goes by %s, whose default is %s; set that key to the rate you mean",
                 cz_config_describe(config, CZ_KEY_LR).text,
                 cz_choice_name(CZ_KEY_SCHEDULER_TYPE, (int)cz_config_schedule_type(config)),
                 key->path, cz_double_text(key->fallback).text);
}

static void check_whole(const cz_config *config, cz_notes *faults)
{
    const cz_schedule_type type = cz_config_schedule_type(config);
    const bool has_type = config->values[CZ_KEY_SCHEDULER_TYPE].state != CZ_KEY_IS_ABSENT;
    for (cz_key_id id = CZ_KEY_FIRST_SCHEDULE; id <= CZ_KEY_LAST_SCHEDULE; id++) {
        if (is_in(type, params[id].needed_by) && config->values[id].state == CZ_KEY_IS_ABSENT)
            note_missing(config, id, "", faults);
        if (!has_type && id != CZ_KEY_TOTAL_STEPS && cz_config_is_set(config, id))
            cz_notes_add(faults, CZ_ERR_CONFIG, "%s, but there is no schedule; add scheduler.type",
                         cz_config_describe(config, id).text);
    }
    if (is_in(type, FLOORED) && !cz_config_is_set(config, CZ_KEY_MIN_LR) &&
        !cz_config_is_set(config, CZ_KEY_MIN_LR_RATE))
        note_missing(config, CZ_KEY_MIN_LR, " or min_lr_rate", faults);
    if (type == CZ_SCHEDULE_WARMUP_DECAY_LR)
        check_default_rate(config, CZ_KEY_WARMUP_MAX_LR, faults);
    if (type == CZ_SCHEDULE_RANGE_TEST)
        check_default_rate(config, CZ_KEY_RANGE_MIN_LR, faults);
}

/* A key's value, or the default that may follow from the type and from other keys. */
static double number_of(const cz_config *config, cz_key_id id)
{
    const cz_schedule_type type = cz_config_schedule_type(config);
    const double warmup = cz_config_number(config, CZ_KEY_WARMUP_STEPS);
    const double plain = cz_config_number(config, id);
    /* DeepSpeed refuses 0, and treats 1 as the shortest warmup. */
    if (id == CZ_KEY_WARMUP_STEPS && is_in(type, WARMUPS))
        return cz_config_is_set(config, id) ? fmax(1, plain) : DEEPSPEED_WARMUP_STEPS;
    if (cz_config_is_set(config, id))
        return plain;
    switch (id) {
    case CZ_KEY_WARMUP_TYPE:
        return is_in(type, WARMUPS) ? CZ_CURVE_LOG : CZ_CURVE_LINEAR;
    case CZ_KEY_WARMUP_MAX_LR:
        return type == CZ_SCHEDULE_WARMUP_LR ? cz_config_number(config, CZ_KEY_LR) : plain;
    case CZ_KEY_CYCLE_FALL_STEPS:
        return cz_config_number(config, CZ_KEY_CYCLE_RISE_STEPS);
    case CZ_KEY_CYCLE_FALL_STAIRS:
        return cz_config_number(config, CZ_KEY_CYCLE_RISE_STAIRS);
    case CZ_KEY_NUM_CYCLES:
        return type == CZ_SCHEDULE_COSINE_WITH_RESTARTS ? 1 : plain;
    case CZ_KEY_WARMUP_LR_RATE:
        return 1 / fmax(1, warmup);
    case CZ_KEY_TIMESCALE:
        return warmup > 0 ? warmup : TIMESCALE_WITHOUT_WARMUP;
    default:
        return plain;
    }
}

static void store(const cz_config *config, cz_key_id id, cz_schedule *schedule)
{
    const cz_key *key = cz_key_of(id);
    const cz_group_rates *list = &config->values[id].list;
    const double number = number_of(config, id);
    void *field = (char *)schedule + params[id].offset;
    if (key->kind == CZ_RULE_BOOLEAN)
        *(bool *)field = number != 0;
    else if (key->kind == CZ_RULE_CHOICE)
        *(cz_curve *)field = (cz_curve)number;
    else if (key->kind == CZ_RULE_RATE)
        *(cz_group_rates *)field = list->count > 0 ? *list : (cz_group_rates){.values = {number}};
    else if (key->range->whole)
        *(uint64_t *)field = (uint64_t)number;
    else
        *(double *)field = number;
}

/* min_lr becomes a fraction of the peak, as it does in the Trainer. */
static void resolve_end(const cz_config *config, cz_schedule *schedule, cz_notes *faults)
{
    const bool is_polynomial = schedule->type == CZ_SCHEDULE_POLYNOMIAL;
    const cz_key_id id = is_polynomial ? CZ_KEY_LR_END : CZ_KEY_MIN_LR;
    const double end = schedule->end_rate;
    if (is_polynomial ? end >= schedule->peak_rate : end > schedule->peak_rate)
        cz_notes_add(faults, CZ_ERR_CONFIG,
                     "%s, which ends at %s = %s, but the peak rate is only %s; lower that key",
                     cz_config_describe(config, CZ_KEY_SCHEDULER_TYPE).text, cz_key_of(id)->path,
                     cz_double_text(end).text, cz_double_text(schedule->peak_rate).text);
    else if (!is_polynomial && end > 0)
        schedule->end_ratio = end / schedule->peak_rate;
    schedule->end_rate = is_polynomial ? end : 0;
}

cz_schedule cz_scheduler_resolve(const cz_config *config, cz_notes *faults)
{
    const cz_schedule_type type = cz_config_schedule_type(config);
    cz_schedule schedule = {.type = type, .peak_rate = cz_config_number(config, CZ_KEY_LR)};
    check_whole(config, faults);
    for (cz_key_id id = CZ_KEY_FIRST_SCHEDULE; id <= CZ_KEY_LAST_SCHEDULE; id++) {
        if (is_used(type, id))
            store(config, id, &schedule);
    }
    schedule.has_stable_steps = cz_config_is_set(config, CZ_KEY_STABLE_STEPS);
    if (cz_schedule_takes(type, CZ_KEY_WARMUP_MAX_LR))
        schedule.peak_rate = schedule.high.values[0];
    resolve_end(config, &schedule, faults);
    return schedule;
}

cz_key_value cz_scheduler_value(const cz_schedule *schedule, cz_key_id id)
{
    if (!is_used(schedule->type, id) || id == CZ_KEY_MIN_LR ||
        (id == CZ_KEY_STABLE_STEPS && !schedule->has_stable_steps))
        return (cz_key_value){0};
    const cz_key *key = cz_key_of(id);
    const void *field = (const char *)schedule + params[id].offset;
    cz_key_value value = {.state = CZ_KEY_IS_SET};
    if (key->kind == CZ_RULE_BOOLEAN) {
        value.number = *(const bool *)field;
    } else if (key->kind == CZ_RULE_CHOICE) {
        value.number = *(const cz_curve *)field;
    } else if (key->kind == CZ_RULE_RATE) {
        value.list = *(const cz_group_rates *)field;
        value.number = value.list.values[0];
    } else {
        value.number =
            key->range->whole ? (double)*(const uint64_t *)field : *(const double *)field;
    }
    return value;
}
