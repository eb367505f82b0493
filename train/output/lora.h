/* A run's LoRA adapter, as PEFT describes and saves one. */
#ifndef CZ_TRAIN_OUTPUT_LORA_H
#define CZ_TRAIN_OUTPUT_LORA_H

#include "train/setup/inputs.h"

/* Refuses an adapter's folder, or a tag of one, where a whole model is needed. */
cz_status cz_lora_refuse_as_model(cz_repo *repo, cz_error *err);

/* Refuses a run whose adapter would have no base to go with. */
cz_status cz_lora_check_base(const cz_inputs *inputs, cz_error *err);

/* Appends adapter_config.json. The tensors must be listed. */
cz_status cz_lora_describe(const cz_inputs *inputs, cz_string *json, cz_error *err);

/* Refuses a checkpoint whose adapter is not the one that `json` describes. That is NULL for a run
 * without LoRA. */
cz_status cz_lora_check_resumed(const cz_ckpt *resumed, const char *json, cz_error *err);

/* The adapter's tensors among the model's, under the names with which PEFT saves them. `*out` owns
 * `model`. Close it also after a failure. */
cz_status cz_lora_open_adapter(cz_table *model, cz_table **out, cz_error *err);

#endif
