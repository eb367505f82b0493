"""Batch norm's statistics as a step found them, for a checkpoint from the middle of that step."""

import torch
from torch import nn


def _version(layer: nn.Module) -> tuple[int, ...]:
    """PyTorch counts a script's writes into these, and not those of batch norm itself."""
    pair = (layer.running_mean, layer.running_var)
    return tuple(number for tensor in pair for number in (id(tensor), tensor._version))


def _layers(model: nn.Module) -> list[nn.Module]:
    return [part for part in model.modules() if isinstance(part, nn.modules.batchnorm._BatchNorm)]


def has_batch_norm(module: nn.Module) -> bool:
    return bool(_layers(module))


class BatchNormSnapshot:
    """Other buffers may be large, and their modules' writes look like the script's."""

    def __init__(self, model: nn.Module) -> None:
        self._layers = _layers(model)
        self._versions: dict[nn.Module, tuple[int, ...]] = {}
        self._copies: dict[nn.Module, dict[torch.Tensor, torch.Tensor]] = {}

    def take(self) -> None:
        layers = [layer for layer in self._layers if layer.running_mean is not None]
        self._versions = {layer: _version(layer) for layer in layers}
        self._copies = {
            layer: {buffer: buffer.clone() for buffer in layer.buffers(recurse=False)}
            for layer in layers
        }

    def clear(self) -> None:
        self._copies = {}

    def copies(self) -> dict[torch.Tensor, torch.Tensor]:
        """The copies by buffer, except of layers that the script has since loaded or reset."""
        return {
            buffer: copy
            for layer, copies in self._copies.items()
            if layer.running_mean is not None and _version(layer) == self._versions[layer]
            for buffer, copy in copies.items()
        }
