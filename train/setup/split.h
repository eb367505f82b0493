/* Which of the model's units each pipeline stage computes. */
#ifndef CZ_TRAIN_SETUP_SPLIT_H
#define CZ_TRAIN_SETUP_SPLIT_H

#include "core/comm/comm.h"
#include "core/numbers.h"
#include "core/text.h"
#include "train/args/freeze.h"
#include "train/model/model.h"

/* Zeroed, it stands for no pipeline. */
typedef struct cz_split {
    size_t n_cuts;                              /* One less than the pipeline stages. */
    size_t first_units[CZ_MAX_PIPELINE_STAGES]; /* By pipeline stage. */
    double work[CZ_MAX_PIPELINE_STAGES];        /* Each one's fraction of it. */
} cz_split;

/* Follows --pipeline_split, or else balances the work. A tensor counts as training if it does in
 * any phase, so that a resumed run is split as it was. */
cz_status cz_split_make(const cz_train_options *options, const cz_model_config *config,
                        const cz_model_tensors *tensors, const cz_freezing *freezing,
                        size_t row_length, cz_split *out, cz_error *err);

/* Narrows a model to one pipeline stage's units. */
void cz_split_apply(const cz_split *split, size_t stage, cz_model *model);

/* The micro-batches whose activations a pipeline stage holds at once. */
static inline size_t cz_split_n_slots(const cz_split *split, size_t stage, size_t n_micro_batches)
{
    return cz_max(cz_min(split->n_cuts + 1 - stage, n_micro_batches), 1);
}

/* The fraction of a step that the ranks spend waiting for each other, by the estimate of the work.
 */
double cz_split_idle_share(const cz_split *split, size_t n_micro_batches);

/* Such as "embedding to layer 8". */
cz_label cz_split_stage_text(const cz_split *split, const cz_model_config *config, size_t stage);

#endif
