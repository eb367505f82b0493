/* The factor by which PEFT multiplies each module's product. */
#ifndef CZ_CKPT_HF_LORA_ALPHA_H
#define CZ_CKPT_HF_LORA_ALPHA_H

#include "ckpt/hf/lora/adapter.h"

typedef struct cz_lora_module {
    char *name; /* In the model that PEFT wraps. */
    const cz_entry *a;
    const cz_entry *b;
    const cz_entry *bias; /* NULL without lora_bias. */
    bool is_embedding;
    /* Of PEFT's target_parameters. Then `name` is a parameter's, and the next two apply. */
    bool is_of_parameter;
    bool is_transposed;
    size_t n_experts; /* 0 for a matrix. */
    double scale;
} cz_lora_module;

/* Sets each scale from lora_alpha, alpha_pattern and use_rslora. A module's rank is that of its
 * tensors, so rank_pattern needs no matching. */
cz_status cz_lora_set_scales(const cz_adapter *adapter, cz_lora_module *modules, size_t n_modules,
                             cz_error *err);

#endif
