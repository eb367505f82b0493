"""A barrier at which the ranks learn that one has left the step, so that all can still save."""

import enum
from collections.abc import Callable

from czero._ffi._c import lib
from czero._sharding._weights import Weights
from czero.errors import ArgumentError


class CallSite(enum.IntEnum):
    OUTSIDE = 0  # Of a step: saving, loading or exporting.
    BACKWARD = 1
    GRADIENTS = 2
    UPDATE = 3
    DISCARD = 4


_ACTIONS = {
    CallSite.OUTSIDE: "has left the step",
    CallSite.BACKWARD: "is in backward()",
    CallSite.GRADIENTS: "uses the values of .grad",
    CallSite.UPDATE: "is in step()",
    CallSite.DISCARD: "discards gradients with zero_grad()",
}


class StepBarrier:
    def __init__(self, weights: Weights, abandon_step: Callable[[], None]) -> None:
        self._weights = weights
        self._comm = weights.native.comm
        self._abandon_step = abandon_step

    def wait(self, site: CallSite, failure: BaseException | None = None) -> None:
        """Collective. Ends the pass, and raises `failure`.

        If a rank has failed or is at another call site, all abandon the step. The ranks within the
        step then raise, and those outside it wait for them.
        """
        try:
            self._weights.settle()
        except ArgumentError as refusal:
            failure = failure or refusal
        while not self._negotiate(site, failure):
            pass
        if failure is not None:
            raise failure

    def _negotiate(self, site: CallSite, failure: BaseException | None) -> bool:
        """False if this rank must wait for others that are leaving the step."""
        comm = self._comm
        self._weights.native.call(lib.cz_engine_end_pass)
        if comm.world_size == 1:
            return True
        n_failed, *n_by_site = comm.all_reduce_sum(
            failure is not None, *(other is site for other in CallSite)
        )
        if n_failed == 0 and n_by_site[site] == comm.world_size:
            return True

        is_within_step = n_by_site[CallSite.OUTSIDE] < comm.world_size
        reports = comm.all_gather_object((site, failure and f"{type(failure).__name__}: {failure}"))
        if is_within_step:
            self._abandon_step()
        if failure is not None:
            raise failure
        if site is CallSite.OUTSIDE and is_within_step:
            return False
        raise ArgumentError(_describe(reports))


def _describe(reports: list[tuple[CallSite, str | None]]) -> str:
    for rank, (_, failure) in enumerate(reports):
        if failure:
            return f"rank {rank} has failed with {failure}; the last update can still be saved"
    sites = [site for site, _ in reports]
    odd = next(rank for rank, site in enumerate(sites) if site is not sites[0])
    return (
        f"rank 0 {_ACTIONS[sites[0]]} while rank {odd} {_ACTIONS[sites[odd]]}, so this step was "
        "given up; make such calls on all ranks. The last update can still be saved"
    )
