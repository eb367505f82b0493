/* Builds the model: the embedding, the family's blocks and the task's head. That gives each unit
 * its graph, and the model its list of tensors. The blocks are defined in train/model/families/. */
#ifndef CZ_TRAIN_MODEL_GRAPH_BUILD_H
#define CZ_TRAIN_MODEL_GRAPH_BUILD_H

#include "train/model/tensors.h"

/* Call it once the task is set. As in PEFT, a copy of the embedding or the head is not tied. */
cz_status cz_model_set_lora(cz_model_config *config, const cz_lora *lora, cz_error *err);

/* Refuses a task that the model cannot do, and a name of LoRA's that matches nothing. */
cz_status cz_model_list_tensors(const cz_model_config *config, cz_model_tensors *out,
                                cz_error *err);

#endif
