"""Stages 0 to 2 where step() returns while the engine is still writing the new weights.

A parameter is pending from the step until its unit has been awaited. Its module awaits it, and so
does any operation on it. What neither can see is awaited at the step, or else is an error.
"""

# mypy: disable-error-code="misc, untyped-decorator"
# ruff: noqa: ANN401

import atexit
import contextlib
import os
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

import torch
from torch import nn

from czero._ffi._native import Native
from czero._hooks import Hook
from czero._registry import ParameterRegistry, Unit, Weight
from czero._sharding import _access, _guards, _views
from czero._sharding._allocator import Allocator
from czero._sharding._parameter import Link, Parameter, unguarded
from czero._sharding._weights import Weights
from czero.errors import Error

_NOT_YET = (
    "czero is still updating this parameter, and cannot wait for it here; call engine.end_pass() "
    "after engine.step()"
)

_all_weights: "weakref.WeakSet[OverlappedWeights]" = weakref.WeakSet()


def _await_everything() -> None:
    for weights in list(_all_weights):
        weights.await_units(weights.registry.units)


os.register_at_fork(before=_await_everything)  # A child has no thread to finish the update.
atexit.register(_await_everything)  # Python is about to free the memory that the thread writes.


@torch.compiler.disable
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


class OverlappedWeights(Weights):
    def __init__(self, native: Native, registry: ParameterRegistry, allocator: Allocator) -> None:
        super().__init__(native, registry, allocator)
        self._pending: dict[int, list[Weight]] = {}  # By unit.
        self._is_traced = False  # A graph of the model may run without its hooks.
        self._hooks = [
            module.register_forward_pre_hook(Hook(self._enter, unit), prepend=True)
            for unit in registry.units
            for module in unit.users
        ]
        _all_weights.add(self)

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
        for weight in self._pending[unit.index]:
            weight.parameter.__class__ = PendingParameter
            _access.forbid(weight.parameter._czero.data.untyped_storage(), _NOT_YET)

    def _is_exposed(self, unit: Unit) -> bool:
        """Whether something can reach its new weights past the guards."""
        links = [weight.parameter._czero for weight in self._pending.get(unit.index, ())]
        with unguarded():
            return any(_views.count(link) > 0 or _views.is_held_natively(link) for link in links)

    def _lift_guards(self, unit: int) -> None:
        for weight in self._pending.get(unit, ()):
            _access.allow(weight.parameter._czero.data.untyped_storage())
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
