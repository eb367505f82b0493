"""Tells the engine when the model's passes run, in which the ranks need not negotiate."""

import contextlib
from collections.abc import Iterator

from czero._ffi import _c, _torch_collectives
from czero._ffi._c import lib
from czero._ffi._native import Native


class Phases:
    """Between the passes a script may wait for other ranks, so no collective is promised there."""

    def __init__(self, native: Native) -> None:
        self._native = native
        self._phase = _c.CZ_PHASE_ANY
        self._running: list[object] = []  # The modules, or the backward pass, from the outermost.
        self.n_passes = 0
        self._n_collectives = 0  # At the start of the outermost pass.
        # A model with collectives of its own, as SyncBatchNorm has, waits for other ranks too.
        self._model_communicates = False
        self.suspend()

    @property
    def is_in_pass(self) -> bool:
        """One in which this rank is expected to wait for no other, except through the engine."""
        return self._phase not in {_c.CZ_PHASE_ANY, _c.CZ_PHASE_OUTSIDE}

    def _set(self, phase: int) -> None:
        if self._native.comm.group is not None and phase != self._phase:
            self._phase = phase
            self._native.call(lib.cz_engine_set_phase, phase)

    def suspend(self) -> None:
        """For the rest of the pass: serves what was promised, and promises no more."""
        self._set(_c.CZ_PHASE_OUTSIDE)

    def enter(self, phase: int, runner: object) -> None:
        self._running.append(runner)
        if len(self._running) > 1 or self._native.comm.group is None:
            return
        self.n_passes += 1
        self._n_collectives = _torch_collectives.count_all(self._native.comm.group)
        self._set(phase)
        if self._model_communicates:  # Other ranks may not know that, and hear it now.
            self.suspend()

    def leave(self, runner: object) -> None:
        if self._running and self._running[-1] is runner:  # Or a hook failed before enter().
            self._running.pop()
        if not self._running and self.is_in_pass:
            n_collectives = _torch_collectives.count_all(self._native.comm.group)
            self._model_communicates |= n_collectives != self._n_collectives
            self.suspend()

    def leave_all(self) -> None:
        """KeyboardInterrupt skips a module's hooks."""
        self._running.clear()
        self.suspend()

    @contextlib.contextmanager
    def backward(self, is_last: bool) -> Iterator[None]:
        self.leave_all()
        self.enter(_c.CZ_PHASE_LAST_BACKWARD if is_last else _c.CZ_PHASE_BACKWARD, self)
        try:
            yield
        finally:
            del self._running[1:]
            self.leave(self)
