/* Every key of a DeepSpeed config, and what czero does with it. */
#ifndef CZ_ZERO_CONFIG_KEYS_H
#define CZ_ZERO_CONFIG_KEYS_H

#include <czero/core.h>

/* The keys whose values are kept. Old names share the id of the present one. */
typedef enum cz_key_id {
    CZ_KEY_NONE = 0,
    CZ_KEY_TOTAL_BATCH,
    CZ_KEY_MICRO_BATCH,
    CZ_KEY_ACCUMULATION,
    CZ_KEY_CLIPPING,
    CZ_KEY_DROP_LAST,

    CZ_KEY_OPTIMIZER, /* The block: its value is 1 if the file has one. */
    CZ_KEY_OPTIMIZER_TYPE,
    CZ_KEY_LR,
    CZ_KEY_BETAS,
    CZ_KEY_EPS,
    CZ_KEY_WEIGHT_DECAY,
    CZ_KEY_BIAS_CORRECTION,
    CZ_KEY_ADAM_W_MODE,
    CZ_KEY_TORCH_ADAM,

    CZ_KEY_SCHEDULER_TYPE,
    CZ_KEY_TOTAL_STEPS,
    CZ_KEY_WARMUP_STEPS,
    CZ_KEY_WARMUP_TYPE,
    CZ_KEY_WARMUP_MIN_LR,
    CZ_KEY_WARMUP_MAX_LR,
    CZ_KEY_WARMUP_MIN_RATIO,
    CZ_KEY_COS_MIN_RATIO,
    CZ_KEY_CYCLE_MIN_LR,
    CZ_KEY_CYCLE_MAX_LR,
    CZ_KEY_CYCLE_RISE_STEPS,
    CZ_KEY_CYCLE_FALL_STEPS,
    CZ_KEY_CYCLE_RISE_STAIRS,
    CZ_KEY_CYCLE_FALL_STAIRS,
    CZ_KEY_CYCLE_DECAY_STEPS,
    CZ_KEY_CYCLE_RATE_DECAY,
    CZ_KEY_CYCLE_MOMENTUM,
    CZ_KEY_CYCLE_MIN_MOM,
    CZ_KEY_CYCLE_MAX_MOM,
    CZ_KEY_CYCLE_MOM_GROWTH,
    CZ_KEY_RANGE_MIN_LR,
    CZ_KEY_RANGE_STEPS,
    CZ_KEY_RANGE_GROWTH,
    CZ_KEY_RANGE_STAIRCASE,
    CZ_KEY_NUM_CYCLES, /* From here on, the Trainer's lr_scheduler_kwargs. */
    CZ_KEY_MIN_LR,
    CZ_KEY_MIN_LR_RATE,
    CZ_KEY_WARMUP_LR_RATE,
    CZ_KEY_LR_END,
    CZ_KEY_POWER,
    CZ_KEY_TIMESCALE,
    CZ_KEY_DECAY_STEPS,
    CZ_KEY_STABLE_STEPS,
    CZ_KEY_DECAY_TYPE,
    CZ_KEY_MIN_LR_RATIO,

    CZ_KEY_FP16,
    CZ_KEY_LOSS_SCALE,
    CZ_KEY_INITIAL_SCALE_POWER,
    CZ_KEY_LOSS_SCALE_WINDOW,
    CZ_KEY_HYSTERESIS,
    CZ_KEY_CONSECUTIVE_HYSTERESIS,
    CZ_KEY_MIN_LOSS_SCALE,
    CZ_KEY_BF16,
    CZ_KEY_CHECK_OVERFLOW,
    CZ_KEY_SUM_DTYPE,
    CZ_KEY_COMM_DTYPE,

    CZ_KEY_STAGE,
    CZ_KEY_OFFLOAD_OPTIMIZER,
    CZ_KEY_OPTIMIZER_NVME_PATH,
    CZ_KEY_OFFLOAD_RATIO,
    CZ_KEY_OFFLOAD_PARAM,
    CZ_KEY_PARAM_NVME_PATH,
    CZ_KEY_IGNORE_UNUSED,
    CZ_KEY_LOAD_FROM_FP32,
    CZ_KEY_GATHER_ON_SAVE,
    CZ_KEY_MAX_LIVE,
    CZ_KEY_MAX_REUSE,
    CZ_KEY_DECAY_ALL,
    CZ_KEY_8BIT_STATE,
    CZ_KEY_OVERLAP_UPDATE,
    CZ_KEY_COUNT,
} cz_key_id;

/* The range of the keys in scheduler.params. */
#define CZ_KEY_FIRST_SCHEDULE CZ_KEY_TOTAL_STEPS
#define CZ_KEY_LAST_SCHEDULE CZ_KEY_MIN_LR_RATIO

/* The values of CZ_KEY_OPTIMIZER_TYPE. */
enum {
    CZ_OPTIMIZER_ADAMW,
    CZ_OPTIMIZER_ADAM,
};

typedef enum cz_key_kind {
    /* Accepted without effect, whatever it holds. */
    CZ_RULE_HINT = 0,

    /* Objects that hold further keys. An unknown one is an error, or in an open block a warning. */
    CZ_RULE_BLOCK,
    CZ_RULE_OPEN_BLOCK,

    /* Honoured. */
    CZ_RULE_BOOLEAN,
    CZ_RULE_NUMBER,
    CZ_RULE_RATE,   /* A number, or a list with one for each group. */
    CZ_RULE_SHARED, /* A number, or a list that repeats it for each group. */
    CZ_RULE_PAIR,
    CZ_RULE_CHOICE,
    CZ_RULE_PATH, /* Absent if it is off, as a feature is: launchers write "none" there. */

    /* Features that czero lacks: refused, unless they are off. */
    CZ_RULE_FEATURE,  /* Off if false, 0, "none", empty or not "enabled". */
    CZ_RULE_SWITCHED, /* A block that is off unless an "enabled" somewhere in it is true. */
    CZ_RULE_SIZE,     /* Off up to 1. */
    CZ_RULE_FIXED,    /* Off if it is `usual`. */
} cz_key_kind;

typedef struct cz_bounds {
    double min;
    double max;
    bool whole;
    const char *text; /* "a number from 0 to 1" */
} cz_bounds;

typedef struct cz_choice {
    const char *name; /* NULL ends a list. */
    int value;        /* The first choice with a value gives that value its name. */
} cz_choice;

typedef struct cz_key {
    const char *path;
    cz_key_kind kind;
    cz_key_id id;
    const char *other_name; /* A second spelling of the path's last part. */

    double fallback;       /* The value when the key is absent. */
    bool auto_is_fallback; /* Also when it is "auto" and nobody filled it. */
    const cz_bounds *range;
    const cz_choice *choices;
    const char *usual;

    /* What to use instead of a feature that is refused, or of a name that is not among `choices`.
     * Without it, such a name is a mistake. */
    const char *remedy;
} cz_key;

#define CZ_MAX_KEYS 256

extern const cz_key cz_keys[];
extern const size_t cz_n_keys;

const cz_key *cz_key_of(cz_key_id id); /* Under its present name. */

/* The key called `name` in the block with that path ("" for the top level), or NULL. */
const cz_key *cz_key_find(const char *block, const char *name);

/* The key that was probably meant by an unknown name in a block, or NULL. It may be in another. */
const cz_key *cz_key_nearest(const char *block, const char *name);

const char *cz_choice_name(cz_key_id id, int value);

#endif
