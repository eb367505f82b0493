/* The frequencies of rotary positions. */
#ifndef CZ_TRAIN_MODEL_ROTARY_H
#define CZ_TRAIN_MODEL_ROTARY_H

#include "core/error.h"

#define CZ_MAX_ROTARY_PAIRS ((size_t)512)

struct cJSON;

/* See cz_rotary_op. */
typedef struct cz_rotary {
    size_t n_pairs; /* 0: the model's positions are not rotary. */
    double scale;
    size_t longest_short_row;
    float frequencies[2 * CZ_MAX_ROTARY_PAIRS];
} cz_rotary;

/* Where config.json describes one kind of rotary positions. */
typedef struct cz_rotary_keys {
    const struct cJSON *root;
    const struct cJSON *objects[2]; /* Of parameters. The first wins, and each may be NULL. */
    const char *theta_key;          /* In the root, for a base that those lack. */
    double theta;                   /* For one that the root lacks too. */
    size_t head_width;
    size_t n_positions;
    size_t original_length; /* If it is not 0, it wins over the objects'. */
    /* As in Phi-3: a part of each head may rotate, and "su" and "yarn" are names of LongRoPE. */
    bool is_like_phi;
} cz_rotary_keys;

/* The keys of a model whose layers all rotate alike, in the old or the new spelling. */
cz_status cz_rotary_find_keys(const struct cJSON *root, size_t head_width, size_t n_positions,
                              cz_rotary_keys *out, cz_error *err);

cz_status cz_rotary_read(const cz_rotary_keys *keys, cz_rotary *out, cz_error *err);

#endif
