/* Fills "auto" from a trainer's arguments, for zero_train and for czero.hf. Most arguments fill
 * their key and no more. The rules here are for the keys that depend on each other. */
#include "zero/config/fill_auto.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "core/text.h"
#include "zero/config/rules.h"
#include "zero/config/scheduler.h"
#include "zero/config/syntax.h"

/* The arguments that have a rule of their own. */
typedef enum rule {
    MICRO_BATCH,
    ACCUMULATION,
    LEARNING_RATE,
    BETA1,
    BETA2,
    EPS,
    WEIGHT_DECAY,
    OPTIMIZER_STATE,
    SCHEDULER_TYPE,
    SCHEDULER_PARAMS,
    WARMUP_STEPS,
    TOTAL_STEPS,
    N_RULES,
} rule;

static const char *const rule_keys[N_RULES] = {
    [MICRO_BATCH] = "train_micro_batch_size_per_gpu",
    [ACCUMULATION] = "gradient_accumulation_steps",
    [LEARNING_RATE] = "optimizer.params.lr",
    [BETA1] = "optimizer.params.betas[0]",
    [BETA2] = "optimizer.params.betas[1]",
    [EPS] = "optimizer.params.eps",
    [WEIGHT_DECAY] = "optimizer.params.weight_decay",
    [OPTIMIZER_STATE] = "czero.optimizer_state",
    [SCHEDULER_TYPE] = "scheduler.type",
    [SCHEDULER_PARAMS] = "scheduler.params",
    [WARMUP_STEPS] = "scheduler.params.warmup_num_steps",
    [TOTAL_STEPS] = "scheduler.params.total_num_steps",
};

typedef struct filler {
    cz_config *config;
    cz_fill_options options;
    const cz_config_argument *arguments[N_RULES]; /* NULL where the caller has none. */
    cz_notes faults;
} filler;

/* What an argument that was not given does for a key that the config omits. */
typedef enum omitted_key {
    LEAVE_OMITTED, /* The key keeps DeepSpeed's default. */
    FILL_OMITTED,
} omitted_key;

static void fill(filler *f, const char *key, const char *json, const char *origin)
{
    cz_error fault;
    const cz_status status = cz_config_fill(f->config, key, json, origin, &fault);
    if (status != CZ_OK)
        cz_notes_add(&f->faults, status, "%s", fault.message);
}

static bool default_applies(const filler *f, cz_key_id id, omitted_key omitted)
{
    if (cz_config_is_set(f->config, id))
        return f->options.defaults_must_agree;
    return cz_config_is_auto(f->config, id) ||
           (omitted == FILL_OMITTED && !f->options.has_own_optimizer);
}

static void offer_json(filler *f, cz_key_id id, const cz_config_argument *argument,
                       const char *json, omitted_key omitted)
{
    if (!argument->given && !default_applies(f, id, omitted))
        return;
    const bool is_known_default = !argument->given && !f->options.defaults_must_agree;
    cz_phrase origin;
    snprintf(origin.text, sizeof origin.text, "%s%.200s", is_known_default ? "the default " : "",
             argument->name);
    fill(f, cz_key_of(id)->path, json, origin.text);
}

/* Fills the key `id` if the argument, which may be NULL, has a say in it. */
static void offer(filler *f, cz_key_id id, const cz_config_argument *argument, omitted_key omitted)
{
    if (!argument)
        return;
    cz_phrase json;
    if (argument->text)
        snprintf(json.text, sizeof json.text, "\"%s\"", argument->text);
    else
        snprintf(json.text, sizeof json.text, "%s", cz_double_text(argument->value).text);
    offer_json(f, id, argument, json.text, omitted);
}

static void offer_default(filler *f, cz_key_id id, const char *name, double value,
                          omitted_key omitted)
{
    offer(f, id, &(cz_config_argument){.name = name, .value = value}, omitted);
}

static bool is_given(const filler *f, rule which)
{
    return f->arguments[which] && f->arguments[which]->given;
}

/* Whether a value in the config overrules the argument. */
static bool yields(const filler *f, rule which)
{
    return !is_given(f, which) && !f->options.defaults_must_agree;
}

/* The largest divisor of `value` up to `limit`, and at least 1. */
static size_t largest_divisor(size_t value, double limit)
{
    size_t divisor = (size_t)fmax(1, fmin(limit, (double)value));
    while (divisor > 1 && value % divisor != 0)
        divisor--;
    return divisor;
}

/* A default could contradict a train_batch_size in the config. Then a size that was not given is
 * left open, and follows from the total when the config is resolved. */
