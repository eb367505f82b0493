"""What the library's watchdog needs from torch.distributed: the timeout, and a way for notes."""

import contextlib
import ctypes
import struct
import sys
from collections import deque
from datetime import timedelta
from typing import Any

import torch.distributed as dist

SETTING = b"the timeout of init_distributed() or init_process_group(), or the Trainer's ddp_timeout"
# gloo's own timeout names no rank, so it must not come before the roll call has ended.
GLOO_MARGIN = timedelta(minutes=5)

_KEY = "notes"
_NOTE = struct.Struct("<IB")  # Its rank, and its value.


def users_timeout() -> timedelta:
    """The default process group's."""
    group: Any = dist.group.WORLD
    timeout: timedelta = dist.constants.default_pg_timeout
    for device in group._device_types:
        with contextlib.suppress(AttributeError):  # The MPI backend has no options.
            timeout = group._get_backend(device).options._timeout
            break
    return timeout


class Notes:
    """cz_transport's `announce` and `listen`, as one value in the store that all ranks add to."""

    def __init__(self, store: dist.Store, rank: int) -> None:
        self._store: Any = store
        self._rank = rank
        # A job that torchrun has restarted may find the notes that ended its last attempt.
        self._read_nbytes = len(self._all())
        self._unheard: deque[tuple[int, int]] = deque()

    def _all(self) -> bytes:
        return self._store.get(_KEY) if self._store.check([_KEY]) else b""

    def announce(self, note: int) -> None:
        self._store.append(_KEY, _NOTE.pack(self._rank, note))
        with contextlib.suppress(Exception):  # The process is about to end, without Python's help.
            sys.stdout.flush()

    def listen(
        self, from_rank: "ctypes._Pointer[ctypes.c_size_t]", note: "ctypes._Pointer[ctypes.c_int]"
    ) -> None:
        if not self._unheard:
            notes = self._all()
            self._unheard.extend(_NOTE.iter_unpack(notes[self._read_nbytes :]))
            self._read_nbytes = len(notes)
        if self._unheard:
            from_rank[0], note[0] = self._unheard.popleft()
