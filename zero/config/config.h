/* Inside a cz_config: the values of its keys, for code that fills or resolves them. */
#ifndef CZ_ZERO_CONFIG_CONFIG_H
#define CZ_ZERO_CONFIG_CONFIG_H

#include <czero/config.h>

#include "zero/config/notes.h"
#include "zero/config/values.h"

struct cz_config {
    char *name; /* The file's path, or "the config". */
    cz_key_value values[CZ_KEY_COUNT];
    cz_notes lasting_warnings; /* About single keys of the file, and single arguments. */
    cz_notes warnings;         /* Those, and what the values as they now stand add. */
    cz_phrase answer;          /* Of cz_config_get(). */
};

static inline bool cz_config_is_set(const cz_config *config, cz_key_id id)
{
    return config->values[id].state == CZ_KEY_IS_SET;
}

static inline bool cz_config_is_auto(const cz_config *config, cz_key_id id)
{
    return config->values[id].state == CZ_KEY_IS_AUTO;
}

/* The key's value if it is set, and else its fallback. */
static inline double cz_config_number(const cz_config *config, cz_key_id id)
{
    return cz_config_is_set(config, id) ? config->values[id].number : cz_key_of(id)->fallback;
}

static inline bool cz_config_is_on(const cz_config *config, cz_key_id id)
{
    return cz_config_number(config, id) != 0;
}

/* Whether zero_train decays biases and norm weights too. As in the Trainer, an optimizer block
 * does that, unless the config says otherwise. */
static inline bool cz_config_decays_all(const cz_config *config)
{
    return cz_config_is_set(config, CZ_KEY_DECAY_ALL) ? cz_config_is_on(config, CZ_KEY_DECAY_ALL)
                                                      : cz_config_is_set(config, CZ_KEY_OPTIMIZER);
}

/* The key with a path such as "optimizer.params.lr". A block is an error. */
cz_status cz_config_find_key(const char *path, const cz_key **out, cz_error *err);

/* A key that is set, with its source: "optimizer.params.lr is 0.001 (ds.json, line 4)". */
cz_phrase cz_config_describe(const cz_config *config, cz_key_id id);

#endif
