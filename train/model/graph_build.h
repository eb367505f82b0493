/* Builds the model: the embedding, the family's blocks and the task's head. That gives each unit
 * its graph, and the model its list of tensors. The blocks are defined in train/model/families/. */
#ifndef CZ_TRAIN_MODEL_GRAPH_BUILD_H
#define CZ_TRAIN_MODEL_GRAPH_BUILD_H

#include "train/model/tensors.h"

/* Refuses a task that the model cannot do, and a LoRA target that matches nothing. */
cz_status cz_model_list_tensors(const cz_model_config *config, cz_model_tensors *out,
                                cz_error *err);

#endif
