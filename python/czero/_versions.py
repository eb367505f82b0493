"""The oldest releases of other packages that czero works with."""

import re
from importlib import import_module

OLDEST = {"torch": "2.6", "transformers": "5.6"}


def _release(version: str) -> list[int]:
    """Its first two numbers, so that a vendor's 2.6.0a0+1234 counts as 2.6."""
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def require(package: str) -> None:
    version, oldest = import_module(package).__version__, OLDEST[package]
    if _release(version) < _release(oldest):
        raise ImportError(
            f"{package} is {version}, but czero needs {oldest} or later; run: "
            f'pip install "{package}>={oldest}"'
        )
