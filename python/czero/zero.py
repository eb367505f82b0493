"""Working with parameters that may be sharded."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from czero._sharding._parameter import Link, Owner, link_of
from czero.errors import ArgumentError

_MIN_FILE_NBYTES = 1 << 20


class GatheredParameters:
    """Keeps the parameters whole in a `with` block, and with them their units.

    What `modifier_rank` writes there becomes their value on all ranks, which must all enter the
    block. Without one, all ranks must write the same, or none.

    Parameters that no engine has are left alone.
    """

    def __init__(
        self,
        params: torch.Tensor | Iterable[torch.Tensor] | None,
        modifier_rank: int | None = None,
        fwd_module: object = None,
        enabled: bool = True,
    ) -> None:
        if params is None or not enabled:
            params = []
        self._parameters = [params] if isinstance(params, torch.Tensor) else list(params)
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
            self._stack = stack.pop_all()

    def __exit__(self, *failure: Any) -> None:  # noqa: ANN401
        self._stack.__exit__(*failure)


@contextlib.contextmanager
def _modified(owner: Owner, links: list[Link], rank: int) -> Iterator[None]:
    comm = owner.native.comm
    if not 0 <= rank < comm.world_size:
        raise ArgumentError(f"modifier_rank is {rank}; the ranks are 0 to {comm.world_size - 1}")
    yield
    comm.broadcast([link.data for link in links], rank)
    for link in links:
        link.mark_written()


@contextlib.contextmanager
def Init(  # noqa: N802
    module: nn.Module | None = None,
    enabled: bool = True,
    folder: str | os.PathLike[str] | None = None,
    **_ignored: object,
) -> Iterator[None]:
    """Parameters made in the block lie in unnamed files, which the system pages in and out.

    So a model larger than RAM can be built and initialized in the usual way. `folder` is by default
    $TMPDIR, or else /var/tmp. DeepSpeed's other arguments have no effect.
    """
    folder = folder or os.environ.get("TMPDIR") or "/var/tmp"

    def move(_module: nn.Module, _name: str, parameter: nn.Parameter | None) -> None:
        if parameter is None or type(parameter) is not nn.Parameter:
            return
        if not parameter.is_cpu or parameter.layout != torch.strided:
            return
        if parameter.nbytes >= _MIN_FILE_NBYTES and parameter.untyped_storage().resizable():
            parameter.data = _in_file(parameter.detach(), folder)

    if not enabled or module is not None:
        yield
        return
    with nn.modules.module.register_module_parameter_registration_hook(move):
        yield


def _in_file(values: torch.Tensor, folder: str | os.PathLike[str]) -> torch.Tensor:
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        os.posix_fallocate(file.fileno(), 0, values.nbytes)  # Or a full disk would be a SIGBUS.
        mapped = torch.from_file(file.name, shared=True, size=values.numel(), dtype=values.dtype)
    return mapped.view(values.shape).copy_(values)
