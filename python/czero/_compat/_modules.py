"""Makes modules from the table of names, under both `deepspeed` and `czero`."""

# ruff: noqa: ANN401

import functools
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from czero._compat._names import MODULES, OVERRIDES

# The modules of the table that czero also has as files, with further names.
_OWN_MODULES = {
    "": "czero",
    "utils": "czero.utils",
    "utils.zero_to_fp32": "czero.utils.zero_to_fp32",
    "zero": "czero.zero",
}


def _lack(name: str) -> str:
    if name.startswith("czero."):
        return f"czero has no {name}; docs/run.md lists what it has"
    return (
        f"czero, which stands in for DeepSpeed here, has no {name}; switch off what needs it, or "
        "run the command with DeepSpeed itself, without `czero run`"
    )


def _load(source: str) -> Any:
    module, _, name = source.partition(":")
    return getattr(import_module(module), name)


def find_attribute(module: str, name: str) -> Any:
    """A module's __getattr__."""
    package, _, inner = module.partition(".")
    if source := OVERRIDES.get(f"{module}.{name}") or MODULES[inner].get(name):
        return _load(source)
    if f"{inner}.{name}".lstrip(".") in MODULES:
        return import_module(f"{module}.{name}")
    if package == "deepspeed" and inner in _OWN_MODULES and not name.startswith("_"):
        own = import_module(_OWN_MODULES[inner])
        if hasattr(own, name):
            return getattr(own, name)
    raise AttributeError(_lack(f"{module}.{name}"))


def listed_names(module: str) -> list[str]:
    """Those that the table gives the module, its submodules included."""
    inner = module.partition(".")[2]
    splits = (name.rpartition(".") for name in MODULES if name)
    return sorted({*MODULES[inner], *(last for parent, _, last in splits if parent == inner)})


def accessors(module: str) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The module's __getattr__ and __dir__."""

    def names() -> list[str]:
        return sorted({*vars(sys.modules[module]), *listed_names(module)})

    return functools.partial(find_attribute, module), names


class _Finder:
    """Asked last, so only for modules that are not files."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, inner = name.partition(".")
        if not inner or not _is_ours(package):
            return None
        if inner in MODULES:
            # As a package, it is also asked for the names that `from ... import` misses.
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        # A probe with importlib.util.find_spec() expects None. An import gets the reason, in an
        # error without a `name`, or `from ... import` would replace it with its own.
        if sys._getframe(2).f_code.co_name == "_find_and_load_unlocked":
            raise ModuleNotFoundError(_lack(name))
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        getter, lister = accessors(module.__name__)
        vars(module).update(__getattr__=getter, __dir__=lister)


def _is_ours(package: str) -> bool:
    """DeepSpeed itself may be imported beside czero."""
    if package != "deepspeed":
        return package == "czero"
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return Path(file).parent.match("czero/_run/path/deepspeed")


def install_finder() -> None:
    sys.meta_path.append(_Finder())
