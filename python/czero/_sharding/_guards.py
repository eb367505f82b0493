"""Tensors that stand for sharded weights. Any operation on one gathers its unit first.

So it does not matter which module uses a weight, or how its result leaves that module: the
operation's own node in the graph gathers the unit again for the backward pass.
"""

# mypy: disable-error-code="misc, untyped-decorator"
# ruff: noqa: ANN401

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, cast

import torch
from torch import nn

from czero._compat._partitioning import ZeroParamStatus
from czero._sharding._parameter import Link, Parameter, unguarded
from czero.errors import ArgumentError

# What needs no values, by name.
_METADATA = frozenset(
    """__set__ __delete__ __len__ __hash__ __dir__ size dim ndimension numel nelement stride
    storage_offset element_size is_floating_point is_complex is_signed is_contiguous is_inference
    is_conj is_neg is_same_size get_device requires_grad_ register_hook
    register_post_accumulate_grad_hook retain_grad grad backward result_type _is_view has_names
    _has_compatible_shallow_copy_type new_empty new_zeros new_ones new_full empty_like zeros_like
    ones_like full_like rand_like randn_like""".split()  # noqa: SIM905
)
_PROPERTIES_WITH_VALUES = frozenset({"T", "mT", "H", "mH", "real", "__cuda_array_interface__"})
# What would hand the memory itself to another library, which cannot know when it goes.
_EXPORTS = frozenset({"numpy", "__array__", "__dlpack__"})
# Its backward pass reads no weights.
_embedding = torch.nn.functional.embedding


class _Gatherer(Protocol):
    """What guarded tensors need of ShardedWeights, which owns them."""

    def using(self, link: Link) -> contextlib.AbstractContextManager[None]: ...
    def hold_for_backward(self, links: Sequence[Link]) -> None: ...
    def is_held(self, link: Link) -> bool: ...
    def running_modules(self, link: Link) -> set[nn.Module]: ...


@functools.cache
def needs_values(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    if name == "__get__":
        return getattr(function.__self__, "__name__", "") in _PROPERTIES_WITH_VALUES
    return name not in _METADATA


def tensors_in(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def _owner(link: Link) -> _Gatherer:
    return cast(_Gatherer, link.owner)


def _hold(links: list[Link], _gradients: object) -> None:
    for owner in {_owner(link) for link in links}:
        owner.hold_for_backward([link for link in links if _owner(link) is owner])


def _follow_up(output: torch.Tensor, links: list[Link], reads_in_backward: bool) -> None:
    for link in links:
        if torch._C._is_alias_of(output, link.data):
            link.owner.guard(output, link)
            return
    if reads_in_backward and output.grad_fn is not None:
        hook = functools.partial(_hold, links)
        output.grad_fn.register_prehook(hook)
        # A later write to a view takes the view's own node out of the graph.
        if output._base is not None and output._base.grad_fn is not None:
            output._base.grad_fn.register_prehook(hook)


def _run(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    guarded = [t for t in tensors_in((*args, *kwargs.values())) if isinstance(t, _Guarded)]
    links = [tensor._czero for tensor in guarded]
    name = getattr(function, "__name__", "")
    if name == "detach":
        return links[0].owner.guard(function(*args, **kwargs), links[0])
    with contextlib.ExitStack() as stack:
        for tensor in guarded:
            if isinstance(tensor, Absent):
                raise tensor.error()
            stack.enter_context(_owner(tensor._czero).using(tensor._czero))
        if name in _EXPORTS:
            args = (args[0].clone(), *args[1:])
        result = function(*args, **kwargs)
    if name in _EXPORTS and hasattr(result, "setflags"):
        result.setflags(write=False)  # A write into the copy would be lost.
    for output in tensors_in([result]):
        _follow_up(output, links, function is not _embedding)
    return result


@torch.compiler.disable
def _dispatch(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A compiled graph would read the weights, in both passes, without gathering them."""
    with unguarded():
        return _run(function, args, kwargs) if needs_values(function) else function(*args, **kwargs)


class _Guarded:
    _czero: Link

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        _types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        return _dispatch(function, args, kwargs or {})

    def __repr__(self: Any) -> str:
        return f'<sharded "{self._czero.weight.name}": {self.dtype} {tuple(self.shape)}>'


class _Share(torch.Tensor):
    """An inference tensor, so PyTorch refuses writes, which .data would get around."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @property
    def data(self) -> torch.Tensor:
        return self


class ShardedParameter(_Guarded, Parameter):
    """It has the attributes by which libraries know a parameter of DeepSpeed's stage 3."""

    @property
    def ds_id(self) -> int:
        """Alike on all ranks, and unique within its engine."""
        return self._czero.weight.index

    @property
    def ds_shape(self) -> torch.Size:
        return self._czero.weight.shape

    @property
    def ds_numel(self) -> int:
        return int(self.ds_shape.numel())

    @property
    def ds_status(self) -> ZeroParamStatus:
        is_held = _owner(self._czero).is_held(self._czero)
        return ZeroParamStatus.AVAILABLE if is_held else ZeroParamStatus.NOT_AVAILABLE

    @property
    def ds_active_sub_modules(self) -> set[nn.Module]:
        """A new set, so clearing it cannot release a unit that is in use."""
        return _owner(self._czero).running_modules(self._czero)

    def partition_numel(self) -> int:
        """A rank's even share. The engine cuts units, so only the sum over a unit is its own."""
        return -(-self.ds_numel // self._czero.owner.native.comm.world_size)

    @property
    def ds_tensor(self) -> torch.Tensor:
        """A copy of this rank's even share, padded with zeros. It refuses writes."""
        numel = self.partition_numel()
        begin = numel * self._czero.owner.native.comm.rank
        values = self.detach().flatten()[begin : begin + numel].clone()
        with torch.inference_mode():
            share = torch.cat([values, values.new_zeros(numel - len(values))])
        share.__class__ = _Share
        return share


class View(_Guarded, torch.Tensor):
    """Shares the memory of a sharded parameter, as weight.T or weight.data does."""

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return memo.setdefault(id(self), self.detach().clone())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)


class Absent(View):
    """In a state dict, stands for a parameter that was not gathered."""

    def error(self) -> Exception:
        return ArgumentError(
            f"this state dict was taken inside GatheredParameters that lacks "
            f'"{self._czero.weight.name}"; gather that too, or call state_dict() outside'
        )

    def detach(self) -> torch.Tensor:
        return self
