"""A parameter whose values lie in the engine's memory."""

# mypy: disable-error-code="misc, untyped-decorator"

import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import nn

from czero._ffi._native import Native
from czero._registry import ParameterRegistry, Weight
from czero._sharding._accumulated_gradient import AccumulatedGradient
from czero._sharding._foreign_gradients import is_any_in_backward
from czero._sharding._gradient_proxy import GradientProxy
from czero._sharding._gradient_shards import refusal
from czero.errors import ArgumentError, UnsupportedError

# Inside this, parameters act as plain tensors.
unguarded = torch._C.DisableTorchFunctionSubclass

set_data = torch._C.TensorBase.data.__set__
_own_gradient = torch._C.TensorBase.grad


class Owner(Protocol):
    """What a parameter can reach of its engine. Weights implements and explains it."""

    native: Native
    registry: ParameterRegistry
    gradient: AccumulatedGradient
    close: Callable[[bool], None]

    def guard(self, view: torch.Tensor, link: "Link") -> torch.Tensor: ...
    def move_views(self, link: "Link", values: torch.Tensor) -> None: ...
    def gathered(self, weights: Sequence[Weight]) -> AbstractContextManager[None]: ...


class Link:
    """From a parameter to its engine. It also notices writes, which PyTorch counts."""

    def __init__(self, owner: Owner, weight: Weight, values: torch.Tensor) -> None:
        self.owner = owner
        self.weight = weight
        # PyTorch would give each use of .data a new version counter. Ours share this tensor's.
        self.data = values.data
        self._seen = -1
        self.was_written()
        self._views: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()

    def track(self, view: torch.Tensor) -> None:
        if view is not self.weight.parameter:
            self._views[id(view)] = view

    def views(self) -> list[torch.Tensor]:
        """All views of a sharded weight. Of any other, only those from .data and detach()."""
        return list(self._views.values())

    def forget_views(self) -> None:
        self._views.clear()

    def data_view(self) -> torch.Tensor:
        """What reading .data gives."""
        return self.owner.guard(self.data.detach(), self)

    def assign(self, values: torch.Tensor) -> None:
        """What setting .data does. As in PyTorch, views of the old values keep them."""
        with unguarded():
            is_alias = self._shares_storage(values)
            place = (values.storage_offset(), values.stride())
            if is_alias and place == (self.data.storage_offset(), self.data.stride()):
                return  # As in p.data += 1.
            self._check_no_tie(values)
        new = values.detach().clone()
        self.owner.move_views(self, values)
        self.data_view().copy_(new)

    def _shares_storage(self, values: torch.Tensor) -> bool:
        return bool(values.untyped_storage()._cdata == self.data.untyped_storage()._cdata)

    def _check_no_tie(self, values: torch.Tensor) -> None:
        """PyTorch would let the two parameters share their memory. Call it unguarded."""
        links = (weight.parameter._czero for weight in self.owner.registry.weights)
        aliases = (link for link in links if link._shares_storage(values))
        source = link_of(values) or next(aliases, self)
        if source is not self:
            raise UnsupportedError(
                f'cannot let "{self.weight.name}" share its memory with "{source.weight.name}"; to '
                "tie them, use one Parameter in both places before initialize; to copy the "
                "values, clone() them"
            )

    def mark_written(self) -> None:
        self._seen = -1

    def was_written(self) -> bool:
        """Since the last call."""
        seen, self._seen = self._seen, self.weight.parameter._version + self.data._version
        return seen != self._seen


class Parameter(nn.Parameter):
    """Copies and pickles of it are plain parameters."""

    _czero: Link

    @property
    def data(self) -> torch.Tensor:
        return self._czero.data_view()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        if values is self:
            return
        if (values.shape, values.dtype, values.device) != (self.shape, self.dtype, self.device):
            raise ArgumentError(
                f'"{self._czero.weight.name}" is {self.dtype} {tuple(self.shape)} on {self.device} '
                f"in the engine, and cannot become {values.dtype} {tuple(values.shape)} on "
                f"{values.device}; convert the model before initialize, or call engine.destroy()"
            )
        self._czero.assign(values)

    @property
    def grad(self) -> torch.Tensor | None:
        accumulated = self._czero.owner.gradient
        # torch.compile describes each parameter with its .grad, and would fail at a proxy.
        if not is_any_in_backward() and torch._guards.TracingContext.try_get() is None:
            return accumulated.proxy_for(self._czero.weight)
        with unguarded():
            return _own_gradient.__get__(self)

    @grad.setter
    def grad(self, gradient: torch.Tensor | None) -> None:
        accumulated, weight = self._czero.owner.gradient, self._czero.weight
        if is_any_in_backward():
            with unguarded():
                _own_gradient.__set__(self, gradient)
        elif gradient is None:
            accumulated.discard(weight)
            with unguarded():
                take_gradients([self])  # A backward pass that failed may have left one.
        elif not isinstance(gradient, GradientProxy) or gradient._weight is not weight:
            raise refusal(f'assign to the .grad of "{weight.name}"')

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def detach(self) -> torch.Tensor:
        return self._czero.owner.guard(super().detach(), self._czero)

    def _plain(self) -> nn.Parameter:
        return nn.Parameter(self.detach().clone(), self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return memo.setdefault(id(self), self._plain())

    def __reduce_ex__(self, protocol: Any) -> Any:  # noqa: ANN401
        return self._plain().__reduce_ex__(protocol)


def point(parameter: nn.Parameter, values: torch.Tensor) -> None:
    """Makes the parameter a view of `values`. It stays the object that optimizers and ties hold."""
    if not parameter.is_meta:
        set_data(parameter, values)
        return
    real = nn.Parameter(values.data, parameter.requires_grad)
    real.__dict__.update(parameter.__dict__)
    torch.utils.swap_tensors(parameter, real)


def take_gradients(parameters: Sequence[torch.Tensor]) -> list[torch.Tensor | None]:
    """Removes what autograd has left in the parameters. Call it unguarded."""
    gradients = list(map(_own_gradient.__get__, parameters))
    clear = _own_gradient.__delete__
    for parameter in parameters:
        clear(parameter)
    return gradients


def link_of(tensor: torch.Tensor) -> Link | None:
    link: Link | None = getattr(tensor, "_czero", None)
    return link
