"""Blocks of the config that only Python reads. The C library accepts them, and keeps none."""

import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from czero._config import Source


def read_value(source: Source, key: str) -> Any:  # noqa: ANN401
    """Of a key at the top level. None if it is absent."""
    if not isinstance(source, Mapping):
        text = Path(source).read_text(errors="replace") if Path(source).is_file() else ""
        try:
            source = json.loads(text) if key in text else {}
        except json.JSONDecodeError as error:
            warnings.warn(
                f'"{key}" has no effect, because {source} is not strict JSON ({error}); remove '
                "its comments and spare commas, or give the config as a dict",
                stacklevel=2,
            )
            return None
    return source.get(key) if isinstance(source, Mapping) else None


def read_block(source: Source, key: str) -> Mapping[str, Any]:
    """Empty if it is absent."""
    block = read_value(source, key)
    return block if isinstance(block, Mapping) else {}
