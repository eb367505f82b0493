"""Hands gradients to the engine as autograd finishes them, and reduces each complete unit."""

import functools
import itertools
import operator
import warnings
import weakref

import torch

from czero._ffi._c import lib
from czero._ffi._native import Native
from czero._registry import ParameterRegistry, Weight
from czero._sharding._accumulated_gradient import AccumulatedGradient
from czero._sharding._foreign_gradients import is_any_in_backward
from czero._sharding._gradient_transfer import GradientTransfer
from czero._sharding._parameter import take_gradients, unguarded
from czero._sharding._sparse_embeddings import use_sparse_gradients
from czero.errors import ArgumentError

# A unit with an unused parameter is never complete. Past this many that hold a buffer, the oldest
# is reduced as it is.
_MAX_OPEN_UNITS = 2
# Gradients wait in .grad until they are so many elements, since a call has a fixed cost.
_BUCKET_NUMEL = 1 << 21


def _take_from(parameters: dict[Weight, torch.Tensor]) -> dict[Weight, torch.Tensor]:
    with unguarded():
        taken = zip(parameters, take_gradients(list(parameters.values())), strict=True)
    return {weight: gradient for weight, gradient in taken if gradient is not None}


class Reducer:
    def __init__(
        self, native: Native, registry: ParameterRegistry, accumulated: AccumulatedGradient
    ) -> None:
        self._accumulated = accumulated
        self._native = native
        self._registry = registry
        self._transfer = GradientTransfer(native)
        self._is_buffered = not native.info().accumulates_in_place
        self._reduces = self._is_buffered or native.comm.world_size > 1
        self._bucket: dict[Weight, torch.Tensor] = {}  # The parameters whose .grad is waiting.
        self._bucket_numel = 0
        # The engine waits only for the current stream, so the bucket takes the gradients of one.
        self._bucket_stream = 0
        self._awaited: dict[int, set[Weight]] = {}  # By unit, for those that have some gradient.
        self._has_warned = False
        self._trains = registry.trains
        myself = weakref.proxy(self)
        take_rows = functools.partial(Reducer._take_rows, myself)
        self._hooks = use_sparse_gradients(registry.model, take_rows)
        for weight in registry.weights:
            parameter, required = weight.parameter, weight.parameter.requires_grad
            # Python's collector does not see into these hooks, so they must hold nothing.
            hook = functools.partial(Reducer._take, myself, weight.index, weight.shape.numel())
            parameter.requires_grad_(True)  # Only then can it get a hook, which then stays.
            self._hooks.append(parameter.register_post_accumulate_grad_hook(hook))
            parameter.requires_grad_(required)

    def remove_hooks(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def hand_over(self, gradients: dict[Weight, torch.Tensor]) -> None:
        """Outside a backward pass. Empties `gradients`, so that each is freed once it is stored."""
        for weight in sorted(gradients, key=lambda weight: weight.unit):
            self._store([weight], [gradients.pop(weight)])
        self._reduce_all()

    def backward(self, loss: torch.Tensor, retain_graph: bool) -> None:
        self._accumulated.is_in_backward = True
        self._bucket_stream = self._native.current_stream()
        try:
            if loss.requires_grad:
                loss.backward(retain_graph=retain_graph)
            self._flush_bucket()
        except BaseException:
            self._awaited.clear()  # The engine reduces what is left when the pass ends.
            self._empty_bucket()
            raise
        finally:
            self._accumulated.is_in_backward = False
        self._reduce_all()

    def end_step(self) -> None:
        self._transfer.take_back()

    def _take(self, index: int, numel: int, parameter: torch.Tensor) -> None:
        """Autograd calls it for each parameter in each pass, so the usual case does little."""
        weight = self._registry.weights[index]
        if weight.frozen or not self._accumulated.is_in_backward:
            self._take_stray(weight)
            return
        if self._native.current_stream() != self._bucket_stream:
            self._give(_take_from({weight: parameter}))
            return
        self._bucket[weight] = parameter
        self._bucket_numel += numel
        if self._bucket_numel >= _BUCKET_NUMEL:
            self._flush_bucket()

    def _empty_bucket(self) -> dict[Weight, torch.Tensor]:
        """Gives its gradients."""
        bucket, self._bucket, self._bucket_numel = self._bucket, {}, 0
        return _take_from(bucket)

    def _flush_bucket(self) -> None:
        self._give(self._empty_bucket())

    def _give(self, gradients: dict[Weight, torch.Tensor]) -> None:
        if not self._reduces:
            self._store(list(gradients), list(gradients.values()))
            return
        for unit, members in itertools.groupby(list(gradients), operator.attrgetter("unit")):
            weights = list(members)
            self._store(weights, list(map(gradients.pop, weights)))
            self._awaited[unit].difference_update(weights)
            if not self._awaited[unit]:
                self._reduce(unit)

    def _take_stray(self, weight: Weight) -> None:
        """For a gradient from another engine's pass, from none, or of a frozen weight."""
        with unguarded():
            (gradient,) = take_gradients([weight.parameter])
            if gradient is not None and self._is_wanted(weight):
                self._accumulated.foreign.add(weight, gradient.detach())
                self._accumulated.shards.close()

    def _take_rows(self, index: int, rows: torch.Tensor) -> bool:
        weight = self._registry.weights[index]
        if self._accumulated.is_in_backward and self._is_wanted(weight):
            if self._native.current_stream() == self._bucket_stream:
                self._flush_bucket()
            self._store([weight], [rows])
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

    def _store(self, weights: list[Weight], gradients: list[torch.Tensor]) -> None:
        """The weights are of one unit, unless there is nothing to reduce."""
        if self._reduces and weights[0].unit not in self._awaited:
            self._open(weights[0].unit)
        self._transfer.give(weights, gradients)
        self._accumulated.note_gradients(weights)

    def _open(self, unit: int) -> None:
        if self._is_buffered and len(self._awaited) >= _MAX_OPEN_UNITS:
            self._reduce(next(iter(self._awaited)))
        weights = self._registry.units[unit].weights
        with unguarded():
            self._awaited[unit] = {w for w in weights if not w.frozen and w.parameter.requires_grad}

    def _reduce(self, unit: int) -> None:
        del self._awaited[unit]
        self._native.call(lib.cz_engine_reduce, unit)

    def _reduce_all(self) -> None:
        for unit in list(self._awaited):
            self._reduce(unit)
