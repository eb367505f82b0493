"""Where the ranks learn that one of them has left a step, so that all can still save."""

import enum
from collections.abc import Callable

from czero._ffi._c import lib
from czero._sharding._weights import Weights
from czero.errors import ArgumentError


class Place(enum.IntEnum):
    OUTSIDE = 0  # Of a step: saving, loading or exporting.
    BACKWARD = 1
    GRADIENTS = 2
    UPDATE = 3
    DISCARD = 4


_DOINGS = {
    Place.OUTSIDE: "has left the step",
    Place.BACKWARD: "is in backward()",
    Place.GRADIENTS: "uses the values of .grad",
    Place.UPDATE: "is in step()",
    Place.DISCARD: "discards gradients with zero_grad()",
}


class RollCall:
    def __init__(self, weights: Weights, give_up_step: Callable[[], None]) -> None:
        self._weights = weights
        self._ranks = weights.native.ranks
        self._give_up_step = give_up_step

    def attend(self, place: Place, failure: BaseException | None = None) -> None:
        """Collective. Ends the pass, and raises `failure`.

        If a rank has failed or is in another place, all give up the step. Those within it then
        raise, and those outside wait for them.
        """
        try:
            self._weights.settle()
        except ArgumentError as refusal:
            failure = failure or refusal
        while not self._are_all_present(place, failure):
            pass
        if failure is not None:
            raise failure

    def _are_all_present(self, place: Place, failure: BaseException | None) -> bool:
        ranks = self._ranks
        self._weights.native.call(lib.cz_engine_end_pass)
        if ranks.count == 1:
            return True
        n_failed, *n_by_place = ranks.add_up(failure is not None, *(p is place for p in Place))
        if n_failed == 0 and n_by_place[place] == ranks.count:
            return True

        is_within_step = n_by_place[Place.OUTSIDE] < ranks.count
        reports = ranks.collect((place, failure and f"{type(failure).__name__}: {failure}"))
        if is_within_step:
            self._give_up_step()
        if failure is not None:
            raise failure
        if place is Place.OUTSIDE and is_within_step:
            return False
        raise ArgumentError(_describe(reports))


def _describe(reports: list[tuple[Place, str | None]]) -> str:
    for rank, (_, failure) in enumerate(reports):
        if failure:
            return f"rank {rank} has failed with {failure}; the last update can still be saved"
    places = [place for place, _ in reports]
    odd = next(rank for rank, place in enumerate(places) if place is not places[0])
    return (
        f"rank 0 {_DOINGS[places[0]]} while rank {odd} {_DOINGS[places[odd]]}, so this step was "
        "given up; make such calls on all ranks. The last update can still be saved"
    )
