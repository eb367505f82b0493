"""Norms and in-place arithmetic on the step's gradients, of which each rank holds a shard."""

import math
from collections.abc import Callable

import torch

from czero._ffi import _c, _memory
from czero._ffi._c import lib
from czero._ffi._native import Native
from czero._registry import Weight
from czero.errors import UnsupportedError


class GradientShards:
    """The first use after the gradients have changed is collective, and so is a new norm."""

    def __init__(self, native: Native, n_tensors: int, barrier: Callable[[], None]) -> None:
        self._native = native
        self._n_tensors = n_tensors
        self._barrier = barrier
        self._shards: list[torch.Tensor] | None = None
        self._norms: dict[float, list[float]] = {}  # By order, for all tensors at once.

    def close(self) -> None:
        """Before the engine changes the accumulated gradient."""
        self._shards = None
        self._norms.clear()

    def parts(self) -> list[torch.Tensor]:
        """This rank's elements of each tensor. The ranks' parts follow each other."""
        if self._shards is None:
            self._barrier()
            shards = (_c.cz_sum_part * self._n_tensors)()
            self._native.call(lib.cz_engine_open_sum, shards)
            self._shards = [self._view(shard) for shard in shards]
        return self._shards

    def _view(self, shard: _c.cz_sum_part) -> torch.Tensor:
        if shard.numel == 0:
            return torch.zeros(0, device="cpu")
        device = torch.device("cpu") if shard.on_host else self._native.device
        return _memory.view(shard.data, shard.numel, _memory.DTYPES[shard.dtype], device)

    def own_part(self, weight: Weight) -> torch.Tensor:
        """This rank's elements, with the loss scale. The caller may change them."""
        part = self.parts()[weight.index]
        self._norms.clear()
        return part

    def norm(self, weight: Weight, order: float) -> float:
        """`order` is above 0."""
        if order not in self._norms:
            if self._shards is not None:
                self._barrier()
            own = [
                torch.linalg.vector_norm(shard, order, dtype=torch.float32).item()
                if len(shard)
                else 0.0
                for shard in self.parts()
            ]
            by_rank = torch.tensor(self._native.comm.all_gather_object(own), dtype=torch.float64)
            norms = torch.linalg.vector_norm(by_rank, order, dim=0) / self._loss_scale()
            self._norms[order] = norms.tolist()
        return self._norms[order][weight.index]

    def multiply(self, weight: Weight, factor: float) -> None:
        shard = self.parts()[weight.index]
        if factor != 1:
            self._norms.clear()
            shard.mul_(factor)

    def clamp(self, weight: Weight, low: float = -math.inf, high: float = math.inf) -> None:
        """What is not finite stays, so that the step still sees an overflow."""
        shard = self.parts()[weight.index]
        if low > 0 or high < 0:
            raise refusal("clamp .grad to a range without 0")
        self._norms.clear()
        scale, largest = self._loss_scale(), torch.finfo(shard.dtype).max
        clamped = shard.clamp(max(low * scale, -largest), min(high * scale, largest))
        shard.copy_(torch.where(shard.isfinite(), clamped, shard))

    def _loss_scale(self) -> float:
        return float(self._native.info().loss_scale)


def refusal(action: str) -> Exception:
    return UnsupportedError(
        f"cannot {action}, because the engine holds the gradients, spread over the ranks; .grad "
        "takes norm(), and mul_(), div_() and clamp_() with numbers, as in clip_grad_norm_(); "
        "for anything else, use parameter.register_hook()"
    )
