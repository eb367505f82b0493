/* A DeepSpeed JSON config. Keys are named by their path, as in "optimizer.params.lr". */
#ifndef CZERO_CONFIG_H
#define CZERO_CONFIG_H

#include <czero/core.h>

typedef struct cz_config cz_config;

/* Reads and checks a file, or the text of one. Errors name the file, the key and the remedy. */
CZ_API cz_status cz_config_load(const char *path, cz_config **out, cz_error *err);
CZ_API cz_status cz_config_parse(const char *json, cz_config **out, cz_error *err);
CZ_API void cz_config_destroy(cz_config *config);

/* Gives a key that is "auto" or absent its value, written as JSON: "3e-4", "[0.9, 0.999]".
 * If the config already holds another value, the error names both, and `origin`: where the new
 * one came from, such as "--learning_rate". */
CZ_API cz_status cz_config_fill(cz_config *config, const char *key, const char *json_value,
                                const char *origin, cz_error *err);

/* One of a trainer's arguments, and the key that it fills. Three keys are special. Each beta is an
 * argument of its own, "optimizer.params.betas[0]" and "[1]". "scheduler.params" takes the
 * Trainer's lr_scheduler_kwargs, with a JSON object as its text. And "czero.optimizer_state" also
 * takes the Trainer's optim, such as "adamw_8bit". */
typedef struct cz_config_argument {
    const char *key;
    const char *name; /* For messages: "--learning_rate". */
    double value;     /* 1 or 0 for a boolean. */
    const char *text; /* In place of `value` for a key that takes a name, and otherwise NULL. */
    bool given;       /* The user chose the value. Otherwise it is the trainer's default. */
} cz_config_argument;

typedef struct cz_fill_options {
    size_t size;
    const cz_config_argument *arguments; /* At most one for each key. */
    size_t n_arguments;
    size_t n_ranks; /* That share a batch. */
    /* For a caller that cannot tell whether the user typed a value that equals the default. */
    bool defaults_must_agree;
    /* The caller brings an optimizer and a scheduler where the config has no such block. So an
     * omitted block stays omitted, and no default fills an omitted key. */
    bool has_own_optimizer;
} cz_fill_options;

#define CZ_FILL_OPTIONS_INIT                                                                       \
    {                                                                                              \
        .size = sizeof(cz_fill_options), .n_ranks = 1                                              \
    }

/* Fills a config from a trainer's arguments, as zero_train and czero.hf do. Not collective.
 *
 * An argument that was given fills its key if that is "auto" or omitted, and must agree with a
 * value there. A default fills "auto", and yields to a value. It also fills omitted batch sizes,
 * total_num_steps, and the keys of an optimizer or scheduler block that is omitted as a whole. The
 * argument for optimizer.params.lr also fills the schedule's peak rate.
 *
 * Call it again with more arguments once the length of the run is known. The error lists every
 * contradiction, and the other keys are filled nevertheless. */
CZ_API cz_status cz_config_fill_auto(cz_config *config, const cz_fill_options *options,
                                     cz_error *err);

/* The value of a key that czero honours, as JSON; "\"auto\"" if it is that, and NULL if it is
 * absent. The block "optimizer" gives "true" if there is one. The text lasts until the config's
 * next call. */
CZ_API const char *cz_config_get(cz_config *config, const char *key);

/* What the config holds that has no effect, such as an unknown top-level key: one warning a line,
 * or "". Show them once it is filled. The text belongs to the config, and a fill may change it. */
CZ_API const char *cz_config_warnings(const cz_config *config);

#endif
