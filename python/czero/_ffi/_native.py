"""The C engine, with all that must live as long as it does."""

import atexit
import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterator
from ctypes import c_void_p
from typing import Any

import torch

from czero._ffi import _c, _torch_collectives
from czero._ffi._c import lib
from czero._ffi._communicator import Communicator
from czero._ffi._memory import DTYPES
from czero.errors import ArgumentError

_CRASH_SECONDS = 10
_COUNTLESS = 1 << 62
# Where the engine may work in autograd's gradients. That saves a copy, and a gradient's memory
# during the forward pass. On the CPU, touching their fresh pages in each step costs more.
LENDING_DEVICES = {"cuda"}


class Native:
    def __init__(self, comm: Communicator) -> None:
        self.comm = comm
        self.device = torch.device("cpu")
        self._engine: c_void_p | None = None
        self._gpu: c_void_p | None = None
        self._stream: torch.cuda.ExternalStream | None = None
        self._options = _c.cz_engine_options()
        self._is_open = True
        self._is_saving = False
        self._counts_collectives = False

    def open_gpu(self, index: int) -> None:
        """Collective."""
        self.device = torch.device("cuda", index)
        torch.cuda.set_device(self.device)
        self._gpu = _c.create(lib.cz_gpu_open, self.comm.handle, index)
        self._stream = torch.cuda.ExternalStream(lib.cz_gpu_stream(self._gpu), self.device)

    def start(self, options: _c.cz_engine_options) -> None:
        """Collective."""
        options.comm, options.gpu = self.comm.handle, self._gpu
        options.lends_gradients = self.device.type in LENDING_DEVICES
        self._options = options  # It keeps the allocator's functions alive.
        self.wait_for_torch()
        self._engine = _c.create(lib.cz_engine_create, options)
        info = self.info()
        queues = self.device.type in _torch_collectives.QUEUEING_DEVICES
        self._counts_collectives = queues and info.shards_weights and self.comm.world_size > 1
        self.dtype: torch.dtype = DTYPES[info.dtype]
        self.config: dict[str, Any] = json.loads(info.config)

    def close(self) -> None:
        if not self._is_open:
            return
        self._is_open = False
        if self._stream is not None:
            torch.cuda.synchronize(self.device)
        engine, self._engine, self._stream = self._engine, None, None
        lib.cz_engine_destroy(engine)
        lib.cz_gpu_close(self._gpu)
        self.comm.close()

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self.close()

    @property
    def is_open(self) -> bool:
        return self._is_open

    @property
    def engine(self) -> c_void_p:
        if self._engine is None:
            raise ArgumentError("this engine was destroyed; call initialize again")
        return self._engine

    def info(self) -> _c.cz_engine_info:
        info = _c.cz_engine_info()
        lib.cz_engine_get_info(self.engine, info)
        return info

    def current_stream(self) -> int:
        """A number for PyTorch's current stream. It is cheap enough to ask for each parameter."""
        return 0 if self._stream is None else torch._C._cuda_getCurrentRawStream(self.device.index)

    def wait_for_torch(self) -> None:
        """Makes the engine's stream wait for what PyTorch has queued."""
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self.device))

    def make_torch_wait(self) -> None:
        """Makes PyTorch's stream wait for what the engine has queued."""
        if self._stream is not None:
            torch.cuda.current_stream(self.device).wait_stream(self._stream)

    def call(self, function: Callable[..., int], *arguments: object) -> None:
        """Calls a cz_engine_ function as if it ran on PyTorch's current stream."""
        if self._stream is None:
            with self.comm.lock:
                self._call_after_collectives(function, arguments)
            return
        with self.comm.lock, self._on_device():
            self.wait_for_torch()
            self._call_after_collectives(function, arguments)
            self.make_torch_wait()

    def _call_after_collectives(
        self, function: Callable[..., int], arguments: tuple[object, ...]
    ) -> None:
        engine = self.engine
        if self._counts_collectives:
            count = _torch_collectives.count_queued(self.comm.group, self.device)
            lib.cz_engine_note_collectives(engine, count)
        _c.call(function, engine, *arguments)

    def await_unit(self, unit: int) -> None:
        """Returns once the unit's new weights are in place, so that every stream sees them.

        It leaves PyTorch's stream alone, whose queued work need not end first.
        """
        with self.comm.lock, self._on_device():
            _c.call(lib.cz_engine_acquire, self.engine, unit)
            _c.call(lib.cz_engine_release, self.engine, unit)
            if self._stream is not None:
                self._stream.synchronize()

    def is_capturing(self) -> bool:
        """Whether PyTorch is recording a CUDA graph."""
        return self._stream is not None and bool(torch.cuda.is_current_stream_capturing())

    def begin_save(self, options: _c.cz_save_options) -> None:
        """Collective."""
        self.call(lib.cz_engine_save, options)
        if options.background:
            self._is_saving = True
            atexit.register(self._end_save_at_exit)

    def finish_save(self) -> None:
        """Collective. Waits for a background save, if there is one, and raises its failure."""
        if self._is_saving:
            self._is_saving = False
            atexit.unregister(self._end_save_at_exit)
            self.call(lib.cz_engine_poll_save, True, _c.cz_save_result())

    def _end_save_at_exit(self) -> None:
        """A save that was accepted is finished, or else the program fails."""
        if not self._is_open:
            return
        try:
            # After a crash the others may wait for this rank elsewhere, until it has gone.
            has_crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
            patience = _CRASH_SECONDS if has_crashed else 0
            all_end = self.comm.store_barrier("exit", lambda waited: waited < patience)
            if has_crashed and not all_end:
                raise ArgumentError("this rank has crashed, and the others have not ended")
            self.finish_save()
        except Exception as failure:
            print(f"czero: the last checkpoint was not committed: {failure}", file=sys.stderr)
            with self.comm.lock:
                self.close()
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(1)  # Python ignores what is raised this late.

    def serve(self) -> None:
        """Leaves PyTorch's stream alone, since that may be waiting for the rank that is served."""
        with self.comm.lock, self._on_device():
            if self._counts_collectives:  # The script's thread may launch one at any moment.
                lib.cz_engine_note_collectives(self.engine, _COUNTLESS)
            _c.call(lib.cz_engine_serve, self.engine)

    @property
    def n_rounds(self) -> int:
        """That this rank has begun. All ranks count alike. Needs no lock."""
        return int(lib.cz_engine_n_rounds(self.engine))

    def _on_device(self) -> Any:  # noqa: ANN401
        return contextlib.nullcontext() if self._stream is None else torch.cuda.device(self.device)

    @contextlib.contextmanager
    def stopping_on_failure(self) -> Iterator[None]:
        """For a part of a pass: what it raises stops the engine, so no rank waits for this one."""
        try:
            yield
        except Exception as failure:
            with self.comm.lock:
                _c.propagate_failure(lib.cz_engine_abort, self.engine, failure)

    @contextlib.contextmanager
    def table(self) -> Iterator[c_void_p]:
        self.wait_for_torch()
        table = _c.create(lib.cz_engine_open_table, self.engine)
        try:
            with self.comm.lock:
                yield table
        finally:
            lib.cz_table_close(table)
