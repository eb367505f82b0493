"""The parameters of zero.Init, from their making until an engine takes them.

They stay whole tensors that any code may use, but the large ones lie in unnamed files, of which a
rank holds in RAM only the pages that it touches.
"""

import contextlib
import functools
import itertools
import os
import socket
import sys
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from czero._ffi._communicator import Communicator
from czero._ffi._memory import return_free_memory

_MIN_FILE_NBYTES = 1 << 20

_serials = itertools.count()


@dataclass(frozen=True)
class _Mark:
    serial: int  # Orders tensors alike on all ranks, which callers' sets do not.
    folder: str


def _mark_of(tensor: torch.Tensor) -> _Mark | None:
    # A tuple, so that a pickled parameter needs nothing of czero.
    fields = getattr(tensor, "_czero_staged", None)
    return _Mark(*fields) if fields else None


def _mark(tensors: Iterable[torch.Tensor], folder: str) -> None:
    for tensor in tensors:
        if not _mark_of(tensor):
            tensor._czero_staged = (next(_serials), folder)


def _suits_file(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) is nn.Parameter and tensor.layout == torch.strided
    return is_plain and tensor.is_cpu and tensor.nbytes >= _MIN_FILE_NBYTES


def _map(path: str, like: torch.Tensor, shared: bool) -> torch.Tensor:
    flat = torch.from_file(path, shared=shared, size=like.numel(), dtype=like.dtype, device="cpu")
    return flat.view(like.shape)


def _in_own_file(values: torch.Tensor, folder: str) -> torch.Tensor:
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        os.posix_fallocate(file.fileno(), 0, values.nbytes)  # Or a full disk would be a SIGBUS.
        return _map(file.name, values, shared=True).copy_(values)


def _is_filled_later() -> bool:
    """transformers leaves new parameters untouched, and then fills them in GatheredParameters."""
    modeling = sys.modules.get("transformers.modeling_utils")
    return bool(getattr(modeling, "_is_ds_init_called", False))


@contextlib.contextmanager
def staging(folder: str) -> Iterator[None]:
    """Stages the parameters of the modules that are made in the block."""
    modules: dict[int, nn.Module] = {}

    def on_parameter(module: nn.Module, _name: str, parameter: nn.Parameter | None) -> None:
        if parameter is None:
            return
        modules[id(module)] = module
        _mark([parameter], folder)
        is_in_ram = _suits_file(parameter) and parameter.untyped_storage().resizable()
        if is_in_ram and not _is_filled_later():
            parameter.data = _in_own_file(parameter.detach(), folder)

    def on_module(parent: nn.Module, _name: str, _child: nn.Module | None) -> None:
        modules[id(parent)] = parent

    with (
        nn.modules.module.register_module_parameter_registration_hook(on_parameter),
        nn.modules.module.register_module_module_registration_hook(on_module),
    ):
        yield
    for module in modules.values():  # A deep copy of a layer registers nothing.
        _mark(module.parameters(), folder)


def in_common_order(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The staged tensors, after staging any plain parameters that are listed with them.

    Those are made from staged ones, as resized embeddings are.
    """
    if first := next(filter(None, map(_mark_of, tensors)), None):
        _mark((tensor for tensor in tensors if type(tensor) is nn.Parameter), first.folder)
    by_serial = {mark.serial: t for t in tensors if (mark := _mark_of(t)) and not t.is_meta}
    return [by_serial[serial] for serial in sorted(by_serial)]


@functools.lru_cache(maxsize=1)
def _communicator_of(_world: object) -> Communicator:
    return Communicator()


def communicator() -> Communicator:
    """For the time before an engine. The first call is collective."""
    return _communicator_of(dist.group.WORLD)


@functools.lru_cache(maxsize=1)
def _find_leaders(comm: Communicator, folder: str) -> list[int]:
    """Collective. For each rank, the first one on its machine whose files it can see."""
    with contextlib.ExitStack() as stack:
        probe = ""
        with contextlib.suppress(OSError):
            probe = stack.enter_context(tempfile.NamedTemporaryFile(dir=folder)).name
        probes = comm.all_gather_object((socket.gethostname(), probe))
        seen = (
            rank
            for rank, (host, path) in enumerate(probes)
            if host == socket.gethostname() and Path(path).is_file()
        )
        return comm.all_gather_object(next(seen, comm.rank))


def _write(values: torch.Tensor, folder: str, stack: contextlib.ExitStack) -> str | None:
    """A file that keeps its name until `stack` closes, or None if there is no room for one."""
    try:
        file = stack.enter_context(tempfile.NamedTemporaryFile(dir=folder, buffering=0))  # noqa: SIM115
        rest = memoryview(values.reshape(-1).view(torch.uint8).numpy())
        while rest:
            rest = rest[file.write(rest) :]
    except OSError as error:
        warnings.warn(
            f"cannot write to {folder} ({error.strerror}), so each rank keeps whole weights in "
            "RAM until initialize; set TMPDIR to a folder with room for the model",
            stacklevel=1,
        )
        return None
    return file.name


def _share_through_file(
    parameter: torch.Tensor, folder: str, comm: Communicator, source: int
) -> None:
    """A machine's ranks map one file. What one of them writes later stays its own."""
    writers = _find_leaders(comm, folder)
    values = parameter.detach()
    if len(set(writers)) == 1:
        writers = [source] * comm.world_size
    else:
        comm.broadcast([values], source)
    with contextlib.ExitStack() as stack:
        path = _write(values, folder, stack) if comm.rank in writers else None
        paths = comm.all_gather_object(path)
        if not all(paths[writer] for writer in writers):
            comm.broadcast([values], source)
            return
        with comm.propagating_failure():  # Also keeps the name until all have opened it.
            parameter.data = _map(paths[writers[comm.rank]], values, shared=False)


def broadcast(tensors: Iterable[torch.Tensor], comm: Communicator, source: int = 0) -> None:
    """Collective. Like the communicator's, but large staged parameters end up in files."""
    tensors = list(tensors)
    marks = [_mark_of(tensor) if _suits_file(tensor) else None for tensor in tensors]
    folders = [mark.folder if mark else None for mark in marks]
    # A rank may have moved or replaced a parameter that the others have left staged.
    in_file = [all(column) for column in zip(*comm.all_gather_object(folders), strict=True)]
    comm.broadcast((t for t, filed in zip(tensors, in_file, strict=True) if not filed), source)
    for tensor, folder in itertools.compress(zip(tensors, folders, strict=True), in_file):
        assert folder is not None
        _share_through_file(tensor, folder, comm, source)
        return_free_memory(tensor.device)
