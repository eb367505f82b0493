/* Keeps zero_to_fp32 from giving a run's folder a model that the folder's results do not
 * describe. */
#ifndef CZ_TOOLS_ZERO_TO_FP32_RESULTS_H
#define CZ_TOOLS_ZERO_TO_FP32_RESULTS_H

#include "ckpt/ckpt.h"

/* Fails if `output` would become the model of such a folder, unless the checkpoint's
 * `weights` are all of that very model. */
cz_status cz_check_results(const char *output, const cz_ckpt *ckpt, cz_table *weights,
                           const cz_weights_options *options, cz_error *err);

#endif
