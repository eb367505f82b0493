"""What libraries call before they save a state dict themselves."""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only


def clone_tensors_for_torch_save(item: Any, device: torch.device | str = "cpu") -> Any:  # noqa: ANN401
    """Copies the tensors in `item`, since torch.save() writes the whole storage of a view."""
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to(device, copy=True), item)
