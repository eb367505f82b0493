"""Hands each gradient to the engine as autograd finishes it, and reduces each complete unit."""

import functools
import warnings
import weakref

import torch

from czero._ffi import _c, _memory
from czero._ffi._c import lib
from czero._ffi._native import Native
from czero._registry import ParameterRegistry, Weight
from czero._sharding._accumulated_gradient import AccumulatedGradient
from czero._sharding._foreign_gradients import is_any_in_backward
from czero._sharding._parameter import take_gradient, unguarded
from czero._sharding._sparse_embeddings import use_sparse_gradients
from czero.errors import ArgumentError

# A unit with an unused parameter is never complete. Past this many, the oldest is reduced as it is.
_MAX_OPEN_UNITS = 2


class Reducer:
    def __init__(
        self, native: Native, registry: ParameterRegistry, accumulated: AccumulatedGradient
    ) -> None:
        self._accumulated = accumulated
        self._native = native
        self._registry = registry
        self._awaited: dict[int, set[Weight]] = {}  # By unit, for those that have some gradient.
        self._has_warned = False
        self._trains = registry.trains
        take_rows = functools.partial(Reducer._take_rows, weakref.proxy(self))
        self._hooks = use_sparse_gradients(registry.model, take_rows)
        for weight in registry.weights:
            parameter, required = weight.parameter, weight.parameter.requires_grad
            # Python's collector does not see into these hooks, so they must hold nothing.
            hook = functools.partial(Reducer._take, weakref.proxy(self), weight.index)
            parameter.requires_grad_(True)  # Only then can it get a hook, which then stays.
            self._hooks.append(parameter.register_post_accumulate_grad_hook(hook))
            parameter.requires_grad_(required)

    def remove_hooks(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def hand_over(self, gradients: dict[Weight, torch.Tensor]) -> None:
        """Outside a backward pass. Empties `gradients`, so that each is freed once it is stored."""
        for weight in sorted(gradients, key=lambda weight: weight.unit):
            self._store(weight, gradients.pop(weight))
            self._await(weight.unit)
        self._reduce_all()

    def backward(self, loss: torch.Tensor, retain_graph: bool) -> None:
        self._accumulated.is_in_backward = True
        try:
            if loss.requires_grad:
                loss.backward(retain_graph=retain_graph)
        except BaseException:
            self._awaited.clear()  # The engine reduces what is left when the pass ends.
            raise
        finally:
            self._accumulated.is_in_backward = False
        self._reduce_all()

    def _reduce_all(self) -> None:
        for unit in list(self._awaited):
            self._reduce(unit)

    def _take(self, index: int, parameter: torch.Tensor) -> None:
        weight = self._registry.weights[index]
        with unguarded():
            gradient = take_gradient(parameter)
            if gradient is None or not self._is_wanted(weight):
                return
            if self._accumulated.is_in_backward:
                self._store(weight, gradient.detach())
                self._count(weight)
            else:
                self._accumulated.foreign.add(weight, gradient.detach())
                self._accumulated.shards.close()

    def _take_rows(self, index: int, rows: torch.Tensor) -> bool:
        weight = self._registry.weights[index]
        with unguarded():
            if self._accumulated.is_in_backward and self._is_wanted(weight):
                self._store(weight, rows.detach())
                self._await(weight.unit)
        return self._accumulated.is_in_backward

    def _is_wanted(self, weight: Weight) -> bool:
        if not self._trains:
            return False
        if not is_any_in_backward():
            raise ArgumentError(
                f'"{weight.name}" got a gradient outside the engine; call engine.backward(loss) '
                "in place of loss.backward()"
            )
        if weight.group is not None and weight.frozen:
            raise ArgumentError(
                f'"{weight.name}" was unfrozen in the middle of a pass; set requires_grad before '
                "the model is called"
            )
        if weight.group is None and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f'"{weight.name}" requires a gradient but is in none of the optimizer\'s groups, '
                "so it does not train; give initialize every parameter that may ever train",
                stacklevel=1,
            )
        return weight.group is not None

    def _store(self, weight: Weight, gradient: torch.Tensor) -> None:
        native = self._native
        if weight.unit not in self._awaited and len(self._awaited) >= _MAX_OPEN_UNITS:
            self._reduce(next(iter(self._awaited)))
        destination = _c.cz_gradient()
        native.call(lib.cz_engine_gradient, weight.index, destination)
        self._accumulated.note_gradient(weight)
        if numel := weight.shape.numel():
            flat = _memory.view(destination.data, numel, native.dtype, native.device)
            into = flat.view(weight.shape)
            if destination.add:
                into.add_(gradient)
            elif gradient.is_sparse:
                into.zero_().add_(gradient)
            else:
                into.copy_(gradient)

    def _await(self, unit: int) -> None:
        if unit not in self._awaited:
            weights = self._registry.units[unit].weights
            self._awaited[unit] = {weight for weight in weights if weight.wants_training()}

    def _count(self, weight: Weight) -> None:
        self._await(weight.unit)
        self._awaited[weight.unit].discard(weight)
        if not self._awaited[weight.unit]:
            self._reduce(weight.unit)

    def _reduce(self, unit: int) -> None:
        del self._awaited[unit]
        self._native.call(lib.cz_engine_reduce, unit)
