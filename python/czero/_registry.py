"""The model's parameters, as the engine knows them."""

from collections.abc import Iterator, Sequence
from ctypes import c_void_p
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from czero import _shared_memory
from czero._ffi import _c
from czero._ffi._c import lib
from czero._quantized import QuantizedLayers
from czero._structure import ModelStructure
from czero.errors import ArgumentError, UnsupportedError

# Begins the name of a parameter that only the optimizer has. ckpt/hf/names.c knows it too.
OUTSIDE_PREFIX = "_outside_model."

_SMALL_NUMEL = 1 << 20
_MIN_UNITS = 8  # So that stage 3 still gathers only a part of a small model.


@dataclass(eq=False)
class Weight:
    """One tensor of the engine."""

    index: int
    parameter: nn.Parameter
    shape: torch.Size
    given_dtype: torch.dtype  # Before the engine converted it.
    names: list[str] = field(default_factory=list)  # In the model, if that has it.
    unit: int = 0
    group: int | None = None  # None: the optimizer does not have it.
    frozen: bool = True  # In the engine, which may keep the state of one that is switched off.
    shared_with: str | None = None  # Another tensor that had the same memory.

    @property
    def name(self) -> str:
        return self.names[0] if self.names else f"{OUTSIDE_PREFIX}{self.index}"

    def wants_training(self) -> bool:
        return self.group is not None and self.parameter.requires_grad

    def check_trainable(self) -> None:
        if self.shared_with is not None:
            raise _shared_memory.refusal(self.name, self.shared_with)


@dataclass(eq=False)
class Unit:
    index: int
    modules: set[nn.Module]  # None for a tensor that several units use, or only the optimizer.
    users: set[nn.Module]  # Those modules, or the modules of those units.
    weights: list[Weight] = field(default_factory=list)


