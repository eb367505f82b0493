"""The step's sum of gradients, as a script sees it through .grad."""

from ctypes import c_size_t

import torch

from czero._ffi._c import lib
from czero._ffi._native import Native
from czero._inventory import Inventory, Weight
from czero._sharding._gradient_values import GradientValues, refusal
from czero._sharding._habit import Habit
from czero._sharding._held_gradient import HeldGradient


class Sum:
    """Notes what the script drops, which is local, until a collective call can tell the engine."""

    values: GradientValues  # The engine sets it.

    def __init__(self, native: Native, inventory: Inventory) -> None:
        self._native = native
        self._inventory = inventory
        self.is_collecting = False  # Autograd is running, and .grad is its own.
        self.was_cut = False  # Something was dropped since the last update.
        self._held: set[Weight] = set()  # Those that may have a gradient on some rank.
        self._given: set[Weight] = set()  # Those that have one on this rank.
        self._dropped: dict[Weight, bool] = {}  # True: zeros take its place.
        self._habit = Habit()

    @property
    def exists(self) -> bool:
        return bool(self._held)

    @property
    def has_untold_drops(self) -> bool:
        return bool(self._dropped)

    def begin_micro_batch(self) -> None:
        """The engine must have been told of all drops."""
        self._habit.check_and_leave()
        self.values.close()
        self._held = {weight for weight in self._inventory.weights if not weight.frozen}

    def note_gradient(self, weight: Weight) -> None:
        self._given.add(weight)

    def end_backward(self) -> None:
        """If it succeeded. A rank that is alone knows which weights were not used."""
        if self._native.ranks.count == 1 and self._given:
            self._held &= self._given

    def end_micro_batch(self) -> None:
        """At a step() that does not update."""
        self._habit.enter()

    def clear(self) -> None:
        """At an update."""
        self.values.close()
        self._held.clear()
        self._given.clear()
        self._habit.leave()
        self.was_cut = False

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
        if weight not in self._held:
            return
        if self._habit.is_between_micro_batches:
            self._habit.asked.add(weight)
            return
        self.values.close()
        self._dropped[weight] = as_zeros
        self.was_cut = True
        if not as_zeros:
            self._held.remove(weight)
            self._given.discard(weight)

    def drop_if_asked(self) -> None:
        """Before a load, where zero_grad() between micro-batches can only mean to drop."""
        if self._held and self._held <= self._habit.asked:
            self._habit.leave()
            for weight in list(self._held):
                self.drop(weight)

    def tell_engine_if_alike(self) -> bool:
        """Collective, outside a pass. Does nothing and is false if the ranks' drops differ."""
        drops = sorted((weight.index, as_zeros) for weight, as_zeros in self._dropped.items())
        are_same = self._native.ranks.are_same(hash(tuple(drops)))
        if are_same:
            self.tell_engine()
        return are_same

    def tell_engine(self) -> None:
        """Collective if anything was dropped. Drops that differ stop the engine."""
        dropped, self._dropped = self._dropped, {}
        for as_zeros in (False, True):
            if indices := sorted(w.index for w, kind in dropped.items() if kind == as_zeros):
                array = (c_size_t * len(indices))(*indices)
                self._native.call(lib.cz_engine_discard, array, len(indices), as_zeros)
