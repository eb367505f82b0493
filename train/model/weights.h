/* The weights from which training starts, as tables with exactly the model's names. */
#ifndef CZ_TRAIN_MODEL_WEIGHTS_H
#define CZ_TRAIN_MODEL_WEIGHTS_H

#include <czero/table.h>

#include "train/log.h"
#include "train/model/graph_build.h"

/* The model's own weights, opened only if a checkpoint was saved without some. */
typedef struct cz_spare_weights {
    cz_status (*open)(void *context, cz_table **out, cz_error *err); /* NULL: there are none. */
    void *context;
} cz_spare_weights;

/* A view of a file's or a checkpoint's table, moments included, whatever prefix its names have. A
 * wrong shape is an error, and so is a missing tensor unless `spare` has it. But a tensor's novelty
 * may let it start from the seed, which is announced. Tensors that the model lacks get a warning.
 *
 * `spare` is NULL for a model's file, and not for a checkpoint, in which nothing that trains may be
 * new. The view owns `file`, which a failure closes at once. The view's first entry is never new,
 * so it has the file's dtype. */
cz_status cz_model_adapt_weights(const cz_model_tensors *tensors, cz_table *file,
                                 const cz_spare_weights *spare, uint64_t seed, const cz_log *log,
                                 cz_table **out, cz_error *err);

/* The same for a model's file and, unless NULL, an adapter's, which must have every factor. The
 * view owns both. */
cz_status cz_model_join_weights(const cz_model_tensors *tensors, cz_table *file, cz_table *adapter,
                                uint64_t seed, const cz_log *log, cz_table **out, cz_error *err);

bool cz_model_is_from_seed(const cz_table *adapted_weights, const cz_model_tensor *tensor);

/* New fp32 weights, distributed as transformers draws them. An element is a function of the seed,
 * its tensor's name and its index. */
cz_status cz_model_random_weights(const cz_model_tensors *tensors, uint64_t seed, cz_table **out,
                                  cz_error *err);

#endif