def _join_small(units: list[Unit]) -> list[Unit]:
    """A unit's collectives take about as long for a few elements as for `_SMALL_NUMEL`."""
    numels = [sum(weight.shape.numel() for weight in unit.weights) for unit in units]
    limit = min(_SMALL_NUMEL, sum(numels) // _MIN_UNITS)
    joined: list[Unit] = []
    total = 0
    for unit, numel in zip(units, numels, strict=True):
        total += numel
        if joined and joined[-1].modules and unit.modules and total <= limit:
            joined[-1].modules |= unit.modules
            joined[-1].users |= unit.users
            joined[-1].weights += unit.weights
        else:
            joined.append(unit)
            total = numel
    return joined


def _walk(
    module: nn.Module, prefix: str, head: nn.Module, heads: set[nn.Module]
) -> Iterator[tuple[str, nn.Parameter, nn.Module]]:
    head = module if module in heads else head
    for name, parameter in module._parameters.items():
        if parameter is not None:
            yield prefix + name, parameter, head
    for name, child in module._modules.items():
        if child is not None:
            yield from _walk(child, f"{prefix}{name}.", head, heads)


def _check_kind(name: str, parameter: nn.Parameter) -> None:
    if nn.parameter.is_lazy(parameter):
        raise ArgumentError(f'"{name}" has no shape yet; call the model once before initialize')
    is_plain = type(parameter) in (nn.Parameter, torch.Tensor) and parameter.layout == torch.strided
    if not is_plain or parameter.is_complex():
        raise UnsupportedError(
            f'"{name}" is a {type(parameter).__name__} of {parameter.dtype}, {parameter.layout}; '
            "czero holds only plain, dense, real parameters"
        )


class ParameterRegistry:
    """Parameters that are not floats stay with the model, like buffers. So do quantized ones."""

    def __init__(self, model: nn.Module, heads: set[nn.Module], joins_small: bool) -> None:
        self.model = model
        self._by_id: dict[int, Weight] = {}
        self._left_out: list[nn.Parameter] = []  # Frozen, and the optimizer's but not the engine's.
        users: dict[Weight, set[nn.Module]] = {}
        self.quantized = QuantizedLayers(model)
        kept = set(map(id, self.quantized.parameters().values()))
        for name, parameter, head in _walk(model, "", model, heads):
            if id(parameter) in kept:
                continue
            _check_kind(name, parameter)
            if parameter.is_floating_point():
                new = Weight(len(self._by_id), parameter, parameter.shape, parameter.dtype)
                weight = self._by_id.setdefault(id(parameter), new)
                weight.names.append(name)
                users.setdefault(weight, set()).add(head)
        self.weights = list(self._by_id.values())

        units: dict[object, Unit] = {}
        for weight, modules in users.items():
            own = set(modules) if len(modules) == 1 else set()
            unit = units.setdefault(next(iter(own), weight), Unit(0, own, modules))
            unit.weights.append(weight)
        self.units = _join_small(list(units.values())) if joins_small else list(units.values())
        for index, unit in enumerate(self.units):
            unit.index = index
            for weight in unit.weights:
                weight.unit = index
        self._note_shared_memory()
        self._structure = ModelStructure(model)

    def _note_shared_memory(self) -> None:
        by_name = {weight.name: weight for weight in self.weights}
        parameters = {name: weight.parameter for name, weight in by_name.items()}
        for pair in _shared_memory.find_pairs(parameters | self.buffers(persistent_only=False)):
            for name, other in (pair, pair[::-1]):
                if name in by_name:
                    by_name[name].shared_with = other

    @property
    def trains(self) -> bool:
        """False for a model that only evaluates, which has no optimizer."""
        return any(weight.group is not None for weight in self.weights)

    def find(self, parameter: torch.Tensor) -> Weight | None:
        return self._by_id.get(id(parameter))

    def join_groups(self, groups: Sequence[dict[str, Any]]) -> None:
        listed = [parameter for group in groups for parameter in group["params"]]
        unknown = [parameter for parameter in listed if not self.find(parameter)]
        self._left_out = [parameter for parameter in unknown if not parameter.requires_grad]
        self._add_outside([parameter for parameter in unknown if parameter.requires_grad], listed)
        for index, group in enumerate(groups):
            for parameter in group["params"]:
                if weight := self.find(parameter):
                    weight.group = index
                    weight.frozen = not parameter.requires_grad
                    if not weight.frozen:
                        weight.check_trainable()

    def _add_outside(self, outside: list[nn.Parameter], listed: list[nn.Parameter]) -> None:
        """Those that only the optimizer has, as a loss's own, form one more unit."""
        if not outside:
            return
        if any(hasattr(parameter, "_czero") for parameter in outside):
            raise ArgumentError(
                "the optimizer has a parameter that another engine holds; give each engine its "
                "own, or call destroy(keep_weights=True) on the other first"
            )
        may_train = any(weight.parameter.requires_grad for weight in self.weights)
        if may_train and not any(map(self.find, listed)):
            raise ArgumentError(
                f"the optimizer has a tensor of shape {tuple(outside[0].shape)} that is not a "
                "parameter of the model, and none that is; give it this model's parameters, or "
                "freeze them"
            )
        unit = Unit(len(self.units), set(), set())
        for parameter in outside:
            weight = Weight(len(self.weights), parameter, parameter.shape, parameter.dtype)
            _check_kind(weight.name, parameter)
            weight.unit = unit.index
            unit.weights.append(weight)
            self.weights.append(weight)
            self._by_id[id(parameter)] = weight
        self.units.append(unit)
        self._note_shared_memory()

    def declare(self, params: c_void_p) -> None:
        for weight in self.weights:
            param = _c.cz_param(
                name=_c.encode(weight.name),
                shape=_c.cz_shape.of(weight.shape),
                group=weight.group or 0,
                unit=weight.unit,
                frozen=weight.frozen,
            )
            _c.call(lib.cz_params_add, params, param)
            for name in weight.names[1:]:
                _c.call(lib.cz_params_tie, params, weight.index, _c.encode(name))

    def check_unchanged(self) -> None:
        """Fails if the model has a parameter that the engine would not train or save."""
        self.quantized.check_frozen()
        for parameter in self._left_out:
            if parameter.requires_grad:
                raise ArgumentError(
                    f"the optimizer's tensor of shape {tuple(parameter.shape)} is not the model's, "
                    "and was frozen at initialize, so it cannot train; freeze it only after that"
                )
        if not self._structure.is_current():
            self._check_parameters()
            self._structure = ModelStructure(self.model)

    def _check_parameters(self) -> None:
        kept = set(map(id, self.quantized.parameters().values()))
        present = {id(weight.parameter) for weight in self.weights if not weight.names}
        for name, parameter in self.model.named_parameters():
            present.add(id(parameter))
            is_known = id(parameter) in self._by_id or id(parameter) in kept
            if not is_known and parameter.is_floating_point():
                raise ArgumentError(
                    f'the parameter "{name}" was replaced or added after initialize; change the '
                    "model before it, or write into the old parameter with copy_()"
                )
        for key in self._by_id.keys() - present:
            raise ArgumentError(
                f'the parameter "{self._by_id[key].name}" was removed after initialize; change the '
                "model before it"
            )

    def with_extra_state(self) -> dict[str, nn.Module]:
        """The modules that put more than tensors into their state dict."""
        return {
            name: module
            for name, module in self.model.named_modules()
            if type(module).get_extra_state is not nn.Module.get_extra_state
        }

    def buffers(self, persistent_only: bool = True) -> dict[str, torch.Tensor]:
        """The model's other tensors, under all their names, except those of quantized layers."""
        found = {}
        for prefix, module in self.model.named_modules(remove_duplicate=False):
            skipped = module._non_persistent_buffers_set if persistent_only else ()
            for name, tensor in (*module._parameters.items(), *module._buffers.items()):
                is_taken = id(tensor) in self._by_id or self.quantized.keeps(module, name)
                if tensor is not None and name not in skipped and not is_taken:
                    found[f"{prefix}.{name}" if prefix else name] = tensor
        return found
