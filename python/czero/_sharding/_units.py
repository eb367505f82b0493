"""Which modules' parameters are gathered and reduced together."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import TypeAlias

from torch import nn

from czero.errors import ArgumentError

# A module, its class, the name of its class, or a pattern for its name in the model.
Selector: TypeAlias = nn.Module | type | str


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _is_stack(module: nn.Module) -> bool:
    """Whether it is a list of like layers."""
    if not isinstance(module, nn.ModuleList | nn.Sequential):
        return False
    return len({type(layer) for layer in module}) == 1 and any(map(_has_parameters, module))


def _find(module: nn.Module, found: set[nn.Module], is_root: bool = False) -> None:
    found.add(module)
    if getattr(module, "_z3_leaf", False):  # From set_z3_leaf_modules().
        return
    is_list = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)
    if _is_stack(module):
        found.update(module)
    elif is_root or is_list or any(map(_is_stack, module.modules())):
        for child in module.children():
            _find(child, found, is_root and child is getattr(module, "_orig_mod", None))


def _matches(selector: Selector, name: str, module: nn.Module) -> bool:
    if isinstance(selector, str):
        return selector == type(module).__name__ or fnmatchcase(name, selector)
    return isinstance(module, selector) if isinstance(selector, type) else module is selector


def _select(model: nn.Module, selectors: Iterable[Selector]) -> set[nn.Module]:
    selected: set[nn.Module] = set()
    for selector in selectors:
        matches = {name: m for name, m in model.named_modules() if _matches(selector, name, m)}
        if not matches:
            raise ArgumentError(
                f"units holds {selector!r}, which matches no module; give a class, or a name from "
                "model.named_modules()"
            )
        for name, module in matches.items():
            steps = name.split(".")
            if not any(".".join(steps[:n]) in matches for n in range(1, len(steps))):
                selected.add(module)
    return selected


def unit_modules(model: nn.Module, selectors: Iterable[Selector] | None) -> set[nn.Module]:
    """The heads of the units. A parameter belongs to the nearest one above it."""
    found: set[nn.Module] = set()
    _find(model, found, is_root=True)
    if selectors is None:
        return found
    if isinstance(selectors, str | type):
        selectors = [selectors]
    selected = _select(model, selectors)
    inside = {part for module in selected for part in module.modules()}
    around = {module for module in model.modules() if not selected.isdisjoint(module.modules())}
    beside = {child for module in around for child in module.children()}
    return selected | ((found | around | beside) - inside)
