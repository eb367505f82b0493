"""What .grad gives between backward() and the update."""

# mypy: disable-error-code="misc, untyped-decorator"
# ruff: noqa: ANN401

import math
from collections.abc import Callable
from typing import Any, Protocol

import torch

from czero._registry import Weight
from czero._sharding._gradient_shards import GradientShards, refusal

# What needs no values, by name.
_METADATA = frozenset(
    """__get__ __len__ __hash__ __dir__ size dim ndimension numel nelement element_size
    is_floating_point is_complex get_device zeros_like empty_like ones_like
    _has_compatible_shallow_copy_type""".split()  # noqa: SIM905
)
# What zero_grad() and Module.to() do to a gradient on their way.
_UNCHANGING = frozenset({"detach", "detach_", "requires_grad_", "to", "cpu", "cuda"})


class Source(Protocol):
    """What a proxy needs of the accumulated gradient that made it."""

    def shards_of(self, weight: Weight) -> GradientShards: ...
    def discard(self, weight: Weight, as_zeros: bool = False) -> None: ...


def _number(value: Any) -> float:
    if isinstance(value, torch.Tensor) and (isinstance(value, GradientProxy) or value.numel() != 1):
        raise refusal("combine .grad with a tensor")
    return float(value)


def _norm(
    gradient: "GradientProxy",
    p: Any = None,
    dim: Any = None,
    keepdim: bool = False,
    *,
    ord: Any = 2,
    dtype: torch.dtype | None = None,
    out: Any = None,
) -> torch.Tensor:
    order = ord if p is None else p
    order = 2 if order == "fro" else order
    if dim is not None or keepdim or out is not None or order == "nuc" or float(order) <= 0:
        raise refusal("take this norm of .grad")
    norm = gradient._accumulated.shards_of(gradient._weight).norm(gradient._weight, float(order))
    return torch.tensor(norm, dtype=dtype or torch.float32, device=gradient.device)


def _multiply(gradient: "GradientProxy", other: Any) -> torch.Tensor:
    gradient._accumulated.shards_of(gradient._weight).multiply(gradient._weight, _number(other))
    return gradient


def _divide(gradient: "GradientProxy", other: Any) -> torch.Tensor:
    divisor = _number(other)
    return _multiply(gradient, 1 / divisor if divisor else math.inf)


def _clamp(gradient: "GradientProxy", min: Any = None, max: Any = None) -> torch.Tensor:
    low = -math.inf if min is None else _number(min)
    high = math.inf if max is None else _number(max)
    gradient._accumulated.shards_of(gradient._weight).clamp(gradient._weight, low, high)
    return gradient


def _zero(gradient: "GradientProxy") -> torch.Tensor:
    gradient._accumulated.discard(gradient._weight, as_zeros=True)
    return gradient


_OPERATIONS: dict[str, Callable[..., torch.Tensor]] = {
    "norm": _norm,
    "linalg_vector_norm": _norm,
    "mul_": _multiply,
    "div_": _divide,
    "__idiv__": _divide,
    "clamp_": _clamp,
    "clip_": _clamp,
    "clamp_min_": _clamp,
    "clamp_max_": lambda gradient, max: _clamp(gradient, max=max),
    "zero_": _zero,
}


class GradientProxy(torch.Tensor):
    """Stands for a gradient that the engine has. Any use but those of clipping fails."""

    _accumulated: Source
    _weight: Weight

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        _types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        first, *others = args or (None,)
        if name in _UNCHANGING and isinstance(first, cls):
            return first
        operation = _OPERATIONS.get(name.removeprefix("_foreach_"))
        if operation and isinstance(first, cls):
            return operation(first, *others, **kwargs)
        if operation and isinstance(first, list | tuple):
            return [
                operation(gradient, *others, **kwargs)
                if isinstance(gradient, cls)
                else getattr(gradient, name.removeprefix("_foreach_"))(*others, **kwargs)
                for gradient in first
            ]
        if name in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                result = function(*args, **kwargs)
            if name != "__get__" or not isinstance(result, torch.Tensor):
                return result
        raise refusal(f"use the values of .grad in {name}")

    @property
    def data(self) -> torch.Tensor:
        return self

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        if not isinstance(values, GradientProxy) or values._weight is not self._weight:
            raise refusal("assign to .grad.data")

    def __repr__(self: Any) -> str:
        return f'<the engine\'s gradient of "{self._weight.name}">'
