"""For libraries that save a state dict themselves."""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only


def clone_tensors_for_torch_save(item: Any, device: torch.device | str = "cpu") -> Any:  # noqa: ANN401
    """Copies the tensors in `item`, since torch.save() writes the whole storage of a view."""
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to(device, copy=True), item)


def forget_unused_conversions(model: torch.nn.Module) -> None:
    """Makes save_pretrained() write the names that from_pretrained() read, in stage 3 too.

    It undoes the conversions that were noted on loading. For stage 3, transformers notes all that
    it knows, so a LayerNorm's weight would be saved as `gamma`, which other programs do not read.
    """
    for module in model.modules():
        rules = vars(module).get("_weight_conversions")
        if rules and all(hasattr(rule, "was_used") for rule in rules):
            module._weight_conversions = [rule for rule in rules if rule.was_used()]
