/* Adapters on bare parameters, such as fused experts: PEFT's target_parameters. Their names do not
 * tell which parameter they adapt, so the Python package keeps that in lora_parameters.json:
 *
 *     {NAME OF AN A: {"parameter": "down_proj", "experts": 8, "transposed": false}, ...}
 *
 * "experts" is 0 for a matrix. Experts are [outputs, inputs] each, unless they are transposed. */
#ifndef CZ_CKPT_HF_LORA_PARAMETERS_H
#define CZ_CKPT_HF_LORA_PARAMETERS_H

#include "ckpt/hf/lora/alpha.h"

#define CZ_LORA_PARAMETERS "lora_parameters.json"

/* Aims the modules that the adapter's record lists at their parameters. */
cz_status cz_lora_aim_at_parameters(const cz_ckpt *ckpt, const cz_adapter *adapter,
                                    cz_lora_module *modules, size_t n_modules, cz_error *err);

#endif
