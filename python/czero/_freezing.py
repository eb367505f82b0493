"""Keeping the engine's frozen set in line with requires_grad."""

import operator
from collections.abc import Iterable

from czero._ffi import _c, _tables
from czero._ffi._c import lib
from czero._registry import Weight
from czero._sharding._carried_gradient import carrying_gradient
from czero._sharding._parameter import unguarded
from czero._sharding._reducer import Reducer
from czero._sharding._weights import Weights

_REQUIRES_GRAD = operator.attrgetter("requires_grad")
_IS_FROZEN = operator.attrgetter("frozen")


class Freezing:
    """A parameter that is switched off keeps its state if it has trained, and else gives it up."""

    def __init__(self, weights: Weights, reducer: Reducer) -> None:
        self._reducer = reducer
        self._weights = weights
        self._all = weights.registry.weights
        self._parameters = [weight.parameter for weight in self._all]
        self._trained: set[Weight] = set()  # The weights that are known to have trained.

    def _is_in_line(self) -> bool:
        """A quick test for the usual case, in which exactly the frozen weights are switched off."""
        with unguarded():
            are_on = list(map(_REQUIRES_GRAD, self._parameters))
        return not any(map(operator.is_, are_on, map(_IS_FROZEN, self._all)))

    def to_unfreeze(self) -> list[Weight]:
        with unguarded():
            return [weight for weight in self._all if weight.frozen and weight.wants_training()]

    def _to_freeze(self, even_trained: bool) -> list[Weight]:
        with unguarded():
            off = [w for w in self._all if not w.frozen and not w.parameter.requires_grad]
            if not off or not any(weight.wants_training() for weight in self._all):
                return []  # The engine needs a trainable one, and all are off only for a while.
        if even_trained:
            return off
        if unknown := [weight for weight in off if weight not in self._trained]:
            with self._weights.native.table() as table:
                self._trained.update(w for w in unknown if _tables.n_updates(table, w.name) > 0)
        return [weight for weight in off if weight not in self._trained]

    def follow(self) -> None:
        """Collective if anything has changed. No state is given up while it has a gradient."""
        gradient = self._weights.gradient
        if self._is_in_line():
            return
        if not gradient.exists:
            freeze = [] if gradient.foreign.may_exist else self._to_freeze(even_trained=False)
            self.change(self.to_unfreeze(), freeze)
        elif unfreeze := self.to_unfreeze():
            with carrying_gradient(self._weights, self._reducer):
                self.change(unfreeze, [])

    def release(self) -> None:
        """Collective, between steps. Also those that have trained give up their state."""
        freeze = self._to_freeze(even_trained=True)
        for weight in freeze:
            self._weights.gradient.foreign.discard(weight, as_zeros=False)
        self.change(self.to_unfreeze(), freeze)

    def forget_history(self) -> None:
        self._trained.clear()

    def change(self, unfreeze: Iterable[Weight], freeze: Iterable[Weight]) -> None:
        frozen = dict.fromkeys(unfreeze, False) | dict.fromkeys(freeze, True)
        if not frozen:
            return
        for weight, value in frozen.items():
            if not value:
                weight.check_trainable()
        changes = [
            _c.cz_freeze_change(name=_c.encode(weight.name), frozen=value)
            for weight, value in frozen.items()
        ]
        weights = self._weights
        weights.check_idle("change what is frozen")
        weights.settle()
        weights.gradient.flush_discards()
        array = (_c.cz_freeze_change * len(changes))(*changes)
        weights.native.call(lib.cz_engine_freeze, array, len(changes))
        for weight, value in frozen.items():
            weight.frozen = value
            self._trained.discard(weight)
        units = sorted({weight.unit for weight in frozen})
        weights.bind(weights.registry.units[unit] for unit in units)
