"""Fingerprints of a dataset, which tell one run's rows from another's.

Only rows that are plain data are read. A dataset's own code may be slow, or draw from a generator.
"""

# ruff: noqa: ANN401

import math
import sys
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

_N_SAMPLED_ROWS = 256
_MAX_LISTED_NUMEL = 1 << 14  # Writing out the numbers of an image would be slow.


def _values(row: Any) -> Any:
    """Equal for equal rows. Raises TypeError for what is not plain data."""
    if isinstance(row, Mapping):
        return [(str(key), _values(row[key])) for key in sorted(row, key=str)]
    if isinstance(row, torch.Tensor | np.ndarray) and math.prod(row.shape) > _MAX_LISTED_NUMEL:
        array = row.detach().cpu().double() if isinstance(row, torch.Tensor) else row
        return zlib.crc32(np.asarray(array).astype(np.float64, casting="same_kind").tobytes())
    if isinstance(row, torch.Tensor | np.ndarray | np.generic):
        return _values(row.tolist())
    if isinstance(row, list | tuple):
        return [_values(value) for value in row]
    if isinstance(row, str | bytes | int | float | None):
        return row
    raise TypeError(type(row).__name__)


def _is_arrow(rows: Any) -> bool:
    return type(rows) is getattr(sys.modules.get("datasets"), "Dataset", None)


def checksum(rows: Any) -> int | None:
    """Of evenly spaced rows, so it proves a difference. None if they cannot be read."""
    if not _is_arrow(rows) and type(rows) not in (list, tuple):
        return None
    indices = range(0, len(rows), math.ceil(len(rows) / _N_SAMPLED_ROWS) or 1)
    stored = rows.with_format("arrow") if _is_arrow(rows) else None  # No transform, no decoding.
    result = 0
    for index in indices:
        row = rows[index] if stored is None else stored[index].to_pylist()[0]
        try:
            result = zlib.crc32(repr(_values(row)).encode(), result)
        except TypeError:
            return None
    return result


def identity(rows: Any) -> str | None:
    """Equal only for the same rows, though those may have several. None if nothing proves that."""
    if _is_arrow(rows):
        return str(rows._fingerprint)
    if type(rows) not in (list, tuple) or len(rows) > _N_SAMPLED_ROWS:
        return None
    whole = checksum(rows)
    return None if whole is None else str(whole)
