"""A batch's floats in a 16-bit run: what the model computes on is rounded, and targets are not."""

# ruff: noqa: ANN401

import contextlib
import inspect
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from czero._hooks import Hook

_FOR_LOSS = re.compile(
    r"(^|_)labels?($|_)|^(targets?|(target|future)_values|(sample_|loss_)weights?)$"
)


def _convert(data: Any, dtype: torch.dtype) -> Any:
    if isinstance(data, Mapping):
        kind: Any = type(data)
        return kind({key: _convert(value, dtype) for key, value in data.items()})
    if type(data) in (tuple, list):
        return type(data)(_convert(value, dtype) for value in data)
    return data.to(dtype) if torch.is_tensor(data) and data.is_floating_point() else data


def _has_floats(data: Any) -> bool:
    if isinstance(data, Mapping | tuple | list):
        return any(map(_has_floats, data.values() if isinstance(data, Mapping) else data))
    return bool(torch.is_tensor(data) and data.is_floating_point())


def _features(model: nn.Module) -> set[str]:
    """The model's first argument, and those that transformers' own code in it declares."""
    names = set(list(inspect.signature(model.forward).parameters)[:1])
    kinds = {kind for module in model.modules() for kind in type(module).__mro__}
    for kind in kinds:
        is_model = hasattr(kind, "main_input_name") and "forward" in vars(kind)
        if is_model and kind.__module__.startswith("transformers."):
            names.update(inspect.signature(vars(kind)["forward"]).parameters)
    return names


class InputCaster:
    """Targets, and inputs of unknown use, keep their type until they enter a layer or a matmul."""

    def __init__(self, model: nn.Module, dtype: torch.dtype, label_names: Iterable[str]) -> None:
        self._model = model
        self._dtype = dtype
        self._label_names = set(label_names)
        self._features = _features(model)
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []

    def prepare(self, inputs: Any) -> Any:
        if not isinstance(inputs, Mapping):
            self._watch_layers()
            if type(inputs) in (tuple, list):
                return type(inputs)([*_convert(inputs[:1], self._dtype), *inputs[1:]])
            return _convert(inputs, self._dtype)
        prepared = dict(inputs)
        for key, value in inputs.items():
            is_for_loss = key in self._label_names or _FOR_LOSS.search(str(key))
            if key in self._features and not is_for_loss:
                prepared[key] = _convert(value, self._dtype)
            elif _has_floats(value):
                self._watch_layers()
        kind: Any = type(inputs)
        return kind(prepared)

    def autocast(self, device: torch.device) -> contextlib.AbstractContextManager[Any]:
        """For the forward pass, once an input has kept its type: matmuls take only one type."""
        if not self._hooks:
            return contextlib.nullcontext()
        context: contextlib.AbstractContextManager[Any] = torch.autocast(device.type, self._dtype)
        return context

    def _watch_layers(self) -> None:
        """Autocast leaves some layers alone, such as norms on the CPU."""
        if not self._hooks:
            hook = Hook(self._round_arguments)
            layers = (module for module in self._model.modules() if module._parameters)
            self._hooks = [
                layer.register_forward_pre_hook(hook, with_kwargs=True) for layer in layers
            ]

    def _round_arguments(
        self, layer: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """A layer of the user's own may be a loss, whose later arguments are targets."""
        if type(layer).__module__.startswith("torch.nn."):
            return _convert(arguments, self._dtype), _convert(named, self._dtype)
        return (*_convert(arguments[:1], self._dtype), *arguments[1:]), named

    def remove_hooks(self) -> None:
        for hook in self._hooks:
            hook.remove()
