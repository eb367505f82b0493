"""Layers that bitsandbytes has quantized. They keep their frozen weights, outside the engine.

Every rank holds those whole. A checkpoint has only samples of them, to tell another base by.
"""

from collections.abc import Mapping

import torch
from torch import nn

from czero.errors import ArgumentError, FormatError, UnsupportedError

Samples = Mapping[str, list[int]]

_CLASSES = ("Params4bit", "Int8Params")
_SAMPLE_NBYTES = 64
# Kernels for different devices may round a value that lies between two codes differently.
_MAX_DIFFERING = 0.01


def is_quantized(parameter: torch.Tensor | None) -> bool:
    return any(
        kind.__name__ in _CLASSES and kind.__module__.startswith("bitsandbytes.")
        for kind in type(parameter).__mro__
    )


def _first_difference(own: Samples, other: Samples) -> str | None:
    if odd := own.keys() ^ other.keys():
        return min(odd)
    counts = {
        name: sum(a != b for a, b in zip(own[name], other[name], strict=False)) for name in own
    }
    if sum(counts.values()) <= _MAX_DIFFERING * sum(map(len, own.values())):
        return None
    return max(counts, key=counts.__getitem__)


class QuantizedLayers:
    def __init__(self, model: nn.Module) -> None:
        self._layers = {
            f"{name}." if name else "": module
            for name, module in model.named_modules(remove_duplicate=False)
            if is_quantized(module._parameters.get("weight"))
        }
        # A frozen bias stays too, since its layer converts it to the type of each input.
        self._kept = {
            (layer, name): prefix + name
            for prefix, layer in self._layers.items()
            for name, parameter in layer._parameters.items()
            if parameter is not None and (name == "weight" or not parameter.requires_grad)
        }
        self.check_frozen()
        self.samples = {
            f"{prefix}weight": self._sample(prefix, layer) for prefix, layer in self._layers.items()
        }

    @staticmethod
    def _sample(prefix: str, layer: nn.Module) -> list[int]:
        if layer.weight.is_meta:
            raise ArgumentError(
                f'"{prefix}weight" is quantized and on the meta device; load the model with '
                "from_pretrained() before initialize"
            )
        # The state dict has the plain layout, also after a kernel has chosen its own.
        codes = layer.state_dict()["weight"].flatten().view(torch.uint8)
        sample: list[int] = codes[:: max(1, len(codes) // _SAMPLE_NBYTES)][:_SAMPLE_NBYTES].tolist()
        return sample

    def keeps(self, module: nn.Module, name: str) -> bool:
        """Whether that parameter of the module is outside the engine."""
        return (module, name) in self._kept

    def parameters(self) -> dict[str, nn.Parameter]:
        return {path: layer._parameters[name] for (layer, name), path in self._kept.items()}

    def plain_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes that the packed weights had before they were quantized."""
        return {
            f"{prefix}weight": tuple(state.shape)
            for prefix, layer in self._layers.items()
            if (state := getattr(layer.weight, "quant_state", None))
        }

    def state_dict(self) -> dict[str, torch.Tensor]:
        """The layers' entries that the engine lacks, with the scales that belong to the codes."""
        return {
            prefix + name: tensor
            for prefix, layer in self._layers.items()
            for name, tensor in layer.state_dict(keep_vars=True).items()
            if self.keeps(layer, name) or name not in layer._parameters
        }

    def check_frozen(self) -> None:
        for name, parameter in self.parameters().items():
            if parameter.requires_grad:
                raise UnsupportedError(
                    f'"{name}" requires a gradient, but czero leaves it to its quantized layer; '
                    "keep it frozen and train an adapter, or unfreeze a bias before initialize"
                )

    def check_device(self, device: torch.device) -> None:
        for name, parameter in self.parameters().items():
            if parameter.device != device:
                raise ArgumentError(
                    f'the quantized "{name}" is on {parameter.device}, and this rank trains on '
                    f"{device}; move the model there before initialize"
                )

    def check_alike(self, by_rank: list[Samples]) -> None:
        for rank, samples in enumerate(by_rank):
            if odd := _first_difference(by_rank[0], samples):
                raise ArgumentError(
                    f'ranks 0 and {rank} have different quantized weights, as in "{odd}"; load the '
                    "same model on all ranks"
                )

    def check_saved(self, saved: Samples, tag: str) -> None:
        if odd := _first_difference(self.samples, saved):
            raise FormatError(
                f'{tag} was trained with other quantized weights, as in "{odd}", and does not '
                "hold them; load the base that the run had, with the same quantization"
            )
