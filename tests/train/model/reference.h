/* GPT-2 in double precision, put together from the ops' twins. */
#ifndef CZ_TESTS_TRAIN_MODEL_REFERENCE_H
#define CZ_TESTS_TRAIN_MODEL_REFERENCE_H

#include "tests/train/ops/twins.h"
#include "train/model/model.h"

/* The loss, summed over the targets. `weights` has an array for each tensor. */
double reference_loss(const cz_model_config *config, double *const *weights, const cz_batch *batch,
                      cz_model_mode mode);

#endif
