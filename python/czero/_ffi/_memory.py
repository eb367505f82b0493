"""Tensors over memory that C owns, and the types that both sides know."""

import ctypes
from types import SimpleNamespace

import torch

from czero._ffi import _c

DTYPES = tuple(getattr(torch, name) for name in _c.DTYPE_NAMES)

# One type for all sizes, since ctypes makes and keeps a class for each length.
_AnyBytes = ctypes.c_char * (1 << 60)


def host_view(address: int, numel: int, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
    """`numel` must not be 0."""
    return torch.frombuffer(_AnyBytes.from_address(address), dtype=dtype, count=numel)


def view(address: int, numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        return host_view(address, numel, dtype)
    # As bytes, because the interface has no name for bf16.
    interface = {
        "shape": (numel * dtype.itemsize,),
        "typestr": "|u1",
        "data": (address, False),
        "version": 2,
    }
    memory = SimpleNamespace(__cuda_array_interface__=interface)
    return torch.as_tensor(memory, device=device).view(dtype)


def return_free_memory(device: torch.device) -> None:
    """Hands back what the allocators keep of freed tensors."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
