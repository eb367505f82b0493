"""The memory of gathered flat parameters, which PyTorch allocates for the engine."""

import ctypes

import torch

from czero._ffi import _c
from czero._ffi._native import Native
from czero._sharding import _access

_NOT_HERE = (
    "this tensor is a view of a parameter that czero has sharded; clone() it inside "
    "czero.zero.GatheredParameters"
)


class Allocator:
    """The engine's allocator. A sharded unit has one storage, which is empty between gathers."""

    def __init__(self, native: Native) -> None:
        self._native = native
        self._persistent: dict[int, dict[int, torch.UntypedStorage]] = {}
        self.resized: dict[int, torch.Tensor] = {}
        callbacks = _c.cz_allocator(
            take=_c.callback(_c.TakeFn, self._take, _c.CZ_ERR_MEMORY),
            give=_c.callback(_c.GiveFn, self._give),
        )
        self.pointer = ctypes.pointer(callbacks)

    def _take(self, unit: int, nbytes: int, persistent: bool, out: list[int]) -> None:
        device = self._native.device
        if persistent:
            storage = torch.UntypedStorage(nbytes, device=device)
            self._persistent.setdefault(unit, {})[storage.data_ptr()] = storage
        else:
            if unit not in self.resized:
                self.resized[unit] = torch.empty(0, dtype=torch.uint8, device=device)
            storage = self.resized[unit].untyped_storage()
            _access.allow(storage)
            storage.resize_(nbytes)
        self._native.wait_for_torch()  # Queued work may still use what was here before.
        out[0] = storage.data_ptr()

    def _give(self, unit: int, address: int) -> None:
        self._native.make_torch_wait()
        if self._persistent.get(unit, {}).pop(address, None) is None and unit in self.resized:
            storage = self.resized[unit].untyped_storage()
            storage.resize_(0)
            _access.forbid(storage, _NOT_HERE)

    def locate(self, unit: int, address: int, nbytes: int) -> tuple[torch.UntypedStorage, int]:
        """A storage that holds these bytes, and their offset in it."""
        for start, block in self._persistent.get(unit, {}).items():
            if start <= address < start + block.nbytes():
                # A storage of its own: torch.save() writes no neighbours, and nothing sees ties.
                return block[address - start : address - start + nbytes], 0
        storage = self.resized[unit].untyped_storage()
        return storage, address - storage.data_ptr()

    def forget(self, unit: int) -> None:
        """Before a released unit is laid out anew, so that old views cannot see the new layout."""
        self.resized.pop(unit, None)
