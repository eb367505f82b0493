/* The frequencies of rotary positions. */
#ifndef CZ_TRAIN_MODEL_ROTARY_H
#define CZ_TRAIN_MODEL_ROTARY_H

#include "core/error.h"

struct cJSON;

typedef struct cz_rotary {
    double theta;  /* 0: the model's positions are not rotary. */
    double factor; /* Slows the rotation. */
    /* If these are not 0, as in Llama 3, `factor` slows only the pairs that make fewer rotations
     * than `few_rotations` within `original_length`, and in part those that make up to
     * `many_rotations`. */
    double few_rotations;
    double many_rotations;
    double original_length;
} cz_rotary;

/* From the object of config.json, in the old or the new spelling. */
cz_status cz_rotary_read(const struct cJSON *root, size_t n_positions, cz_rotary *out,
                         cz_error *err);

/* Fills `out[head_width / 2]`. */
void cz_rotary_frequencies(const cz_rotary *rotary, size_t head_width, float *out);

#endif
