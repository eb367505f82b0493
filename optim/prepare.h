/* Works out an update's factors, the same way for every device. */
#ifndef CZ_OPTIM_PREPARE_H
#define CZ_OPTIM_PREPARE_H

#include <assert.h>
#include <math.h>

#include "core/numbers.h"
#include "optim/update.h"

static inline cz_update cz_prepare_update(const cz_adamw *adamw, const cz_segment *segment)
{
    assert(segment->step > 0);
    assert(!segment->blocks || segment->first % CZ_BLOCK_NUMEL == 0);
    const double step = (double)segment->step;
    const double correction1 = adamw->bias_correction ? 1 - pow(adamw->beta1, step) : 1;
    const double correction2 = adamw->bias_correction ? 1 - pow(adamw->beta2, step) : 1;
    const double decoupled_decay = adamw->l2_decay ? 0 : segment->weight_decay;
    return (cz_update){
        .numel = segment->numel,
        .grad = segment->grad,
        .master = segment->master,
        .exp_avg = segment->exp_avg,
        .exp_avg_sq = segment->exp_avg_sq,
        .weight = segment->weight,
        .blocks = segment->blocks,
        .noise_seed = cz_mix(cz_mix(segment->seed, 0), segment->step),
        .first_block = segment->first / CZ_BLOCK_NUMEL,
        .grad_dtype = adamw->grad_dtype,
        .weight_dtype = adamw->weight_dtype,
        .has_l2_decay = adamw->l2_decay && segment->weight_decay != 0,
        .moves_weights = segment->learning_rate != 0,
        .grad_factor = (float)adamw->grad_factor,
        .l2_decay = (float)segment->weight_decay,
        .beta1 = (float)adamw->beta1,
        .beta2 = (float)adamw->beta2,
        .one_minus_beta1 = (float)(1 - adamw->beta1),
        .one_minus_beta2 = (float)(1 - adamw->beta2),
        .shrink = (float)(1 - segment->learning_rate * decoupled_decay),
        .eps = (float)(adamw->eps * sqrt(correction2)),
        .step_size = (float)(segment->learning_rate * sqrt(correction2) / correction1),
    };
}

#endif
