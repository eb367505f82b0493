"""Working with parameters that may be sharded."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from czero import _staging, distributed
from czero._compat import _modules
from czero._ffi._communicator import Communicator
from czero._sharding._parameter import Link, Owner, link_of
from czero.errors import ArgumentError

# The ids of the staged parameters that an open block will send when it ends.
_being_modified: set[int] = set()


class GatheredParameters:
    """Keeps the parameters whole in a `with` block, and with them their units.

    What `modifier_rank` writes there becomes their value on all ranks, which must all enter the
    block. Without one, all ranks must write the same, or none.

    That holds for the parameters of an engine or of `Init`. Others are left alone.
    """

    def __init__(
        self,
        params: torch.Tensor | Iterable[torch.Tensor | None] | None,
        modifier_rank: int | None = None,
        fwd_module: object = None,
        enabled: bool = True,
    ) -> None:
        if params is None or not enabled:
            params = []
        listed = [params] if isinstance(params, torch.Tensor) else params
        self._parameters = [parameter for parameter in listed if parameter is not None]
        self._modifier_rank = modifier_rank
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> None:
        by_owner: dict[Owner, list[Link]] = {}
        for link in filter(None, map(link_of, self._parameters)):
            by_owner.setdefault(link.owner, []).append(link)
        with contextlib.ExitStack() as stack:
            for owner, links in by_owner.items():
                stack.enter_context(owner.gathered([link.weight for link in links]))
                if self._modifier_rank is not None:
                    stack.enter_context(_modified(owner, links, self._modifier_rank))
            if self._modifier_rank is not None:
                unowned = [p for p in self._parameters if not link_of(p)]
                stack.enter_context(_modified_staged(unowned, self._modifier_rank))
            self._stack = stack.pop_all()

    def __exit__(self, *failure: Any) -> None:  # noqa: ANN401
        self._stack.__exit__(*failure)


def _check_modifier(comm: Communicator, rank: int) -> None:
    if not 0 <= rank < comm.world_size:
        raise ArgumentError(f"modifier_rank is {rank}; the ranks are 0 to {comm.world_size - 1}")


@contextlib.contextmanager
def _modified(owner: Owner, links: list[Link], rank: int) -> Iterator[None]:
    comm = owner.native.comm
    _check_modifier(comm, rank)
    yield
    comm.broadcast([link.data for link in links], rank)
    for link in links:
        link.mark_written()


@contextlib.contextmanager
def _modified_staged(tensors: list[torch.Tensor], rank: int) -> Iterator[None]:
    """A block within another leaves the sending to that one, so the modifier may enter it alone."""
    staged = [t for t in _staging.in_common_order(tensors) if id(t) not in _being_modified]
    if not staged:
        yield
        return
    comm = _staging.communicator()
    _check_modifier(comm, rank)
    _being_modified.update(map(id, staged))
    try:
        with comm.propagating_failure(), _staging.Loading(staged) as loading:
            yield
    finally:
        _being_modified.difference_update(map(id, staged))
    layouts = comm.all_gather_object([(tuple(t.shape), t.dtype) for t in staged])
    for other, layout in enumerate(layouts):
        if layout != layouts[rank]:
            raise ArgumentError(
                f"GatheredParameters has {layouts[rank]} on rank {rank}, but {layout} on rank "
                f"{other}; give it the same parameters on all ranks"
            )
    _staging.broadcast(staged, comm, rank, loading.places)


@contextlib.contextmanager
def Init(  # noqa: N802
    module: nn.Module | None = None,
    enabled: bool = True,
    folder: str | os.PathLike[str] | None = None,
    config_dict_or_path: object = None,
    **_ignored: object,
) -> Iterator[None]:
    """Parameters made in the block lie in unnamed files, which the system pages in and out.

    So a model larger than RAM can be built and initialized in the usual way. `folder` is by default
    $TMPDIR, or else /var/tmp. With a config, torch.distributed is started, as the libraries that
    pass one expect. DeepSpeed's other arguments have no effect.
    """
    if not enabled or module is not None:
        yield
        return
    if config_dict_or_path is not None:
        distributed.init_distributed()
    with _staging.staging(os.fspath(folder or os.environ.get("TMPDIR") or "/var/tmp")):
        yield


__getattr__, __dir__ = _modules.accessors(__name__)
