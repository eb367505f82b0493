#include "train/args/auto_config.h"

#include <math.h>
#include <stdio.h>

#include "core/text.h"
#include "zero/config/rules.h"
#include "zero/config/syntax.h"

typedef struct filler {
    cz_config *config;
    const cz_train_options *options;
    cz_notes faults;
} filler;

/* How firmly the options hold a value. */
typedef enum claim {
    CLAIM_AUTO,  /* A default, for a key that is "auto". */
    CLAIM_UNSET, /* A default that also replaces DeepSpeed's own, for a key that is omitted. */
    CLAIM_GIVEN,
} claim;

static claim claim_of(bool given, bool if_omitted)
{
    if (given)
        return CLAIM_GIVEN;
    return if_omitted ? CLAIM_UNSET : CLAIM_AUTO;
}

static void offer_value(filler *f, cz_key_id id, cz_key_value value, const char *flag,
                        claim strength)
{
    const bool is_open = strength == CLAIM_AUTO ? cz_config_is_auto(f->config, id)
                                                : !cz_config_is_set(f->config, id);
    if (strength != CLAIM_GIVEN && !is_open)
        return;
    char origin[sizeof value.origin];
    snprintf(origin, sizeof origin, "%s%s", strength == CLAIM_GIVEN ? "" : "the default ", flag);
    const cz_key *key = cz_key_of(id);
    cz_error fault;
    const cz_status status =
        cz_config_fill(f->config, key->path, cz_key_value_text(key, &value).text, origin, &fault);
    if (status != CZ_OK)
        cz_notes_add(&f->faults, status, "%s", fault.message);
}

static void offer(filler *f, cz_key_id id, double number, const char *flag, claim strength)
{
    offer_value(f, id, (cz_key_value){.number = number}, flag, strength);
}

static size_t largest_divisor(size_t value, size_t limit)
{
    while (limit > 1 && value % limit != 0)
        limit--;
    return limit;
}

/* The rows of a rank's micro-batch, as the flags have them. */
static size_t micro_batch_rows(filler *f, size_t n_ranks)
{
    const size_t rows = f->options->per_device_train_batch_size;
    if (!f->options->split_batches)
        return rows;
    if (rows % n_ranks == 0)
        return rows / n_ranks;
    cz_notes_add(&f->faults, CZ_ERR_CONFIG,
                 "split_batches cannot divide a batch of %zu among %zu ranks; make "
                 "--per_device_train_batch_size a multiple of the ranks",
                 rows, n_ranks);
    return rows;
}

static void fill_batch(filler *f, size_t n_ranks)
{
    static const char micro_flag[] = "--per_device_train_batch_size";
    const cz_train_options *options = f->options;
    const cz_config *config = f->config;
    const size_t micro = micro_batch_rows(f, n_ranks);
    /* With a literal total, a default could contradict it: what is unknown follows from it. */
    const bool has_total = cz_config_is_set(config, CZ_KEY_TOTAL_BATCH);
    if (options->given.per_device_train_batch_size || !has_total)
        offer(f, CZ_KEY_MICRO_BATCH, (double)micro, micro_flag,
              claim_of(options->given.per_device_train_batch_size, true));

    if (has_total && !options->given.gradient_accumulation_steps &&
        cz_config_is_auto(config, CZ_KEY_ACCUMULATION)) {
        const size_t rank_rows = (size_t)cz_config_number(config, CZ_KEY_TOTAL_BATCH) / n_ranks;
        offer(f, CZ_KEY_MICRO_BATCH, (double)largest_divisor(rank_rows, micro), micro_flag,
              CLAIM_UNSET);
    } else if (options->given.gradient_accumulation_steps ||
               !(has_total && cz_config_is_set(config, CZ_KEY_MICRO_BATCH))) {
        offer(f, CZ_KEY_ACCUMULATION, (double)options->gradient_accumulation_steps,
              "--gradient_accumulation_steps",
              claim_of(options->given.gradient_accumulation_steps, true));
    }
}

/* Two flags share the key, and the one that was not given must not contradict the file. */
static void fill_betas(filler *f)
{
    const cz_given_options *given = &f->options->given;
    cz_key_value betas = f->config->values[CZ_KEY_BETAS];
    if (given->adam_beta1 || betas.state != CZ_KEY_IS_SET)
        betas.number = f->options->adam_beta1;
    if (given->adam_beta2 || betas.state != CZ_KEY_IS_SET)
        betas.second = f->options->adam_beta2;
    const char *flag = given->adam_beta1 ? "--adam_beta1" : "--adam_beta2";
    if (given->adam_beta1 == given->adam_beta2)
        flag = "--adam_beta1 with --adam_beta2";
    offer_value(f, CZ_KEY_BETAS, betas, flag,
                claim_of(given->adam_beta1 || given->adam_beta2, true));
}

