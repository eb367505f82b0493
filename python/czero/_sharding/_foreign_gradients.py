"""Gradients that a model gets from the backward pass of another engine, as in a GAN.

They wait on their rank, as in PyTorch's .grad, until zero_grad() drops them or their own engine
takes them. So no engine reduces within another's pass, where the ranks could wait for each other.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from czero._registry import Weight

# What an engine multiplies a loss by, with or without dividing it by the micro-batches.
LossFactor = Callable[[bool], float]


@dataclass
class _Passes:
    """The backward passes of all engines of this process."""

    count: int = 0
    loss_factor: float | None = None  # Of the one that is running.
    scale_wrt_gas: bool = True


_passes = _Passes()


def is_any_in_backward() -> bool:
    return _passes.loss_factor is not None


class ForeignGradients:
    loss_factor: LossFactor  # The engine sets it.

    def __init__(self, world_size: int) -> None:
        self._is_alone = world_size == 1
        self._gradients: dict[Weight, torch.Tensor] = {}
        self._n_passes_seen = _passes.count

    @contextlib.contextmanager
    def own_backward(self, scale_wrt_gas: bool) -> Iterator[None]:
        outer = _passes.loss_factor, _passes.scale_wrt_gas
        _passes.loss_factor, _passes.scale_wrt_gas = self.loss_factor(scale_wrt_gas), scale_wrt_gas
        _passes.count += 1
        self._n_passes_seen = _passes.count
        try:
            yield
        finally:
            _passes.loss_factor, _passes.scale_wrt_gas = outer

    @property
    def may_exist(self) -> bool:
        """On any rank. All ranks get the same answer."""
        return bool(self._gradients) if self._is_alone else self._n_passes_seen != _passes.count

    def may_have(self, weight: Weight) -> bool:
        if self._is_alone or not self._gradients:
            return weight in self._gradients
        return not weight.frozen

    def add(self, weight: Weight, gradient: torch.Tensor) -> None:
        """Within another engine's pass, whose factor the gradient has in place of this one's."""
        assert _passes.loss_factor is not None
        ratio = self.loss_factor(_passes.scale_wrt_gas) / _passes.loss_factor
        scaled = gradient if ratio == 1 else gradient * ratio
        if weight in self._gradients:
            scaled = self._gradients[weight].to_dense() + scaled
        self._gradients[weight] = scaled

    def discard(self, weight: Weight, as_zeros: bool) -> None:
        gradient = self._gradients.pop(weight, None)
        if gradient is not None and as_zeros:
            zero = torch.zeros((), dtype=gradient.dtype, device=gradient.device)
            self._gradients[weight] = zero.expand(weight.shape)

    def take(self) -> dict[Weight, torch.Tensor]:
        gradients, self._gradients = self._gradients, {}
        self._n_passes_seen = _passes.count
        return gradients
