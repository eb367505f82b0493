"""Hooks that stay with the model that the engine has.

A pickled model names czero._hooks.Hook, so this module and that class must keep their names.
"""

import functools
from collections.abc import Callable

import torch


class Hook:
    """A deep copy or a pickle of the model, which has plain parameters, gets one that is idle."""

    def __init__(self, function: Callable[..., object] | None = None, *first: object) -> None:
        self._function = functools.partial(function, *first) if function else None

    def __call__(self, *arguments: object) -> object:
        return self._function(*arguments) if self._function else None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Hook, ()


class EagerHook(Hook):
    """torch.compile ends its graph at this, and leaves what it calls alone."""

    __call__ = torch.compiler.disable(Hook.__call__)


class UncompiledHook(Hook):
    """A compiled graph goes without this, and so stays whole."""

    def __call__(self, *arguments: object) -> object:
        return None if torch.compiler.is_compiling() else EagerHook.__call__(self, *arguments)
