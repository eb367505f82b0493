"""The step's sum of gradients, as a script sees it through .grad."""

from ctypes import c_size_t

import torch

from czero._c import lib
from czero._gradient_values import GradientValues, refusal
from czero._held_gradient import HeldGradient
from czero._inventory import Inventory, Weight
from czero._native import Native


class Sum:
    """Notes what the script drops, which is local, until a collective call can tell the engine."""

    values: GradientValues  # The engine sets it.

    def __init__(self, native: Native, inventory: Inventory) -> None:
        self._native = native
        self._inventory = inventory
        self.is_collecting = False  # Autograd is running, and .grad is its own.
        self.was_cut = False  # Something was dropped since the last update.
        self._held: set[Weight] = set()  # Those that may have a gradient on some rank.
        self._dropped: dict[Weight, bool] = {}  # True: zeros take its place.
        # Many loops call zero_grad() around every step(), and leave accumulating to the engine.
        self._is_between_micro_batches = False
        self._was_asked_between = False
        self._is_habit = True

    @property
    def exists(self) -> bool:
        return bool(self._held)

    def begin_micro_batch(self) -> None:
        """Collective."""
        self.values.close()
        self.tell_engine()
        if self._is_between_micro_batches:
            self._is_habit = self._was_asked_between
        self._is_between_micro_batches = False
        self._held = {weight for weight in self._inventory.weights if not weight.frozen}

    def end_micro_batch(self) -> None:
        """At a step() that does not update."""
        self._is_between_micro_batches = True
        self._was_asked_between = False

    def clear(self) -> None:
        """At an update."""
        self.values.close()
        self._held.clear()
        self.was_cut = self._is_between_micro_batches = False

    def give_up(self) -> None:
        """Collective. Drops all that any rank has accumulated."""
        self._dropped = {weight: False for weight in self._inventory.weights if not weight.frozen}
        self.tell_engine()
        self.clear()

    def values_of(self, weight: Weight) -> GradientValues:
        if weight not in self._held:
            raise refusal(f'use a .grad of "{weight.name}" from before step() or zero_grad()')
        return self.values

    def stand_in(self, weight: Weight) -> torch.Tensor | None:
        """What reading .grad gives."""
        if weight not in self._held:
            return None
        native = self._native
        blank = torch.empty((), dtype=native.dtype, device=native.device).expand(weight.shape)
        gradient = blank.as_subclass(HeldGradient)
        gradient._sum, gradient._weight = self, weight
        return gradient

    def drop(self, weight: Weight, as_zeros: bool = False) -> None:
        if self._is_between_micro_batches:
            self._was_asked_between = True
            if self._is_habit:
                return
        if weight in self._held:
            self.values.close()
            self._dropped[weight] = as_zeros
            self.was_cut = True
            if not as_zeros:
                self._held.remove(weight)

    def tell_engine(self) -> None:
        """Collective if anything was dropped."""
        dropped, self._dropped = self._dropped, {}
        for as_zeros in (False, True):
            if indices := sorted(w.index for w, kind in dropped.items() if kind == as_zeros):
                array = (c_size_t * len(indices))(*indices)
                self._native.call(lib.cz_engine_discard, array, len(indices), as_zeros)
