/* The LoRA adapter in a checkpoint of a PEFT model, under the names with which PEFT saves it. */
#ifndef CZ_CKPT_HF_LORA_ADAPTER_H
#define CZ_CKPT_HF_LORA_ADAPTER_H

#include "ckpt/hf/assemble.h"
#include "ckpt/hf/names.h"
#include "core/json.h"
#include "core/name_map.h"

#define CZ_ADAPTER_CONFIG "adapter_config.json"
#define CZ_ADAPTER_WEIGHTS_STEM "adapter_model."
#define CZ_ADAPTER_WEIGHTS "adapter_model.safetensors"
/* Beside an adapter, the model's config.json goes by this name, with its labels. Under its own,
 * transformers would take the folder for a whole model. */
#define CZ_BASE_CONFIG "base_config.json"

/* What PEFT puts before the names of the model that it wraps. */
#define CZ_PEFT_PREFIX "base_model.model."

typedef struct cz_adapter {
    cz_table *table;
    cJSON *config;
    char *config_path;
    cJSON *parameters;        /* For a merge, the record of parameters.h, if there is one. */
    const char *strip_prefix; /* That of the options. */
    /* The tensors of modules_to_save. Each is a copy, so it is not tied as its original is. */
    cz_name_map copies;
} cz_adapter;

/* What a tensor of the training is to the adapter. */
typedef enum cz_adapter_part {
    CZ_PART_OF_MODEL,
    CZ_PART_OF_ADAPTER,
    CZ_PART_COPY, /* Of modules_to_save. */
    CZ_PART_OF_ANOTHER_ADAPTER,
} cz_adapter_part;

/* Also gives the name under which PEFT saves the tensor. */
cz_adapter_part cz_adapter_classify(const char *trained_name, cz_name *saved_name);

/* A name of the training or of a saved adapter, without all that PEFT adds to those of the model:
 * "h.0.c_attn.weight", "h.0.c_attn.lora_A.weight". */
cz_name cz_adapter_unwrap(const char *name);

/* For a name of a lora_A, its layer's in the model: "h.0.c_attn". Empty for any other. */
cz_name cz_adapter_layer_of(const char *name);

/* Whether it is, or lies in, one that PEFT adds to the modules_to_save of every classifier. */
bool cz_adapter_always_saves(const char *module);

/* What makes a config more than factors of one rank and scale on linear layers, beside
 * modules_to_save. NULL if nothing does. */
const char *cz_adapter_variant(const cJSON *config);

/* Whether its start, such as PiSSA, changed the base's weights before the training. */
bool cz_adapter_changes_base(const cz_adapter *adapter);

bool cz_has_adapter(const cz_ckpt *ckpt);
/* Whether the checkpoint also holds the whole model under its adapter. */
bool cz_holds_base(const cz_ckpt *ckpt);

/* `adapter` is zeroed. Close it also after a failure. Of `notes` it fills in the warnings and the
 * adapter's path. */
cz_status cz_adapter_open(cz_ckpt *ckpt, const cz_weights_options *options, cz_adapter *adapter,
                          cz_assembly *notes, cz_error *err);
void cz_adapter_close(cz_adapter *adapter);

#endif
