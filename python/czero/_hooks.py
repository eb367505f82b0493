"""Hooks that stay with the model that the engine has.

A pickled model names czero._hooks.Hook, so this module and that class must keep their names.
"""

import functools
from collections.abc import Callable


class Hook:
    """A deep copy or a pickle of the model, which has plain parameters, gets one that is idle."""

    def __init__(self, function: Callable[..., object] | None = None, *first: object) -> None:
        self._function = functools.partial(function, *first) if function else None

    def __call__(self, *arguments: object) -> object:
        return self._function(*arguments) if self._function else None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Hook, ()
