"""Finding the other ranks, whichever launcher started them."""

import os
import re
import socket
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from czero.errors import ConfigError

DEFAULT_PORT = 29500
_SLURM_PORTS = range(20000, 29000)  # Below those that Linux hands out itself.


class _Launcher(NamedTuple):
    """The variables that a launcher sets."""

    rank: str
    n_ranks: str
    local_rank: str
    n_local_ranks: str | None = None
    n_hosts: str | None = None


_TORCHRUN = _Launcher("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
# The step's variables are absent from a batch script's own processes.
_SLURM = _Launcher(
    "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", n_hosts="SLURM_STEP_NUM_NODES"
)
# Each may run within a task of a later one.
_LAUNCHERS = (
    _TORCHRUN,
    _Launcher(
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    _Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    _SLURM,
)


@dataclass(frozen=True)
class _Place:
    rank: int = 0
    n_ranks: int = 1
    launchers: tuple[_Launcher, ...] = ()  # Those that give this rank and this number of ranks.

    def find_local_rank(self) -> int | None:
        variables = ("LOCAL_RANK", *(launcher.local_rank for launcher in self.launchers))
        return next((_number(name) for name in variables if name in os.environ), None)

    def is_on_one_host(self) -> bool:
        for launcher in self.launchers:
            if launcher.n_local_ranks and launcher.n_local_ranks in os.environ:
                return _number(launcher.n_local_ranks) >= self.n_ranks
            if launcher.n_hosts and launcher.n_hosts in os.environ:
                return _number(launcher.n_hosts) == 1
        return self.launchers in ((), (_TORCHRUN,))  # As when the ranks are started by hand.


def _number(variable: str) -> int:
    text = os.environ[variable]
    if not text.isdecimal():
        raise ConfigError(f'{variable} is "{text}"; it must be a whole number, from 0')
    return int(text)


def _find_place(discover: bool) -> _Place:
    """The innermost launcher counts. Others may know more of the same ranks, as Slurm does when it
    speaks PMI, or when a script has copied its variables to RANK and WORLD_SIZE."""
    places = {
        launcher: (_number(launcher.rank), _number(launcher.n_ranks))
        for launcher in (_LAUNCHERS if discover else [_TORCHRUN])
        if launcher.rank in os.environ and launcher.n_ranks in os.environ
    }
    innermost = next(iter(places.values()), (0, 1))
    return _Place(*innermost, tuple(each for each in places if places[each] == innermost))


def count_launched_ranks() -> int:
    return _find_place(discover=True).n_ranks


def first_host(nodes: str) -> str:
    """The first name of one of Slurm's lists, such as "gpu[03-05,9],cpu1"."""
    expanded = re.sub(r"\[([^],-]*)[^]]*\]", r"\1", nodes)
    return expanded.split(",")[0]


def _first_address(place: _Place) -> str:
    if place.is_on_one_host():
        return "127.0.0.1"
    if _SLURM in place.launchers and (nodes := os.environ.get("SLURM_STEP_NODELIST")):
        return first_host(nodes)
    raise ConfigError(
        "the ranks may be on several machines, and MASTER_ADDR is not set; set it to the name of "
        "rank 0's machine, as in: mpirun -x MASTER_ADDR=node0"
    )


def _choose_port(place: _Place, asked: int) -> int:
    """Slurm may put several jobs on a machine, or several steps, so each gets its own port."""
    if asked != DEFAULT_PORT or _SLURM not in place.launchers:
        return asked
    step = f"{os.environ.get('SLURM_JOB_ID')}.{os.environ.get('SLURM_STEP_ID')}"
    return _SLURM_PORTS[zlib.crc32(step.encode()) % len(_SLURM_PORTS)]


def _rank_on_host(hosts: list[Any], rank: int) -> int:
    return hosts[:rank].count(hosts[rank])


def _ask_for_local_rank() -> int:
    """Collective. It goes through the store, since no rank knows its GPU yet."""
    store = dist.distributed_c10d._get_default_store()
    keys = [f"czero/host/{rank}" for rank in range(dist.get_rank() + 1)]
    store.set(keys[-1], socket.gethostname())
    return _rank_on_host(store.multi_get(keys), dist.get_rank())


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = DEFAULT_PORT,
    verbose: bool = True,
    timeout: timedelta | None = None,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Starts torch.distributed, unless it runs, and sets RANK, WORLD_SIZE and LOCAL_RANK."""
    if dist.is_initialized() or dist_init_required is False:
        return
    place = _find_place(auto_mpi_discovery)
    rank = place.rank if rank < 0 else rank
    world_size = place.n_ranks if world_size < 0 else world_size
    if rank >= world_size:
        raise ConfigError(f"there is no rank {rank} among {world_size}; check RANK and WORLD_SIZE")

    store = None
    if init_method is None and world_size == 1:
        store = dist.HashStore()  # Needs no port, so several lone runs can share a machine.
    elif init_method is None:
        if "MASTER_ADDR" not in os.environ:
            os.environ["MASTER_ADDR"] = _first_address(place)
        os.environ.setdefault("MASTER_PORT", str(_choose_port(place, distributed_port)))
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size))
    on_host = place.find_local_rank()

    uses_gpu = torch.cuda.is_available() and dist_backend != "gloo"
    dist.init_process_group(
        dist_backend or ("cpu:gloo,cuda:nccl" if uses_gpu else "gloo"),
        init_method=init_method,
        timeout=timeout,
        world_size=world_size,
        rank=rank,
        store=store,
    )
    if on_host is None:
        on_host = _ask_for_local_rank() if world_size > 1 else 0
    os.environ["LOCAL_RANK"] = str(on_host)
    if uses_gpu:
        torch.cuda.set_device(gpu_index())


def local_rank() -> int:
    return _find_place(discover=True).find_local_rank() or 0


def gpu_index() -> int:
    """The GPU of this rank's place on its machine. A rank may see only those that are its own."""
    return local_rank() % max(int(torch.cuda.device_count()), 1)


def spread_over_gpus(index: int, all_gather: Callable[[Any], list[Any]], rank: int) -> int:
    """Collective. Keeps the GPU `index`, unless two ranks of this machine have taken the same one,
    as model.cuda() does. Then the machine's ranks take its GPUs in order."""
    host = (socket.gethostname(), os.environ.get("NCCL_HOSTID"))  # NCCL goes by both.
    claims = all_gather((host, str(torch.cuda.get_device_properties(index).uuid)))
    taken = [gpu for other, gpu in claims if other == host]
    if len(set(taken)) == len(taken):
        return index
    return _rank_on_host([other for other, _ in claims], rank) % int(torch.cuda.device_count())