static void fill_batch(filler *f)
{
    const cz_config *config = f->config;
    const cz_config_argument *micro = f->arguments[MICRO_BATCH];
    const bool has_total = cz_config_is_set(config, CZ_KEY_TOTAL_BATCH);
    if (!has_total || !yields(f, MICRO_BATCH))
        offer(f, CZ_KEY_MICRO_BATCH, micro, FILL_OMITTED);

    if (!has_total || !yields(f, ACCUMULATION)) {
        offer(f, CZ_KEY_ACCUMULATION, f->arguments[ACCUMULATION], FILL_OMITTED);
        return;
    }
    if (cz_config_is_set(config, CZ_KEY_MICRO_BATCH))
        return;
    if (micro && cz_config_is_auto(config, CZ_KEY_ACCUMULATION)) {
        const size_t total = (size_t)cz_config_number(config, CZ_KEY_TOTAL_BATCH);
        const size_t rows = largest_divisor(total / f->options.n_ranks, micro->value);
        offer_default(f, CZ_KEY_MICRO_BATCH, micro->name, (double)rows, FILL_OMITTED);
    } else {
        offer(f, CZ_KEY_ACCUMULATION, f->arguments[ACCUMULATION], FILL_OMITTED);
    }
}

/* Several keys hold the peak rate. Unless it was given, a value in one also holds for the rest. */
static void fill_learning_rate(filler *f, bool fills_optimizer, omitted_key omitted)
{
    const cz_config *config = f->config;
    if (!f->arguments[LEARNING_RATE])
        return;
    cz_config_argument rate = *f->arguments[LEARNING_RATE];
    if (yields(f, LEARNING_RATE) && cz_config_is_set(config, CZ_KEY_LR))
        rate.value = cz_config_number(config, CZ_KEY_LR);
    else if (yields(f, LEARNING_RATE) && cz_config_is_set(config, CZ_KEY_WARMUP_MAX_LR))
        rate.value = cz_config_number(config, CZ_KEY_WARMUP_MAX_LR);
    if (fills_optimizer)
        offer(f, CZ_KEY_LR, &rate, omitted);

    /* The caller's own optimizer may have another rate, which an omitted peak should follow. */
    rate.given = rate.given && !f->options.has_own_optimizer;
    const cz_schedule_type type = cz_config_schedule_type(config);
    if (cz_schedule_takes(type, CZ_KEY_WARMUP_MAX_LR))
        offer(f, CZ_KEY_WARMUP_MAX_LR, &rate, LEAVE_OMITTED);
    if (type == CZ_SCHEDULE_ONE_CYCLE && cz_config_is_auto(config, CZ_KEY_CYCLE_MAX_LR))
        offer_default(f, CZ_KEY_CYCLE_MAX_LR, rate.name, rate.value, LEAVE_OMITTED);
}

/* Two arguments share the key, and the one that was not given must not contradict the config. */
static void fill_betas(filler *f)
{
    const cz_config_argument *beta1 = f->arguments[BETA1];
    const cz_config_argument *beta2 = f->arguments[BETA2];
    if (!beta1 || !beta2)
        return;
    const cz_key_value *held = &f->config->values[CZ_KEY_BETAS];
    const bool is_set = held->state == CZ_KEY_IS_SET;
    const cz_key_value betas = {
        .number = is_set && yields(f, BETA1) ? held->number : beta1->value,
        .second = is_set && yields(f, BETA2) ? held->second : beta2->value,
    };
    cz_phrase name;
    if (yields(f, BETA1) == yields(f, BETA2))
        snprintf(name.text, sizeof name.text, "%s with %s", beta1->name, beta2->name);
    else
        snprintf(name.text, sizeof name.text, "%s", beta1->given ? beta1->name : beta2->name);
    const cz_config_argument both = {.name = name.text, .given = beta1->given || beta2->given};
    offer_json(f, CZ_KEY_BETAS, &both, cz_key_value_text(cz_key_of(CZ_KEY_BETAS), &betas).text,
               FILL_OMITTED);
}

/* Within an optimizer block, an omitted key keeps DeepSpeed's default. */
static void fill_optimizer(filler *f)
{
    const bool has_block = cz_config_is_set(f->config, CZ_KEY_OPTIMIZER);
    const bool fills_optimizer = has_block || !f->options.has_own_optimizer;
    const omitted_key omitted = has_block ? LEAVE_OMITTED : FILL_OMITTED;
    fill_learning_rate(f, fills_optimizer, omitted);
    if (!fills_optimizer)
        return;
    fill_betas(f);
    offer(f, CZ_KEY_EPS, f->arguments[EPS], omitted);
    offer(f, CZ_KEY_WEIGHT_DECAY, f->arguments[WEIGHT_DECAY], omitted);
}

