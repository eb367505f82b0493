/* Learning-rate schedules: the Hugging Face Trainer's, and DeepSpeed's five. */
#ifndef CZ_OPTIM_SCHEDULE_H
#define CZ_OPTIM_SCHEDULE_H

#include <czero/core.h>

typedef enum cz_schedule_type {
    CZ_SCHEDULE_CONSTANT = 0,
    CZ_SCHEDULE_CONSTANT_WITH_WARMUP,
    CZ_SCHEDULE_LINEAR,
    CZ_SCHEDULE_COSINE,
    CZ_SCHEDULE_COSINE_WITH_RESTARTS,
    CZ_SCHEDULE_COSINE_WITH_MIN_LR,
    CZ_SCHEDULE_COSINE_WARMUP_WITH_MIN_LR,
    CZ_SCHEDULE_POLYNOMIAL,
    CZ_SCHEDULE_INVERSE_SQRT,
    CZ_SCHEDULE_WARMUP_STABLE_DECAY,

    CZ_SCHEDULE_WARMUP_LR, /* From here on, DeepSpeed's. */
    CZ_SCHEDULE_WARMUP_DECAY_LR,
    CZ_SCHEDULE_WARMUP_COSINE_LR,
    CZ_SCHEDULE_ONE_CYCLE,
    CZ_SCHEDULE_RANGE_TEST,
} cz_schedule_type;

/* The shape of a warmup or a decay. */
typedef enum cz_curve {
    CZ_CURVE_LOG = 0,
    CZ_CURVE_LINEAR,
    CZ_CURVE_COSINE,
    CZ_CURVE_SQRT,
} cz_curve;

#define CZ_MAX_GROUP_RATES 64

/* A rate for each group, or with a count up to 1, the first for all. */
typedef struct cz_group_rates {
    size_t count;
    double values[CZ_MAX_GROUP_RATES];
} cz_group_rates;

/* OneCycle's shape. */
typedef struct cz_cycle {
    uint64_t rise_steps; /* At least 1. */
    uint64_t fall_steps;
    uint64_t rise_stairs; /* 0: a smooth line. */
    uint64_t fall_stairs;
    uint64_t decay_steps; /* The unit of time past the cycle. 0: no decay. */
    double rate_decay;
    bool moves_betas;
    double min_beta1;
    double max_beta1;
    double beta1_growth;
} cz_cycle;

/* LRRangeTest's shape. */
typedef struct cz_range_test {
    uint64_t steps; /* At least 1. */
    double growth;
    bool staircase;
} cz_range_test;

/* A type reads only its own fields. */
typedef struct cz_schedule {
    cz_schedule_type type;
    double peak_rate; /* The optimizer's lr. The types that have `low` go by that and `high`. */
    uint64_t warmup_steps;
    uint64_t total_steps;
    cz_curve warmup_curve; /* Warmup... and warmup_stable_decay; the others are linear. */
    double start_ratio;    /* Of the peak: WarmupCosineLR and cosine_warmup_with_min_lr. */
    double end_ratio;      /* Of the peak, where a cosine or warmup_stable_decay ends. */
    double n_cycles;       /* Of the Trainer's cosines. */

    double end_rate; /* polynomial */
    double power;
    uint64_t timescale;   /* inverse_sqrt: at least 1. */
    cz_curve decay_curve; /* warmup_stable_decay */
    uint64_t decay_steps;
    bool has_stable_steps; /* Otherwise its decay ends at `total_steps`. */
    uint64_t stable_steps;

    cz_group_rates low;  /* WarmupLR, WarmupDecayLR, OneCycle and LRRangeTest */
    cz_group_rates high; /* The first three of those. */
    cz_cycle cycle;
    cz_range_test range_test;
} cz_schedule;

/* Whether it is one of DeepSpeed's, rather than one of the Trainer's. */
static inline bool cz_schedule_is_deepspeed(cz_schedule_type type)
{
    return type >= CZ_SCHEDULE_WARMUP_LR;
}

/* A group's rate in the update that follows `n_updates` applied ones. */
double cz_schedule_rate(const cz_schedule *schedule, size_t group, uint64_t n_updates);

/* Replaces the betas of that update, if the schedule moves them. */
void cz_schedule_betas(const cz_schedule *schedule, uint64_t n_updates, double *beta1,
                       double *beta2);

#endif
