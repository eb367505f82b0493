"""Stages 0 to 2 where step() returns while the engine is still writing the new weights.

A parameter is pending from the step until its unit has been awaited. Its module awaits it, and so
does any operation on it. What neither can see is awaited at the step, or else is an error: a
pending parameter points at a decoy, whose values PyTorch refuses to read.
"""

# mypy: disable-error-code="misc, untyped-decorator"
# ruff: noqa: ANN401

import atexit
import contextlib
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from inspect import signature
from typing import Any, cast

import torch
from torch import nn

from czero._ffi._native import Native
from czero._hooks import Hook
from czero._registry import ParameterRegistry, Unit, Weight
from czero._sharding import _access, _guards, _views
from czero._sharding._allocator import Allocator
from czero._sharding._parameter import Link, Parameter, set_data, unguarded
from czero._sharding._weights import Weights
from czero.errors import Error

_NOT_YET = (
    "czero is still updating this parameter, and cannot wait for it here; call engine.end_pass() "
    "after engine.step(), or set the config's czero.overlap_update to false"
)

_all_weights: "weakref.WeakSet[OverlappedWeights]" = weakref.WeakSet()


def _await_everything() -> None:
    for weights in list(_all_weights):
        weights.await_units(weights.registry.units)


def _await_and_report() -> None:
    """For where Python ignores what is raised. The engine's next call fails as well."""
    for weights in list(_all_weights):
        try:
            weights.await_units(weights.registry.units)
        except Error as failure:
            print(f"czero: the last update failed: {failure}", file=sys.stderr)


os.register_at_fork(before=_await_and_report)  # A child has no thread to finish the update.
atexit.register(_await_and_report)  # Python is about to free the memory that the thread writes.

# Where a graph must not break, PyTorch's error quotes the reason. Older releases take none.
_REASON = {"reason": _NOT_YET} if "reason" in signature(torch.compiler.disable).parameters else {}


@torch.compiler.disable(**_REASON)
def _call_when_ready(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if not _guards.needs_values(function):
        with unguarded():
            return function(*args, **kwargs)
    tensors = _guards.tensors_in((*args, *kwargs.values()))
    links = [tensor._czero for tensor in tensors if isinstance(tensor, PendingParameter)]
    for link in links:
        cast(OverlappedWeights, link.owner).await_weights([link.weight])
    if not links:  # It is in a container of another kind.
        _await_everything()
    return function(*args, **kwargs)  # Other subclasses among the arguments get their turn.


class PendingParameter(Parameter):
    """It turns back into a Parameter, whose operations cost nothing, once it has been awaited."""

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        _types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        return _call_when_ready(function, args, kwargs or {})


def _is_within_reach(pending: Weight) -> bool:
    """Whether something can reach its new values past the guards. Call it unguarded."""
    link = pending.parameter._czero
    n_views = _views.count(link) + 1  # That discounts the parameter, which is at its decoy.
    return n_views > 0 or _views.is_storage_kept(link) or _views.is_held_natively(link)


class OverlappedWeights(Weights):
    def __init__(self, native: Native, registry: ParameterRegistry, allocator: Allocator) -> None:
        super().__init__(native, registry, allocator)
        self._pending: dict[int, list[Weight]] = {}  # By unit.
        self._decoys: dict[Weight, torch.Tensor] = {}
        self._is_traced = False  # A graph of the model may run without its hooks.
        self._hooks = [
            module.register_forward_pre_hook(Hook(self._enter, unit), prepend=True)
            for unit in registry.units
            for module in unit.users
        ]
        _all_weights.add(self)

    def _bind(self, weight: Weight) -> None:
        super()._bind(weight)
        self._decoys[weight] = _access.make_decoy(weight.parameter._czero.data, _NOT_YET)

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """The guards go up first, so that KeyboardInterrupt cannot come between."""
        for unit in self.registry.units:
            self._defer(unit)
        yield
        units = self.registry.units
        self.await_units(unit for unit in units if self._is_traced or self._is_exposed(unit))

    def _defer(self, unit: Unit) -> None:
        self._pending[unit.index] = [weight for weight in unit.weights if not weight.frozen]
        with unguarded():
            for weight in self._pending[unit.index]:
                weight.parameter.__class__ = PendingParameter
                set_data(weight.parameter, self._decoys[weight])

    def _is_exposed(self, unit: Unit) -> bool:
        with unguarded():
            return any(map(_is_within_reach, self._pending.get(unit.index, ())))

    def _lift_guards(self, unit: int) -> None:
        with unguarded():
            for weight in self._pending.get(unit, ()):
                set_data(weight.parameter, weight.parameter._czero.data)
                weight.parameter.__class__ = Parameter
        self._pending.pop(unit, None)

    @torch.compiler.disable
    def await_units(self, units: Iterable[Unit]) -> None:
        for unit in units:
            if unit.index in self._pending:
                self.native.await_unit(unit.index)
                self._lift_guards(unit.index)

    def await_weights(self, weights: Iterable[Weight]) -> None:
        if self._pending:
            self.await_units(self.registry.units[w.unit] for w in weights if not w.frozen)

    def _enter(self, unit: Unit, _module: nn.Module, _inputs: object) -> None:
        """For kernels that take bare pointers, and to teach the engine the order of the pass."""
        if torch.compiler.is_compiling() or self.native.is_capturing():
            self._is_traced = True
        if self._pending:
            self.await_units(self.registry.units if self._is_traced else [unit])

    def guard(self, view: torch.Tensor, link: Link) -> torch.Tensor:
        self.await_weights([link.weight])
        return super().guard(view, link)

    @contextlib.contextmanager
    def gathered(self, weights: Sequence[Weight]) -> Iterator[None]:
        self.await_weights(weights)
        yield

    def settle(self) -> None:
        self.await_units(self.registry.units)
        super().settle()

    def unbind(self, keep_values: bool) -> None:
        try:
            self.await_units(self.registry.units)
        except Error as failure:
            warnings.warn(f"the model's last update may be incomplete: {failure}", stacklevel=3)
        for unit in list(self._pending):
            self._lift_guards(unit)
        for hook in self._hooks:
            hook.remove()
        super().unbind(keep_values)
