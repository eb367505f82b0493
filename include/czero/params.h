/* The declaration of a model's parameters. Every rank declares the whole model, in one order. */
#ifndef CZERO_PARAMS_H
#define CZERO_PARAMS_H

#include <czero/core.h>

typedef struct cz_params cz_params;

/* Parameters that share a learning rate and a weight decay. A group may stay empty. */
typedef struct cz_group {
    size_t size;
    double rate_factor;  /* Times the config's scheduled learning rate. */
    double decay_factor; /* Times the config's weight decay. */
} cz_group;

#define CZ_GROUP_INIT                                                                              \
    {                                                                                              \
        .size = sizeof(cz_group), .rate_factor = 1, .decay_factor = 1                              \
    }

typedef struct cz_param {
    size_t size;
    const char *name;
    cz_shape shape;
    size_t group;
    /* What is gathered and reduced together, such as one transformer block. Units are numbered
     * from 0, below 2^20. Give a tensor that several layers share a unit of its own. */
    size_t unit;
    bool frozen; /* It gets no gradient and no optimizer state, and never changes. */
} cz_param;

#define CZ_PARAM_INIT                                                                              \
    {                                                                                              \
        .size = sizeof(cz_param)                                                                   \
    }

CZ_API cz_status cz_params_create(cz_params **out, cz_error *err);
CZ_API void cz_params_destroy(cz_params *params);

/* Groups and tensors are numbered from 0 in the order added. Add a group before its tensors. */
CZ_API cz_status cz_params_add_group(cz_params *params, const cz_group *group, cz_error *err);
CZ_API cz_status cz_params_add(cz_params *params, const cz_param *param, cz_error *err);

/* Gives a tensor one more name, under which it also appears in checkpoints. */
CZ_API cz_status cz_params_tie(cz_params *params, size_t tensor, const char *name, cz_error *err);

/* Puts a unit on a pipeline stage, after its tensors were added. A unit that is put on
 * several is shared between them, and one that is put on none is on the first. */
CZ_API cz_status cz_params_place(cz_params *params, size_t unit, size_t stage, cz_error *err);

/* Freezes or unfreezes a tensor, by any of its names. For an engine's, see cz_engine_freeze(). */
CZ_API cz_status cz_params_freeze(cz_params *params, const char *name, bool frozen, cz_error *err);

/* A tensor's declaration, under its first name, which belongs to `params`. False past the last. */
CZ_API bool cz_params_get(const cz_params *params, size_t tensor, cz_param *out);

#endif
