"""Which parameter each adapter of PEFT's target_parameters changes, as zero_to_fp32 must know.

ckpt/hf/lora/parameters.h describes the record.
"""

import json

from torch import nn


def describe(model: nn.Module, adapter: str) -> dict[str, bytes]:
    """A tag's file on that, if the model has such adapters."""
    record = {}
    for name, layer in model.named_modules():
        if type(layer).__name__ == "ParamWrapper" and adapter in layer.lora_A:
            is_stack = layer.get_param().dim() == 3
            # Older releases of PEFT take all experts for transposed ones.
            is_plain = getattr(layer, "_did_swap_in_out_features", False)
            record[f"{name}.lora_A.{adapter}.weight"] = {
                "parameter": layer.parameter_name,
                "experts": layer.num_experts if is_stack else 0,
                "transposed": is_stack and not is_plain,
            }
    return {"lora_parameters.json": json.dumps(record, indent=2).encode()} if record else {}
