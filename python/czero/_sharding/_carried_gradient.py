"""Carries the step's gradient across a change of the frozen set, before which it must be gone."""

import contextlib
from collections.abc import Iterator
from ctypes import c_size_t

import torch

from czero._ffi._c import lib
from czero._ffi._communicator import Communicator
from czero._sharding._reducer import Reducer
from czero._sharding._weights import Weights


def _sizes(comm: Communicator, parts: list[torch.Tensor]) -> list[tuple[int, ...]]:
    """Collective. For each tensor, the length of each rank's part."""
    return list(zip(*comm.all_gather_object([len(part) for part in parts]), strict=True))


@contextlib.contextmanager
def carrying_gradient(weights: Weights, reducer: Reducer) -> Iterator[None]:
    """Collective. Each rank's part waits in RAM, and comes back bit for bit."""
    native, shards, comm = weights.native, weights.gradient.shards, weights.native.comm
    copies = [part.to("cpu", copy=True) for part in shards.parts()]
    old_sizes = _sizes(comm, copies)
    used = [weight for weight in weights.registry.weights if any(old_sizes[weight.index])]
    shards.close()
    indices = (c_size_t * len(used))(*(weight.index for weight in used))
    native.call(lib.cz_engine_discard, indices, len(used), False)
    try:
        yield
    finally:  # A change that is refused must not lose the gradient either.
        zero = torch.zeros((), dtype=native.dtype, device=native.device)
        reducer.hand_over({weight: zero.expand(weight.shape) for weight in used})
        parts = shards.parts()
        new_sizes = _sizes(comm, parts)
        for weight in used:
            values, sizes = copies[weight.index], new_sizes[weight.index]
            if sizes != old_sizes[weight.index]:
                values = torch.cat(comm.all_gather_object(values)).split(sizes)[comm.rank]
            parts[weight.index].copy_(values)
        shards.close()
