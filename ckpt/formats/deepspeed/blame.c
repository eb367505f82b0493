#include "ckpt/formats/deepspeed/blame.h"

#include "core/memory.h"

#define MAX_WEIGHT 7 /* Of one file. */
#define WEAK_HINT ". If one save did write both, zero_to_fp32 --allow_mismatch takes its masters"

typedef struct vote {
    uint64_t value;
    cz_ds_shard *shard;
    size_t total; /* The weight of all the votes for this value. */
} vote;

static bool is_sound(const cz_ds_shard *shard)
{
    return shard->has_stamp && !shard->fault;
}

static cz_status accuse(cz_ds_shard *shard, const cz_ds_shard *other, const char *reason,
                        bool is_weak, cz_error *err)
{
    const cz_status status = cz_fail(
        err, CZ_ERR_FORMAT, "%s is from another run or step than %s: %s" CZ_RESTORE_HINT "%s",
        shard->path, cz_base_name(other->path), reason, is_weak ? WEAK_HINT : "");
    return cz_ds_note_fault(shard, status, err);
}

static bool is_at_tag(const cz_ds_suspects *s, const cz_ds_shard *model)
{
    return s->tag_step != CZ_DS_UNKNOWN && model->stamp.facts[CZ_DS_STEP] == s->tag_step;
}

static bool are_in_step(const cz_ds_shard *a, const cz_ds_shard *b)
{
    return a->has_stamp && b->has_stamp && a->stamp.n_applied != CZ_DS_UNKNOWN &&
           a->stamp.n_applied == b->stamp.n_applied;
}

/* A file counts for more if the other file of its rank, and the tag's name, bear out its step. */
static size_t weigh(const cz_ds_suspects *s, const cz_ds_shard *shard)
{
    const bool is_model = shard->kind == CZ_DS_MODEL_FILE;
    const cz_ds_shard *model = shard->rank < s->n_models ? &s->shards[shard->rank] : s->model;
    const size_t at = s->n_models + shard->rank;
    const bool is_paired = at < s->count && are_in_step(model, &s->shards[at]);
    const bool fits_tag = is_model || is_paired ? is_at_tag(s, model)
                                                : s->tag_step != CZ_DS_UNKNOWN &&
                                                      shard->stamp.n_applied == s->tag_step;
    return 1 + 2 * (size_t)is_paired + 4 * (size_t)fits_tag;
}

/* If no optimizer file fits the model file, the model file is blamed, unless it alone has the step
 * that the tag is named after. */
static cz_status settle_misfits(const cz_ds_suspects *s, cz_error *err)
{
    const cz_ds_shard *witness = NULL;
    bool some_fit = false;
    bool some_in_step = false;
    for (size_t i = s->n_models; i < s->count; i++) {
        const cz_ds_shard *shard = &s->shards[i];
        if (!is_sound(shard))
            continue;
        witness = witness ? witness : shard;
        some_fit |= !shard->misfit;
        some_in_step |= are_in_step(shard, s->model);
    }
    const bool is_odd = witness && !some_fit && (some_in_step || !is_at_tag(s, s->model));
    if (is_odd)
        return accuse(s->model, witness, witness->misfit, witness->is_misfit_weak, err);

    /* A misfit with a model file that is bad says nothing. */
    for (size_t i = 0; i < s->count && !s->model->fault; i++) {
        cz_ds_shard *shard = &s->shards[i];
        if (!is_sound(shard) || !shard->misfit)
            continue;
        if (shard != s->model) {
            CZ_TRY(accuse(shard, s->model, shard->misfit, shard->is_misfit_weak, err));
            continue;
        }
        cz_error_set(err, CZ_ERR_FORMAT, "%s is from another run: %s" CZ_RESTORE_HINT, shard->path,
                     shard->misfit);
        CZ_TRY(cz_ds_note_fault(shard, CZ_ERR_FORMAT, err));
    }
    return CZ_OK;
}

static int compare_votes(const void *a, const void *b)
{
    const vote *left = a;
    const vote *right = b;
    if (left->value != right->value)
        return left->value < right->value ? -1 : 1;
    return (left->shard > right->shard) - (left->shard < right->shard);
}

/* The value of a fact that the rest of the tag goes with, or CZ_DS_UNKNOWN. */
static uint64_t find_fitting(const cz_ds_suspects *s, cz_ds_fact fact)
{
    if (fact == CZ_DS_WORLD_SIZE)
        return s->n_models;
    if (fact != CZ_DS_SHAPES)
        return CZ_DS_UNKNOWN;
    const uint64_t own = s->model->stamp.facts[fact];
    for (size_t i = s->n_models; i < s->count; i++) {
        if (is_sound(&s->shards[i]) && !s->shards[i].misfit)
            return own;
    }
    for (size_t i = 0; i < s->n_models; i++) {
        if (is_sound(&s->shards[i]) && s->shards[i].stamp.facts[fact] != own)
            return s->shards[i].stamp.facts[fact];
    }
    return CZ_DS_UNKNOWN;
}

/* Returns the number of votes, which are then sorted by value. */
static size_t collect_votes(const cz_ds_suspects *s, cz_ds_fact fact, vote *votes)
{
    size_t count = 0;
    for (size_t i = 0; i < s->count; i++) {
        cz_ds_shard *shard = &s->shards[i];
        if (is_sound(shard) && shard->stamp.facts[fact] != CZ_DS_UNKNOWN)
            votes[count++] = (vote){shard->stamp.facts[fact], shard, 0};
    }
    const uint64_t fitting = find_fitting(s, fact);
    qsort(votes, count, sizeof *votes, compare_votes);
    for (size_t first = 0, end = 0; first < count; first = end) {
        size_t total = votes[first].value == fitting ? MAX_WEIGHT : 0;
        for (; end < count && votes[end].value == votes[first].value; end++)
            total += weigh(s, votes[end].shard);
        for (size_t i = first; i < end; i++)
            votes[i].total = total;
    }
    return count;
}

static cz_status settle_fact(const cz_ds_suspects *s, cz_ds_fact fact, vote *votes, cz_error *err)
{
    const size_t count = collect_votes(s, fact, votes);
    const vote *best = NULL;
    const vote *rival = NULL; /* For another value, with as much weight. */
    for (size_t i = 0; i < count; i++) {
        if (!best || votes[i].total > best->total) {
            best = &votes[i];
            rival = NULL;
        } else if (!rival && votes[i].total == best->total && votes[i].value != best->value) {
            rival = &votes[i];
        }
    }
    for (size_t i = 0; i < count; i++) {
        const vote *other = votes[i].value == best->value ? rival : best;
        if (other)
            CZ_TRY(accuse(votes[i].shard, other->shard,
                          cz_ds_contrast(fact, votes[i].value, other->value).text,
                          cz_ds_is_weak(fact), err));
    }
    return CZ_OK;
}

cz_status cz_ds_blame(const cz_ds_suspects *suspects, cz_error *err)
{
    vote *votes = NULL;
    cz_status status;
    CZ_TRY(CZ_NEW(votes, suspects->count, err));

    /* Whether the model file is odd among its own kind decides what a misfit with it means. */
    cz_ds_fact fact = 0;
    for (; fact <= CZ_DS_FROZEN_SHAPES; fact++)
        CZ_TRY_CLEANUP(settle_fact(suspects, fact, votes, err));
    CZ_TRY_CLEANUP(settle_misfits(suspects, err));
    for (; fact < CZ_DS_N_FACTS; fact++)
        CZ_TRY_CLEANUP(settle_fact(suspects, fact, votes, err));

cleanup:
    free(votes);
    return status;
}
