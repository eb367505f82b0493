"""Parameters as views of the blocks in which the engine keeps weights whole."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import nn

from czero._ffi._c import lib
from czero._ffi._native import Native
from czero._inventory import Inventory, Unit, Weight
from czero._sharding import _views
from czero._sharding._blocks import Blocks
from czero._sharding._parameter import Link, Parameter, point, take_gradient, unguarded
from czero._sharding._sum import Sum
from czero.errors import ArgumentError


class Weights:
    """For stages in which every rank has all weights. They then stay where they are."""

    parameter_class: type[Parameter] = Parameter

    def __init__(self, native: Native, inventory: Inventory, blocks: Blocks) -> None:
        self.native = native
        self.inventory = inventory
        self.blocks = blocks
        self.sum = Sum(native, inventory)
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
            storage, offset = self.blocks.locate(weight.unit, address, nbytes)
            values.set_(storage, offset // values.itemsize, weight.shape)
        else:
            values = values.view(weight.shape)
        parameter = weight.parameter
        take_gradient(parameter)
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

    def part_from_views(self, link: Link, values: torch.Tensor) -> None:
        """Before `values` are assigned: the views that exist keep the old ones."""
        _views.part_by_storage(link, values)

    @contextlib.contextmanager
    def whole(self, weights: Sequence[Weight]) -> Iterator[None]:
        """Keeps the weights whole in the block."""
        yield

    def _keep_writes(self, weights: Iterable[Weight]) -> list[Weight]:
        """Returns those that had any."""
        with unguarded():
            written = [weight for weight in weights if weight.parameter._czero.was_written()]
        for weight in written:
            with self._acquired(self.inventory.units[weight.unit]):
                self.native.call(lib.cz_engine_keep_weight, weight.index)
        self._written.update(weight.index for weight in written)
        return written

    def check_writes(self) -> None:
        """Collective, outside a pass. Fails if the ranks have written into different tensors."""
        written, self._written = sorted(self._written), set()
        ranks = self.native.ranks
        if ranks.are_same(hash(tuple(written))):
            return
        first, *others = map(set, ranks.collect(written))
        odd = min(first.union(*others) - first.intersection(*others))
        raise ArgumentError(
            f'only some ranks wrote into "{self.inventory.weights[odd].name}"; write on all, or '
            "inside GatheredParameters(parameters, modifier_rank=...)"
        )

    def is_idle(self) -> bool:
        """Whether no module is running and no GatheredParameters is open, where that matters."""
        return True

    def check_idle(self, action: str) -> None:
        """Fails if settle() could not release everything."""

    def settle(self) -> None:
        """Tells the engine of the user's writes, and leaves no unit acquired."""
        self._keep_writes(self.inventory.weights)

    def await_values(self) -> None:
        """After the engine has changed the weights: on a GPU, they may still be on their way."""
        if self.native.device.type == "cuda":
            for unit in self.inventory.units:
                with self._acquired(unit):
                    pass

    def unbind(self, keep_values: bool) -> None:
        """Leaves the model with plain parameters."""
        for weight in self.inventory.weights:
            self._unbind(weight)

    def _unbind(self, weight: Weight) -> None:
        del weight.parameter._czero
        weight.parameter.__class__ = nn.Parameter