/* Two keys share the flag. Without it, a literal in either also holds for the other. */
static void fill_rate(filler *f, bool has_optimizer)
{
    const bool given = f->options->given.learning_rate;
    double rate = f->options->learning_rate;
    if (!given && cz_config_is_set(f->config, CZ_KEY_LR))
        rate = cz_config_number(f->config, CZ_KEY_LR);
    else if (!given && cz_config_is_set(f->config, CZ_KEY_WARMUP_MAX_LR))
        rate = cz_config_number(f->config, CZ_KEY_WARMUP_MAX_LR);
    offer(f, CZ_KEY_LR, rate, "--learning_rate", claim_of(given, !has_optimizer));
    if (cz_schedule_takes(cz_config_schedule_type(f->config), CZ_KEY_WARMUP_MAX_LR))
        offer(f, CZ_KEY_WARMUP_MAX_LR, rate, "--learning_rate", claim_of(given, false));
    if (cz_config_schedule_type(f->config) == CZ_SCHEDULE_ONE_CYCLE)
        offer(f, CZ_KEY_CYCLE_MAX_LR, rate, "--learning_rate", CLAIM_AUTO);
}

static void fill_optimizer(filler *f)
{
    const cz_train_options *options = f->options;
    const bool has_optimizer = cz_config_is_set(f->config, CZ_KEY_OPTIMIZER);
    fill_rate(f, has_optimizer);
    fill_betas(f);
    offer(f, CZ_KEY_EPS, options->adam_epsilon, "--adam_epsilon",
          claim_of(options->given.adam_epsilon, !has_optimizer));
    offer(f, CZ_KEY_WEIGHT_DECAY, options->weight_decay, "--weight_decay",
          claim_of(options->given.weight_decay, !has_optimizer));
    offer(f, CZ_KEY_CLIPPING, options->max_grad_norm, "--max_grad_norm",
          claim_of(options->given.max_grad_norm, !options->deepspeed));
}

static void fill_keyword(filler *f, const cJSON *member, const char *origin, bool given)
{
    const cz_key *key = cz_key_find("scheduler.params", member->string);
    if (!key || (key->id != CZ_KEY_WARMUP_TYPE && key->id < CZ_KEY_NUM_CYCLES)) {
        const cz_key *meant = key ? NULL : cz_key_nearest("scheduler.params", member->string);
        cz_notes_add(&f->faults, CZ_ERR_CONFIG,
                     "%s has \"%.100s\", which no schedule of the Trainer's takes there; %s%s%s",
                     origin, member->string, meant ? "did you mean " : "remove it",
                     meant ? meant->path : "", meant ? "?" : "");
        return;
    }
    if (!given && cz_config_is_set(f->config, key->id))
        return;
    cz_error fault;
    const cz_status status =
        cz_config_fill(f->config, key->path, cz_json_excerpt(member).text, origin, &fault);
    if (status != CZ_OK)
        cz_notes_add(&f->faults, status, "%s", fault.message);
}

/* The members of --lr_scheduler_kwargs are keys of scheduler.params. */
static void fill_keywords(filler *f)
{
    const cz_train_options *options = f->options;
    const bool given = options->lr_scheduler_kwargs != NULL;
    const char *text = given ? options->lr_scheduler_kwargs : options->inherited_scheduler_kwargs;
    const char *origin = given ? "--lr_scheduler_kwargs" : "the Trainer's lr_scheduler_kwargs";
    if (!*text || (!given && cz_config_schedule_type(f->config) != options->lr_scheduler_type))
        return;
    cJSON *keywords = NULL;
    cz_error fault;
    const cz_status status = cz_relaxed_json_parse(text, origin, &keywords, &fault);
    if (status != CZ_OK)
        cz_notes_add(&f->faults, status, "%s", fault.message);
    else if (!cJSON_IsObject(keywords))
        cz_notes_add(&f->faults, CZ_ERR_CONFIG,
                     "%s is %s; make it a JSON object, such as '{\"num_cycles\": 2}'", origin,
                     cz_json_excerpt(keywords).text);
    else
        for (const cJSON *member = keywords->child; member; member = member->next)
            fill_keyword(f, member, origin, given);
    cJSON_Delete(keywords);
}

size_t cz_steps_of(double steps_or_share, size_t total_steps)
{
    return (size_t)(steps_or_share < 1 ? ceil(steps_or_share * (double)total_steps)
                                       : steps_or_share);
}

