"""The step's accumulated gradient, as a script sees it through .grad."""

from collections.abc import Iterable
from ctypes import c_size_t

import torch

from czero._ffi._c import lib
from czero._ffi._native import Native
from czero._registry import ParameterRegistry, Weight
from czero._sharding._foreign_gradients import ForeignGradients
from czero._sharding._gradient_proxy import GradientProxy
from czero._sharding._gradient_shards import GradientShards, refusal
from czero._sharding._zero_grad import ZeroGradTracker


class AccumulatedGradient:
    """A script discards gradients locally. They are noted until a collective call flushes them."""

    shards: GradientShards  # The engine sets it.

    def __init__(self, native: Native, registry: ParameterRegistry) -> None:
        self._native = native
        self._registry = registry
        self.is_in_backward = False  # Autograd is running, and .grad is its own.
        self.was_discarded = False  # A gradient was discarded since the last update.
        self._held: set[Weight] = set()  # Weights that may have a gradient on some rank.
        self._given: set[Weight] = set()  # Weights that have one on this rank.
        self._discarded: dict[Weight, bool] = {}  # True: zeros take its place.
        self._zero_grad = ZeroGradTracker()
        self.foreign = ForeignGradients(native.comm.world_size)

    @property
    def exists(self) -> bool:
        return bool(self._held)

    @property
    def has_pending_discards(self) -> bool:
        return bool(self._discarded)

    def begin_micro_batch(self) -> None:
        """All discards must have been flushed."""
        self._zero_grad.check_and_leave()
        self.shards.close()
        self._held = {weight for weight in self._registry.weights if not weight.frozen}

    def note_gradients(self, weights: Iterable[Weight]) -> None:
        self._given.update(weights)

    def end_backward(self) -> None:
        """If it succeeded. A rank that is alone knows which weights were not used."""
        if self._native.comm.world_size == 1 and self._given:
            self._held &= self._given

    def end_micro_batch(self) -> None:
        """At a step() that does not update."""
        self._zero_grad.enter()

    def clear(self) -> None:
        """At an update."""
        self.shards.close()
        self._held.clear()
        self._given.clear()
        self._zero_grad.leave()
        self.was_discarded = False

    def abandon(self) -> None:
        """Collective. Discards all that any rank has accumulated."""
        self._discarded = {weight: False for weight in self._registry.weights if not weight.frozen}
        self.flush_discards()
        self.foreign.take()
        self.clear()

    def _may_have(self, weight: Weight) -> bool:
        return weight in self._held or self.foreign.may_have(weight)

    def shards_of(self, weight: Weight) -> GradientShards:
        if not self._may_have(weight):
            raise refusal(f'use a .grad of "{weight.name}" from before step() or zero_grad()')
        return self.shards

    def proxy_for(self, weight: Weight) -> torch.Tensor | None:
        """What reading .grad gives."""
        if not self._may_have(weight):
            return None
        native = self._native
        blank = torch.empty((), dtype=native.dtype, device=native.device).expand(weight.shape)
        gradient = blank.as_subclass(GradientProxy)
        gradient._accumulated, gradient._weight = self, weight
        return gradient

    def discard(self, weight: Weight, as_zeros: bool = False) -> None:
        self.foreign.discard(weight, as_zeros)
        if weight not in self._held:
            return
        if self._zero_grad.is_between_micro_batches:
            self._zero_grad.requested.add(weight)
            return
        self.shards.close()
        self._discarded[weight] = as_zeros
        self.was_discarded = True
        if not as_zeros:
            self._held.remove(weight)
            self._given.discard(weight)

    def discard_if_requested(self) -> None:
        """Before a load, where zero_grad() between micro-batches can only mean to discard."""
        if self._held and self._held <= self._zero_grad.requested:
            self._zero_grad.leave()
            for weight in list(self._held):
                self.discard(weight)

    def flush_discards_if_alike(self) -> bool:
        """Collective, outside a pass. Does nothing and is false if the ranks' discards differ."""
        discards = sorted((weight.index, as_zeros) for weight, as_zeros in self._discarded.items())
        are_same = self._native.comm.are_same(hash(tuple(discards)))
        if are_same:
            self.flush_discards()
        return are_same

    def flush_discards(self) -> None:
        """Collective if anything was discarded. Discards that differ stop the engine."""
        discarded, self._discarded = self._discarded, {}
        for as_zeros in (False, True):
            if indices := sorted(w.index for w, kind in discarded.items() if kind == as_zeros):
                array = (c_size_t * len(indices))(*indices)
                self._native.call(lib.cz_engine_discard, array, len(indices), as_zeros)
