"""The Python objects of a checkpoint, in a form that loads without running the file's code.

Checkpoints name czero._state._numpy_value, so this module and that function must keep their names.
"""

# ruff: noqa: ANN401

import argparse
import io
import pathlib
import pickle
import sys
from types import SimpleNamespace
from typing import Any

import torch


def _numpy_value(values: torch.Tensor, is_scalar: bool) -> Any:
    """Rebuilds an array. NumPy's own constructors could make objects of any bytes."""
    return values.numpy()[()] if is_scalar else values.numpy()


_HARMLESS = (_numpy_value, argparse.Namespace, pathlib.PosixPath)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        numpy = sys.modules.get("numpy")
        if numpy is None or not (type(value) is numpy.ndarray or isinstance(value, numpy.generic)):
            return NotImplemented
        if value.dtype.kind not in "biuf" or not value.dtype.isnative:
            return NotImplemented
        return _numpy_value, (torch.from_numpy(numpy.array(value)), numpy.isscalar(value))


def dumps(state: dict[str, Any]) -> bytes:
    file = io.BytesIO()
    torch.save(state, file, pickle_module=SimpleNamespace(__name__=__name__, Pickler=_Pickler))
    return file.getvalue()


def loads(data: bytes) -> dict[str, Any]:
    """Raises UnpicklingError for anything else that is not listed with PyTorch as safe."""
    known = torch.serialization.get_safe_globals()
    with torch.serialization.safe_globals([kind for kind in _HARMLESS if kind not in known]):
        state: dict[str, Any] = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    return state