static void warn_of_4bit_state(cz_config *config, const char *name)
{
    static const char text[] = "asks for 4-bit state, and gets czero's 8-bit state";
    if (strstr(config->lasting_warnings.text, text)) /* From an earlier call. */
        return;
    cz_notes_add(&config->lasting_warnings, CZ_OK, "%s %s", name, text);
    cz_config_review(config);
}

/* The Trainer's names for AdamW also say how its state is kept. */
static void fill_optimizer_state(filler *f)
{
    if (!f->arguments[OPTIMIZER_STATE])
        return;
    cz_config_argument state = *f->arguments[OPTIMIZER_STATE];
    if (state.text && strstr(state.text, "adamw")) {
        const bool is_4bit = strstr(state.text, "4bit");
        if (is_4bit)
            warn_of_4bit_state(f->config, state.name);
        state.text = cz_choice_name(CZ_KEY_8BIT_STATE, is_4bit || strstr(state.text, "8bit"));
    }
    offer(f, CZ_KEY_8BIT_STATE, &state, LEAVE_OMITTED);
}

static void fill_scheduler_param(filler *f, const cJSON *member)
{
    const cz_config_argument *params = f->arguments[SCHEDULER_PARAMS];
    const cz_key *key = cz_key_find(params->key, member->string);
    if (!key || (key->id != CZ_KEY_WARMUP_TYPE && key->id < CZ_KEY_NUM_CYCLES)) {
        const cz_key *meant = key ? NULL : cz_key_nearest(params->key, member->string);
        cz_notes_add(&f->faults, CZ_ERR_CONFIG,
                     "%s has \"%.100s\", which no schedule of the Trainer's takes there; %s%s%s",
                     params->name, member->string, meant ? "did you mean " : "remove it",
                     meant ? meant->path : "", meant ? "?" : "");
        return;
    }
    if (!yields(f, SCHEDULER_PARAMS) || !cz_config_is_set(f->config, key->id))
        fill(f, key->path, cz_json_excerpt(member).text, params->name);
}

static bool config_has_other_schedule(const filler *f)
{
    const cz_config_argument *type = f->arguments[SCHEDULER_TYPE];
    const int held = (int)cz_config_schedule_type(f->config);
    return type && type->text &&
           strcmp(type->text, cz_choice_name(CZ_KEY_SCHEDULER_TYPE, held)) != 0;
}

/* The members of the Trainer's lr_scheduler_kwargs are keys of scheduler.params. If they were not
 * given, they only go with the caller's type of schedule. */
static void fill_scheduler_params(filler *f)
{
    const cz_config_argument *params = f->arguments[SCHEDULER_PARAMS];
    if (!params || !params->text || (!params->given && config_has_other_schedule(f)))
        return;
    cJSON *object = NULL;
    cz_error fault;
    const cz_status status = cz_relaxed_json_parse(params->text, params->name, &object, &fault);
    if (status != CZ_OK)
        cz_notes_add(&f->faults, status, "%s", fault.message);
    else if (!cJSON_IsObject(object))
        cz_notes_add(&f->faults, CZ_ERR_CONFIG,
                     "%s is %s; make it a JSON object, such as '{\"num_cycles\": 2}'", params->name,
                     cz_json_excerpt(object).text);
    else
        for (const cJSON *member = object->child; member; member = member->next)
            fill_scheduler_param(f, member);
    cJSON_Delete(object);
}

static void fill_warmup(filler *f)
{
    const cz_config *config = f->config;
    const cz_config_argument *warmup = f->arguments[WARMUP_STEPS];
    if (!warmup)
        return;
    const cz_schedule_type type = cz_config_schedule_type(config);
    const bool is_deepspeed = cz_schedule_is_deepspeed(type);
    /* To DeepSpeed's schedules, 0 and 1 both mean the shortest warmup. */
    if (is_deepspeed && warmup->value <= 1 && cz_config_is_set(config, CZ_KEY_WARMUP_STEPS) &&
        cz_config_number(config, CZ_KEY_WARMUP_STEPS) <= 1)
        return;
    /* A schedule without a warmup ignores the argument, unless every argument must agree. */
    const bool must_agree = f->options.defaults_must_agree;
    if (type == CZ_SCHEDULE_CONSTANT && !must_agree)
        offer_default(f, CZ_KEY_WARMUP_STEPS, warmup->name, 0, LEAVE_OMITTED);
    else if (cz_schedule_takes(type, CZ_KEY_WARMUP_STEPS) || (must_agree && warmup->given))
        offer(f, CZ_KEY_WARMUP_STEPS, warmup, is_deepspeed ? LEAVE_OMITTED : FILL_OMITTED);
}

