/* The optimizer's step: finishes the accumulation, takes the norm, checks for overflow, clips and
 * updates. step.c has that order, and each part has a file of its own. */
#ifndef CZ_ZERO_STEP_STEP_H
#define CZ_ZERO_STEP_STEP_H

#include <czero/engine.h>

#include "optim/loss_scale.h"
#include "zero/step/segments.h"

/* The most of a tensor's name that a notice shows. */
#define CZ_NOTICE_NAME_NBYTES 200

typedef struct cz_step_state {
    uint64_t n_steps; /* Skipped ones included. */
    uint64_t n_skipped;
    uint64_t n_updates; /* The position in the learning rate's schedule. */
    cz_loss_scale loss_scale;
    bool *used;        /* By tensor: a gradient was asked for in this step. */
    char notice[1024]; /* For cz_step_result; empty if there is nothing to say. */

    bool has_ended_early_reduce;
    bool *is_unreduced; /* By flat parameter, once the pass has ended: on any rank. */

    double *sums_of_squares; /* By tensor: of the part of its gradient that this rank owns. */
    cz_segment_list list;    /* Scratch. */

    /* Of the last update. Offload reads these, the hyperparameters and each tensor's `n_updates`
     * until it has ended. */
    bool *updated; /* By tensor. */
    double grad_factor;
} cz_step_state;

cz_status cz_step_state_init(cz_engine *engine, cz_error *err);
void cz_step_state_clear(cz_step_state *state);

#endif