/* As in the Trainer, --warmup_steps wins over --warmup_ratio. */
static bool warmup_is_share(const cz_train_options *options)
{
    return options->warmup_steps > 0 ? options->warmup_steps < 1 : options->warmup_ratio > 0;
}

static void fill_warmup(filler *f, size_t total_steps)
{
    const cz_train_options *options = f->options;
    const cz_schedule_type type = cz_config_schedule_type(f->config);
    const bool if_omitted = !cz_schedule_is_deepspeed(type);
    const cz_given_options *given = &options->given;
    const bool by_ratio =
        options->warmup_steps == 0 && (given->warmup_ratio || options->warmup_ratio > 0);
    const double n_steps = by_ratio ? ceil(options->warmup_ratio * (double)total_steps)
                                    : (double)cz_steps_of(options->warmup_steps, total_steps);
    /* To DeepSpeed's schedules, 0 and 1 both mean the shortest warmup. */
    const bool is_the_same = !if_omitted && n_steps <= 1 &&
                             cz_config_is_set(f->config, CZ_KEY_WARMUP_STEPS) &&
                             cz_config_number(f->config, CZ_KEY_WARMUP_STEPS) <= 1;
    if (type == CZ_SCHEDULE_CONSTANT)
        offer(f, CZ_KEY_WARMUP_STEPS, 0, "--warmup_steps", CLAIM_AUTO);
    else if (cz_schedule_takes(type, CZ_KEY_WARMUP_STEPS) && !is_the_same)
        offer(f, CZ_KEY_WARMUP_STEPS, n_steps, by_ratio ? "--warmup_ratio" : "--warmup_steps",
              claim_of(by_ratio ? given->warmup_ratio : given->warmup_steps, if_omitted));
}

static void fill_length(filler *f, size_t total_steps)
{
    const cz_train_options *options = f->options;
    const bool by_steps = options->max_steps > 0;
    if (cz_schedule_needs_total(cz_config_schedule_type(f->config)))
        offer(f, CZ_KEY_TOTAL_STEPS, (double)total_steps,
              by_steps ? "--max_steps" : "--num_train_epochs",
              claim_of(by_steps || options->given.num_train_epochs, true));
    if (warmup_is_share(options))
        fill_warmup(f, total_steps);
}

cz_status cz_fill_from_options(cz_config *config, const cz_train_options *options, size_t n_ranks,
                               cz_error *err)
{
    const cz_given_options *given = &options->given;
    filler f = {.config = config, .options = options};
    offer(&f, CZ_KEY_STAGE, (double)options->zero_stage, "--zero_stage",
          claim_of(given->zero_stage, !options->deepspeed));
    offer(&f, CZ_KEY_BF16, options->bf16, "--bf16", claim_of(given->bf16, false));
    offer(&f, CZ_KEY_FP16, options->fp16, "--fp16", claim_of(given->fp16, false));
    fill_batch(&f, n_ranks);
    offer(&f, CZ_KEY_DROP_LAST, options->dataloader_drop_last, "--dataloader_drop_last",
          claim_of(given->dataloader_drop_last, false));
    /* The flag cannot name a schedule of DeepSpeed's, so one in the file overrides it. */
    if (!cz_schedule_is_deepspeed(cz_config_schedule_type(config))) {
        offer(&f, CZ_KEY_SCHEDULER_TYPE, options->lr_scheduler_type, "--lr_scheduler_type",
              claim_of(given->lr_scheduler_type, true));
        fill_keywords(&f);
    }
    fill_optimizer(&f);
    if (!warmup_is_share(options))
        fill_warmup(&f, 0);
    if (options->max_steps > 0)
        fill_length(&f, (size_t)options->max_steps);
    return cz_notes_raise(&f.faults, err);
}

cz_status cz_fill_run_length(cz_config *config, const cz_train_options *options, size_t total_steps,
                             cz_error *err)
{
    filler f = {.config = config, .options = options};
    fill_length(&f, total_steps);
    return cz_notes_raise(&f.faults, err);
}

void cz_fill_stand_ins(cz_config *config)
{
    filler f = {.config = config};
    if (cz_schedule_needs_total(cz_config_schedule_type(config)))
        offer(&f, CZ_KEY_TOTAL_STEPS, 1, "length", CLAIM_UNSET);
    if (cz_schedule_takes(cz_config_schedule_type(config), CZ_KEY_WARMUP_STEPS))
        offer(&f, CZ_KEY_WARMUP_STEPS, 0, "warmup", CLAIM_AUTO);
}
