"""Tensors that are private mappings of files, which the ranks of a machine hold in RAM once."""

import os
from dataclasses import dataclass
from pathlib import Path

import torch


def _identify(path: str) -> tuple[int, int, int]:
    """Without the device, whose number for a shared file system differs between machines."""
    status = Path(path).stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class Place:
    """Where a tensor's bytes begin in a file."""

    path: str
    offset: int
    identity: tuple[int, int, int]

    @classmethod
    def in_file(cls, path: str, offset: int = 0) -> "Place":
        return cls(path, offset, _identify(path))

    def map(self, like: torch.Tensor) -> torch.Tensor | None:
        """None unless this rank sees that very file. Writes to the tensor stay in this process."""
        end = self.offset + like.nbytes
        try:
            if _identify(self.path) != self.identity or self.offset % like.itemsize:
                return None
            storage = torch.UntypedStorage.from_file(self.path, False, end)
        except (OSError, RuntimeError):
            return None
        # A storage of just these bytes, since copies and pickles take a whole one.
        flat = torch.empty(0, dtype=like.dtype, device="cpu").set_(storage[self.offset : end])
        return flat.view(like.shape)


def find_place(tensor: torch.Tensor) -> Place | None:
    """The file that the tensor's memory was mapped from. The tensor may have changed since."""
    address = tensor.data_ptr()
    try:
        for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines():
            span, _, offset, _, _, *path = line.split(maxsplit=5)
            begin, end = (int(bound, 16) for bound in span.split("-"))
            if begin <= address < end and path and path[0].startswith("/"):
                return Place.in_file(path[0], int(offset, 16) + address - begin)
    except OSError:  # The file is deleted, or the system does not tell.
        pass
    return None


def have_same_bytes(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Unlike torch.equal(), it takes a NaN for itself, and tells 0 from -0."""
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    integers = {2: torch.int16, 4: torch.int32}.get(first.itemsize, torch.uint8)
    return bool(torch.equal(*(t.detach().reshape(-1).view(integers) for t in (first, second))))
