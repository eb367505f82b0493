"""A thread that serves the other ranks' gathers while this rank is busy elsewhere.

A gather needs every rank, but a rank may be in the user's own barrier, or simply have nothing to
gather. A rank that has waited a while says so in torch.distributed's store, and the progress thread
of each other rank joins that round. While the ranks keep in step, the threads only poll.
"""

import atexit
import contextlib
import math
import threading
import time
import warnings
from collections.abc import Iterator

from czero._ffi._native import Native
from czero._sharding._phases import Phases
from czero.errors import ArgumentError

_SLOW_SECONDS = 0.25
_FAST_SECONDS = 0.0005  # While one rank goes on alone.
# A rank that is merely slow in its pass soon comes by itself, and asks for the same unit.
_IN_PASS_SECONDS = 5
_LINGER_SECONDS = 5
_WARNING_SECONDS = 30
_LIMIT_SECONDS = 600


class ProgressThread:
    def __init__(self, native: Native, phases: Phases) -> None:
        """Collective."""
        self._native = native
        self._comm = native.comm
        self._phases = phases
        self._heard = (0, 0.0)  # The round that a rank last said it waits in, and since when.
        self._first_round: int | None = None  # Of the call that is gathering.
        self._last_served_pass = -1
        self._last_need = -math.inf
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="czero progress", daemon=True)
        if self._comm.world_size > 1:
            self._comm.store.add("waiting", 0)
            self._thread.start()
            atexit.register(self.linger)

    def stop(self) -> None:
        self._stopping.set()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()
        atexit.unregister(self.linger)

    def linger(self) -> None:
        """Stops once no rank asks for more: one may be late, or saving the model alone."""
        self._last_need = time.monotonic()
        with contextlib.suppress(RuntimeError):  # The store has gone with rank 0.
            self._comm.store_barrier("ended", lambda _: self._quiet_seconds() < _LINGER_SECONDS)
        self.stop()

    def _quiet_seconds(self) -> float:
        return time.monotonic() - self._last_need

    @contextlib.contextmanager
    def gathering(self) -> Iterator[None]:
        """Around a call that may wait for the other ranks to gather a unit."""
        with self._comm.lock:
            self._first_round = self._native.n_rounds + 1
            try:
                yield
            finally:
                self._first_round = None

    def _awaited_round(self) -> int | None:
        first, latest = self._first_round, self._native.n_rounds
        return latest if first is not None and latest >= first else None

    def _watch(self) -> None:
        last_seen = None
        pause = _SLOW_SECONDS
        # If the engine has stopped or a rank is lost, this rank's next own call reports it.
        with contextlib.suppress(Exception):
            while not self._stopping.wait(pause):
                awaited = self._awaited_round()
                if awaited is not None and awaited == last_seen:
                    self._comm.store.set("waiting", str(awaited))
                    self._last_need = time.monotonic()
                elif self._serve(self._comm.store.add("waiting", 0)):
                    self._last_need = time.monotonic()
                last_seen = awaited
                is_recent = self._quiet_seconds() < 2 * _SLOW_SECONDS
                pause = _FAST_SECONDS if is_recent else _SLOW_SECONDS

    def _serve(self, awaited: int) -> bool:
        """Another rank has begun that round, and needs this one for it and all before it."""
        if awaited != self._heard[0]:
            self._heard = (awaited, time.monotonic())
        is_early = time.monotonic() - self._heard[1] < _IN_PASS_SECONDS
        if self._phases.is_in_pass and is_early and self._last_served_pass != self._phases.n_passes:
            return False
        if not self._comm.lock.acquire(blocking=False):
            return False
        try:
            is_behind = self._native.n_rounds < awaited
            if is_behind:
                self._last_served_pass = self._phases.n_passes
                self._native.serve()
            return is_behind
        finally:
            self._comm.lock.release()

    def barrier_after_write(self, name: str) -> None:
        """Waits until all ranks have come as far with a write into that weight."""
        problem = (
            f'rank {self._comm.rank} wrote into "{name}", and the others have not; write on all '
            "ranks, or inside GatheredParameters(parameters, modifier_rank=...)"
        )
        has_warned = False

        def keeps_waiting(waited: float) -> bool:
            nonlocal has_warned
            if waited > _WARNING_SECONDS and not has_warned:
                has_warned = True
                warnings.warn(f"waiting, because {problem}", stacklevel=1)
            return waited <= _LIMIT_SECONDS

        if not self._comm.store_barrier("writes", keeps_waiting):
            raise ArgumentError(problem)
