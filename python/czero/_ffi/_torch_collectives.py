"""Counts the collectives that the script has launched through torch.distributed."""

import torch
import torch.distributed as dist

# Where a collective returns once it is queued, and holds up the device until all ranks join it.
QUEUEING_DEVICES = {"cuda"}
_COUNTING_BACKENDS = {"gloo", "nccl"}


def _count(group: dist.ProcessGroup, device: torch.device) -> int:
    if torch.device(device.type) not in group._device_types:
        return 0
    backend = group._get_backend(device)
    return backend._get_sequence_number_for_group() if backend.name() in _COUNTING_BACKENDS else 0


def _groups_but(own: dist.ProcessGroup) -> list[dist.ProcessGroup]:
    return [group for group in list(dist.distributed_c10d._world.pg_map) if group is not own]


def count_all(own: dist.ProcessGroup) -> int:
    """In all groups but the engine's own."""
    return sum(_count(group, on) for group in _groups_but(own) for on in group._device_types)


def count_queued(own: dist.ProcessGroup, device: torch.device) -> int:
    """Those on the device that all ranks must join."""
    return sum(_count(group, device) for group in _groups_but(own) if group.size() == own.size())
