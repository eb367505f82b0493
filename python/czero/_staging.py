"""The parameters of zero.Init, from their making until an engine takes them.

They stay whole tensors that any code may use, but the large ones lie in files, of which a rank
holds in RAM only the pages that it touches. That is the file that a tensor was loaded from, if it
has the very bytes, and else an unnamed one.
"""

import contextlib
import functools
import itertools
import os
import socket
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from czero._ffi._communicator import Communicator
from czero._ffi._memory import return_free_memory
from czero._mapped_files import Place, find_place, have_same_bytes

_MIN_FILE_NBYTES = 1 << 20

_serials = itertools.count()
# By parameter: a second mapping of the file that all ranks last agreed on, which nothing writes to.
_agreed = WeakTensorKeyDictionary()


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


def _in_own_file(values: torch.Tensor, folder: str) -> torch.Tensor:
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        os.posix_fallocate(file.fileno(), 0, values.nbytes)  # Or a full disk would be a SIGBUS.
        flat = torch.from_file(file.name, True, values.numel(), dtype=values.dtype, device="cpu")
        return flat.view(values.shape).copy_(values)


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


class Loading(TorchFunctionMode):  # type: ignore[misc]
    """Notes which files the staged tensors are copied from, as by load_state_dict()."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self._ids = {id(tensor) for tensor in tensors if _suits_file(tensor)}
        self.places: dict[int, Place | None] = {}  # By the tensors' ids.

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:  # noqa: ANN401
        is_load = function is torch.Tensor.copy_ and len(args) > 1 and id(args[0]) in self._ids
        if not is_load or type(args[1]) is not torch.Tensor or torch.is_grad_enabled():
            return function(*args, **(kwargs or {}))
        parameter, values = args[:2]
        # Into new memory, as transformers keeps the old alive until the whole model is loaded.
        parameter.data = torch.empty_like(parameter).copy_(values)
        self.places[id(parameter)] = find_place(values)
        return parameter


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


def _write(values: torch.Tensor, folder: str, stack: contextlib.ExitStack) -> Place | None:
    """A file that keeps its name until `stack` closes, or None if there is no room for one."""
    try:
        file = stack.enter_context(tempfile.NamedTemporaryFile(dir=folder, buffering=0))  # noqa: SIM115
        rest = memoryview(values.reshape(-1).view(torch.uint8).numpy())
        while rest:
            rest = rest[file.write(rest) :]
        return Place.in_file(file.name)
    except OSError as error:
        warnings.warn(
            f"cannot write to {folder} ({error.strerror}), so each rank keeps whole weights in "
            "RAM until initialize; set TMPDIR to a folder with room for the model",
            stacklevel=1,
        )
        return None


def _move_to(place: Place | None, parameter: torch.Tensor, comm: Communicator) -> bool:
    """Collective. Either all ranks map their place, or none does."""
    mappings = [place.map(parameter) if place else None for _ in range(2)]
    if not all(comm.all_gather_object(all(mapping is not None for mapping in mappings))):
        return False
    parameter.data, _agreed[parameter] = mappings
    return True


def _holds(place: Place | None, parameter: torch.Tensor) -> bool:
    stored = place.map(parameter) if place else None
    return stored is not None and have_same_bytes(stored, parameter)


def _share_through_new_file(
    parameter: torch.Tensor, folder: str, comm: Communicator, source: int
) -> None:
    writers = _find_leaders(comm, folder)
    values = parameter.detach()
    is_one_machine = len(set(writers)) == 1
    if not is_one_machine:
        comm.broadcast([values], source)
    writers = [source] * comm.world_size if is_one_machine else writers
    with contextlib.ExitStack() as stack:
        own = _write(values, folder, stack) if comm.rank in writers else None
        place = comm.all_gather_object(own)[writers[comm.rank]]
        if not _move_to(place, parameter, comm) and is_one_machine:
            comm.broadcast([values], source)


def _share(
    parameter: torch.Tensor, folder: str, origin: Place | None, comm: Communicator, source: int
) -> None:
    """Collective. A machine's ranks map one file. What one of them writes later stays its own."""
    agreed = _agreed.pop(parameter, None)
    can_keep = agreed is not None
    if comm.rank == source:
        can_keep = can_keep and have_same_bytes(agreed, parameter)
        origin = origin if _holds(origin, parameter) else None
    votes, origins = zip(*comm.all_gather_object((can_keep, origin)), strict=True)
    if all(votes):
        parameter.data = agreed
    elif not origins[source] or not _move_to(origins[source], parameter, comm):
        _share_through_new_file(parameter, folder, comm, source)


def broadcast(
    tensors: Iterable[torch.Tensor],
    comm: Communicator,
    source: int = 0,
    origins: Mapping[int, Place | None] | None = None,
) -> None:
    """Collective. Like the communicator's, but large staged parameters end up in files.

    `origins` has, by their ids, the files that may hold them already.
    """
    tensors = list(tensors)
    marks = [_mark_of(tensor) if _suits_file(tensor) else None for tensor in tensors]
    folders = [mark.folder if mark else None for mark in marks]
    # A rank may have moved or replaced a parameter that the others have left staged.
    in_file = [all(column) for column in zip(*comm.all_gather_object(folders), strict=True)]
    comm.broadcast((t for t, filed in zip(tensors, in_file, strict=True) if not filed), source)
    for tensor, folder in itertools.compress(zip(tensors, folders, strict=True), in_file):
        assert folder is not None
        _share(tensor, folder, (origins or {}).get(id(tensor)), comm, source)
        return_free_memory(tensor.device)


def forget(tensors: Iterable[torch.Tensor]) -> None:
    """For tensors that an engine takes, so that their files go with their present memory."""
    for tensor in tensors:
        _agreed.pop(tensor, None)
