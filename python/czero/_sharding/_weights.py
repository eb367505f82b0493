"""Parameters as views of the engine's flat parameters."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import nn

from czero._ffi._c import lib
from czero._ffi._native import Native
from czero._registry import ParameterRegistry, Unit, Weight
from czero._sharding import _views
from czero._sharding._accumulated_gradient import AccumulatedGradient
from czero._sharding._allocator import Allocator
from czero._sharding._parameter import Link, Parameter, point, take_gradients, unguarded
from czero._sharding._phases import Phases
from czero.errors import ArgumentError


class Weights:
    """For stages in which every rank has all weights. They then stay where they are."""

    parameter_class: type[Parameter] = Parameter

    def __init__(self, native: Native, registry: ParameterRegistry, allocator: Allocator) -> None:
        self.native = native
        self.registry = registry
        self.allocator = allocator
        self.gradient = AccumulatedGradient(native, registry)
        self.phases = Phases(native)
        self._written: set[int] = set()
        self.close: Callable[[bool], None] = self.unbind  # The engine puts its destroy() here.

    def bind(self, units: Iterable[Unit]) -> None:
        """Collective. Points the units' parameters at the places that they have now."""
        with torch.inference_mode(False), unguarded():
            for unit in units:
                with self._acquired(unit):
                    for weight in unit.weights:
                        self._bind(weight)

    def _bind(self, weight: Weight) -> None:
        values = torch.empty(0, dtype=self.native.dtype, device=self.native.device)
        if nbytes := weight.shape.numel() * values.itemsize:
            address = lib.cz_engine_weight(self.native.engine, weight.index)
            storage, offset = self.allocator.locate(weight.unit, address, nbytes)
            values.set_(storage, offset // values.itemsize, weight.shape)
        else:
            values = values.view(weight.shape)
        parameter = weight.parameter
        take_gradients([parameter])
        point(parameter, values)
        parameter.__class__ = self.parameter_class
        parameter._czero = Link(self, weight, values)

    @contextlib.contextmanager
    def _acquired(self, unit: Unit) -> Iterator[None]:
        self.native.call(lib.cz_engine_acquire, unit.index)
        yield
        self.native.call(lib.cz_engine_release, unit.index)

    def guard(self, view: torch.Tensor, link: Link) -> torch.Tensor:
        """Makes a view of a parameter safe to keep."""
        link.track(view)
        return view

    def move_views(self, link: Link, values: torch.Tensor) -> None:
        """Before `values` are assigned: the views that exist keep the old ones."""
        _views.move_by_storage(link, values)

    @contextlib.contextmanager
    def gathered(self, weights: Sequence[Weight]) -> Iterator[None]:
        """Keeps the weights gathered in the `with` block."""
        yield

    def _take_written(self, weights: Iterable[Weight]) -> list[Weight]:
        """Those that the script has written into since the last call."""
        with unguarded():
            return [weight for weight in weights if weight.parameter._czero.was_written()]

    def _keep_writes(self, written: Sequence[Weight]) -> None:
        """Tells the engine of the writes."""
        for weight in written:
            with self._acquired(self.registry.units[weight.unit]):
                self.native.call(lib.cz_engine_keep_weight, weight.index)
        self._written.update(weight.index for weight in written)

    def check_writes(self) -> None:
        """Collective, outside a pass. Fails if the ranks have written into different tensors."""
        written, self._written = sorted(self._written), set()
        comm = self.native.comm
        if comm.are_same(hash(tuple(written))):
            return
        first, *others = map(set, comm.all_gather_object(written))
        odd = min(first.union(*others) - first.intersection(*others))
        raise ArgumentError(
            f'only some ranks wrote into "{self.registry.weights[odd].name}"; write on all, or '
            "inside GatheredParameters(parameters, modifier_rank=...)"
        )

    def is_idle(self) -> bool:
        """Whether no module is running and no GatheredParameters is open, where that matters."""
        return True

    def check_idle(self, action: str) -> None:
        """Fails if settle() could not release everything."""

    def release_idle(self) -> None:
        """Releases the gathered units that nothing uses. Not collective."""

    def forget_backward(self) -> None:
        """After a backward pass: no unit needs to stay for it."""

    def settle(self) -> None:
        """Tells the engine of the user's writes, and leaves no unit acquired."""
        self._keep_writes(self._take_written(self.registry.weights))

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """Around the engine's step. After it, nothing can use the old weights."""
        yield
        self.await_values()

    def await_values(self) -> None:
        """After the engine has changed the weights, which may still be on their way."""
        if self.native.device.type == "cuda" or self.native.info().overlaps_update:
            for unit in self.registry.units:
                with self._acquired(unit):
                    pass

    def unbind(self, keep_values: bool) -> None:
        """Leaves the model with plain parameters."""
        for weight in self.registry.weights:
            self._unbind(weight)

    def _unbind(self, weight: Weight) -> None:
        del weight.parameter._czero
        weight.parameter.__class__ = nn.Parameter