static void fill_scheduler(filler *f)
{
    if (f->options.has_own_optimizer && !cz_config_is_set(f->config, CZ_KEY_SCHEDULER_TYPE))
        return;
    /* The Trainer's arguments cannot name a schedule of DeepSpeed's, so one in the config wins. */
    if (!cz_schedule_is_deepspeed(cz_config_schedule_type(f->config))) {
        offer(f, CZ_KEY_SCHEDULER_TYPE, f->arguments[SCHEDULER_TYPE], FILL_OMITTED);
        fill_scheduler_params(f);
    }
    fill_warmup(f);
    const cz_schedule_type type = cz_config_schedule_type(f->config);
    if (cz_schedule_needs_total(type) ||
        (f->options.defaults_must_agree && cz_schedule_takes(type, CZ_KEY_TOTAL_STEPS)))
        offer(f, CZ_KEY_TOTAL_STEPS, f->arguments[TOTAL_STEPS], FILL_OMITTED);
}

/* N_RULES if the key has no rule of its own. */
static rule rule_of(const char *key)
{
    rule which = MICRO_BATCH;
    while (which < N_RULES && strcmp(rule_keys[which], key) != 0)
        which++;
    return which;
}

static void fill_plain_key(filler *f, const cz_config_argument *argument)
{
    const cz_key *key = NULL;
    cz_error fault;
    if (cz_config_find_key(argument->key, &key, &fault) != CZ_OK)
        cz_notes_add(&f->faults, fault.status, "%s", fault.message);
    else if (key->id == CZ_KEY_NONE)
        cz_notes_add(&f->faults, CZ_ERR_ARGUMENT, "czero keeps no value for %s; leave %s out",
                     key->path, argument->name);
    else
        offer(f, key->id, argument, LEAVE_OMITTED);
}

static cz_status sort_arguments(filler *f, cz_error *err)
{
    for (size_t i = 0; i < f->options.n_arguments; i++) {
        const cz_config_argument *argument = &f->options.arguments[i];
        if (!argument->key || !argument->name)
            return cz_fail(err, CZ_ERR_ARGUMENT, "argument %zu needs a key and a name", i);
        const rule which = rule_of(argument->key);
        if (which == N_RULES)
            continue;
        if (f->arguments[which])
            return cz_fail(err, CZ_ERR_ARGUMENT, "%s and %s both fill %s; leave one out",
                           f->arguments[which]->name, argument->name, argument->key);
        f->arguments[which] = argument;
    }
    if (!f->arguments[BETA1] != !f->arguments[BETA2])
        return cz_fail(err, CZ_ERR_ARGUMENT, "only one of the betas has an argument; give both");
    return CZ_OK;
}

cz_status cz_config_fill_auto(cz_config *config, const cz_fill_options *options, cz_error *err)
{
    filler f = {.config = config, .options = CZ_FILL_OPTIONS_INIT};
    CZ_TRY(cz_sized_read(&f.options, options, "cz_fill_options", err));
    if (f.options.n_ranks == 0)
        return cz_fail(err, CZ_ERR_ARGUMENT, "cz_fill_options.n_ranks is 0; give 1 or more");
    CZ_TRY(sort_arguments(&f, err));

    fill_batch(&f);
    fill_scheduler(&f); /* Its type decides which keys the learning rate fills. */
    fill_optimizer(&f);
    fill_optimizer_state(&f);
    for (size_t i = 0; i < f.options.n_arguments; i++) {
        if (rule_of(f.options.arguments[i].key) == N_RULES)
            fill_plain_key(&f, &f.options.arguments[i]);
    }
    return cz_notes_raise(&f.faults, err);
}

void cz_config_fill_placeholders(cz_config *config)
{
    filler f = {.config = config};
    const cz_schedule_type type = cz_config_schedule_type(config);
    if (cz_schedule_needs_total(type))
        offer_default(&f, CZ_KEY_TOTAL_STEPS, "length", 1, FILL_OMITTED);
    if (cz_schedule_takes(type, CZ_KEY_WARMUP_STEPS))
        offer_default(&f, CZ_KEY_WARMUP_STEPS, "warmup", 0, LEAVE_OMITTED);
}
