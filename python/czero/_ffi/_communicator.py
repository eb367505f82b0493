"""The engine's communicator, over torch.distributed."""

import contextlib
import ctypes
import functools
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from czero._ffi import _c, _timeout
from czero._ffi._c import lib
from czero._ffi._memory import host_view
from czero.errors import ArgumentError

_BUCKET_NBYTES = 1 << 24
# Each of gloo's messages waits for its worker threads, so small ones waste half of the time.
_CHUNK_NBYTES = 1 << 23
_SHORTEST_POLL_SECONDS = 0.0005
_LONGEST_POLL_SECONDS = 0.05


@functools.lru_cache(maxsize=1024)
def _message(address: int, nbytes: int) -> list[torch.Tensor]:
    """The same few buffers travel in every step. A view owns nothing, so it cannot go stale."""
    return [host_view(address, nbytes)]


def _buckets(tensors: Iterable[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    bucket: list[torch.Tensor] = []
    nbytes = 0
    for tensor in tensors:
        if bucket and (nbytes + tensor.nbytes > _BUCKET_NBYTES or tensor.dtype != bucket[0].dtype):
            yield bucket
            bucket, nbytes = [], 0
        bucket.append(tensor)
        nbytes += tensor.nbytes
    if bucket:
        yield bucket


class Communicator:
    """Has a gloo group of its own, so the user's collectives cannot get between the engine's."""

    def __init__(self) -> None:
        self.rank: int = dist.get_rank() if dist.is_initialized() else 0
        self.world_size: int = dist.get_world_size() if dist.is_initialized() else 1
        self._group: Any = None
        # Keys that the ranks share. It cannot be looked up after destroy_process_group().
        self.store: Any = None
        self._n_barriers: Counter[str] = Counter()
        self.lock = threading.RLock()  # For the communicator, and so for the engine.
        self._transport = _c.cz_transport(
            rank=self.rank,
            n_ranks=self.world_size,
            chunk_nbytes=_CHUNK_NBYTES,
            swap=_c.callback(_c.SwapFn, self._swap, _c.CZ_ERR_COMM),
        )
        self.handle: Any = None
        if self.world_size > 1:
            self._connect()
        else:
            self.handle = _c.create(lib.cz_comm_create, self._transport)

    def _connect(self) -> None:
        timeout = _timeout.users_timeout()
        self._group = dist.new_group(backend="gloo", timeout=timeout + _timeout.GLOO_MARGIN)
        store = dist.distributed_c10d._get_process_group_store(self._group)
        self.store = dist.PrefixStore("czero", store)
        notes = _timeout.Notes(self.store, self.rank)
        self._transport.announce = _c.callback(_c.AnnounceFn, notes.announce, _c.CZ_ERR_COMM)
        self._transport.listen = _c.callback(_c.ListenFn, notes.listen, _c.CZ_ERR_COMM)
        self.handle = _c.create(lib.cz_comm_create, self._transport)
        limit = _c.cz_timeout(seconds=timeout.total_seconds(), setting=_timeout.SETTING)
        _c.call(lib.cz_comm_set_timeout, self.handle, limit)

    def close(self) -> None:
        handle, self.handle = self.handle, None
        lib.cz_comm_destroy(handle)
        group, self._group = self._group, None
        if group is None:
            return
        # Gloo's end waits for its workers, which need the GIL to free a tensor. A backend releases
        # the GIL for that, and before PyTorch 2.8 a group does not, so the backend goes last.
        backend = group._get_backend(torch.device("cpu"))
        if dist.is_initialized():
            with contextlib.suppress(ValueError):  # It went with an earlier default group.
                dist.destroy_process_group(group)
        del group
        del backend

    @property
    def group(self) -> Any:  # noqa: ANN401
        """None for a lone rank, and after close(), which must drop the last reference."""
        return self._group

    # Sends and receives start on the calling thread, while gloo's collectives wait for a worker.
    def _swap(self, pointer: "ctypes._Pointer[_c.cz_swap]") -> None:
        swap = pointer[0]
        works = []
        # In this order gloo moves a MiB each way in two thirds of the time.
        if nbytes := swap.send_nbytes:
            works.append(self._group.send(_message(swap.send, nbytes), swap.to_rank, 0))
        if nbytes := swap.receive_nbytes:
            works.append(self._group.recv(_message(swap.receive, nbytes), swap.from_rank, 0))
        for work in works:
            work.wait()

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        """Puts a collective of gloo's under the watchdog, which can name a hung rank."""
        if not self.handle:
            raise ArgumentError("the engine has been destroyed; make a new one")
        before = lib.cz_comm_set_activity(self.handle, _c.CZ_ACTIVITY_WAITING)
        try:
            yield
        finally:
            lib.cz_comm_set_activity(self.handle, before)

    @contextlib.contextmanager
    def propagating_failure(self) -> Iterator[None]:
        """Collective, outside a pass. What one rank raises in the block, all raise."""
        failure = None
        try:
            yield
        except Exception as exception:
            failure = exception
        self.agree(failure)

    def agree(self, failure: Exception | None) -> None:
        """Collective, outside a pass. Raises on all ranks if any has a failure."""
        with self.lock:
            _c.propagate_failure(lib.cz_comm_agree, self.handle, failure)

    def all_reduce_sum(self, *values: int) -> list[int]:
        """Collective, outside a pass. Each value's sum over the ranks, which must be below 2^53."""
        sums = (ctypes.c_double * len(values))(*values)
        with self.lock:
            _c.call(lib.cz_comm_sum, self.handle, sums, len(sums))
        return [int(total) for total in sums]

    def are_same(self, value: int) -> bool:
        """Collective, outside a pass. Compares 16 bits, so that their squares add up exactly."""
        low = value & 0xFFFF
        total, squares = self.all_reduce_sum(low, low * low)
        return total**2 == self.world_size * squares

    def store_barrier(self, event: str, keeps_waiting: Callable[[float], bool]) -> bool:
        """A barrier in torch.distributed's store, which leaves the communicator free to serve.

        `keeps_waiting` gets the seconds that have passed. False if it gives up before all arrive.
        """
        if self.world_size == 1:
            return True
        self._n_barriers[event] += 1
        began = time.monotonic()
        n_arrived = self.store.add(event, 1)
        while n_arrived < self._n_barriers[event] * self.world_size:
            waited = time.monotonic() - began
            if not keeps_waiting(waited):
                return False
            time.sleep(min(_LONGEST_POLL_SECONDS, _SHORTEST_POLL_SECONDS + waited / 10))
            n_arrived = self.store.add(event, 0)
        return True

    def all_gather_object(self, value: Any) -> list[Any]:  # noqa: ANN401
        """Collective. Every rank's value."""
        values = [value] * self.world_size
        if self.world_size > 1:
            with self._waiting():
                dist.all_gather_object(values, value, group=self._group)
        return values

    def broadcast(self, tensors: Iterable[torch.Tensor], source: int = 0) -> None:
        """Collective. Gives the tensors, on any device, the values that they have on `source`."""
        if self.world_size == 1:
            return
        for bucket in _buckets(tensor.detach() for tensor in tensors if tensor.numel() > 0):
            parts = [tensor.reshape(-1).cpu() for tensor in bucket]
            flat = torch.cat(parts) if len(parts) > 1 else parts[0].contiguous()
            with self._waiting():
                dist.broadcast(flat.view(torch.uint8), source, group=self._group)
            if self.rank != source:
                for tensor, part in zip(bucket, flat.split(list(map(len, parts))), strict=True):
                    tensor.copy_(part.view(tensor.shape))
