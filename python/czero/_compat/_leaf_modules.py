"""Modules whose parameters are gathered together: initialize splits none into several units."""

from collections.abc import Iterable

from torch import nn

from czero.errors import ArgumentError


def z3_leaf_module(model: nn.Module) -> bool:
    return bool(getattr(model, "_z3_leaf", False))


def get_z3_leaf_modules(model: nn.Module) -> list[nn.Module]:
    return list(filter(z3_leaf_module, model.modules()))


def set_z3_leaf_module(model: nn.Module, flag: bool) -> None:
    model._z3_leaf = flag


def _is_of(module: nn.Module, kind: type | str) -> bool:
    if isinstance(kind, type):
        return isinstance(module, kind)
    own = type(module)
    return kind in (own.__name__, f"{own.__module__}.{own.__qualname__}")


def _mark(
    model: nn.Module, classes: Iterable[type | str], flag: bool, must_find: bool
) -> list[nn.Module]:
    kinds = list(classes)
    found = [module for module in model.modules() if any(_is_of(module, k) for k in kinds)]
    if must_find and not found:
        raise ArgumentError(f"the model has no module of {kinds}; give classes, or their names")
    for module in found:
        set_z3_leaf_module(module, flag)
    return found


def set_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Iterable[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    return _mark(model, leaf_module_classes, True, raise_if_not_found)


def unset_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Iterable[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    return _mark(model, leaf_module_classes, False, raise_if_not_found)
