"""Reads the weights of a checkpoint, czero's or DeepSpeed's, without PyTorch."""

import ctypes
import math
import os
import threading
import warnings
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self

from czero import errors
from czero._ffi import _c
from czero._remedies import in_pythons_terms

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer
    from numpy.typing import NDArray

StrPath = str | os.PathLike[str]
Kind = Literal["unknown", "trainable", "frozen", "buffer"]

_KINDS: tuple[Kind, ...] = ("unknown", "trainable", "frozen", "buffer")
# By the struct module's code. Plain bytes, "B", take any tensor in its own type.
_BUFFER_DTYPES = {
    "f": "float32",
    "e": "float16",
    "d": "float64",
    "q": "int64",
    "l": "int64",
    "i": "int32",
    "h": "int16",
    "b": "int8",
    "?": "bool",
}


@dataclass(frozen=True)
class TensorInfo:
    name: str
    shape: tuple[int, ...]
    dtype: str  # As stored, under PyTorch's name: "float32", "bfloat16", "int64", ...
    kind: Kind
    tied_to: str | None  # The earlier tensor of which this is another name.

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * _item_nbytes(self.dtype)

    @property
    def full_dtype(self) -> str:
        """Its type in an fp32 state dict."""
        return "float32" if "float" in self.dtype else self.dtype


@dataclass(frozen=True)
class Target:
    """Memory with room for a whole tensor of a type. Without an address, it is only checked."""

    address: int | None
    dtype: str


def _item_nbytes(dtype: str) -> int:
    return int(_c.lib.cz_dtype_nbytes(_c.DTYPE_NAMES.index(dtype)))


def _describe(entry: _c.cz_entry) -> TensorInfo:
    return TensorInfo(
        name=_c.decode(entry.name),
        shape=entry.shape.to_tuple(),
        dtype=_c.DTYPE_NAMES[entry.dtype],
        kind=_KINDS[entry.kind],
        tied_to=None if entry.tied_to is None else _c.decode(entry.tied_to),
    )


def _target_in(view: memoryview, info: TensorInfo) -> Target:
    code = view.format.lstrip("@=<")
    dtype = info.dtype if code == "B" else _BUFFER_DTYPES.get(code)
    if dtype is None or view.readonly or not view.c_contiguous:
        raise errors.ArgumentError(
            f'the buffer for "{info.name}" must be writable and contiguous, and hold bytes, '
            "floats or signed integers in this machine's byte order"
        )
    nbytes = info.numel * _item_nbytes(dtype)
    if view.nbytes != nbytes:
        raise errors.ArgumentError(
            f'"{info.name}" takes {nbytes} bytes as {dtype}, but its buffer has {view.nbytes}'
        )
    address = ctypes.addressof(ctypes.c_char.from_buffer(view)) if nbytes else 0
    if address % _item_nbytes(dtype):
        raise errors.ArgumentError(f'the buffer for "{info.name}" is not aligned for {dtype}')
    return Target(address, dtype)


def _release(table: ctypes.c_void_p, ckpt: ctypes.c_void_p) -> None:
    _c.lib.cz_table_close(table)
    _c.lib.cz_ckpt_close(ckpt)


class Checkpoint:
    """The state dict in a run's folder or in one tag's, whatever its stage and ranks.

    `base` is a model's folder or file, for the tensors that the checkpoint has no values of. They
    are an error without it, unless `allow_missing` leaves them out. Values are checked against
    the files' checksums before they are handed out.
    """

    def __init__(
        self,
        checkpoint_dir: StrPath,
        tag: str | int | None = None,
        *,
        base: StrPath | None = None,
        exclude_frozen_parameters: bool = False,
        allow_missing: bool = False,
    ) -> None:
        notes: list[bytes] = []
        options = _c.cz_weights_options(
            base=_c.encode(base),
            exclude_frozen=exclude_frozen_parameters,
            allow_missing=allow_missing,
            as_state_dict=True,
            warn=_c.callback(_c.WarnFn, notes.append),
        )
        tag_text = _c.encode(None if tag is None else str(tag))
        ckpt = _c.create(_c.lib.cz_ckpt_open, _c.encode(checkpoint_dir), tag_text)
        self._table = ctypes.c_void_p()
        self._release = weakref.finalize(self, _release, self._table, ckpt)
        self._lock = threading.RLock()
        self._is_checked = False
        try:
            _c.call(_c.lib.cz_ckpt_weights, ckpt, options, self._table)
        except BaseException:
            self.close()
            raise
        self.dir = _c.decode(_c.lib.cz_ckpt_dir(ckpt))
        self.step: int = _c.lib.cz_ckpt_step(ckpt)
        n_entries = _c.lib.cz_table_n_entries(self._table)
        entries = (_c.lib.cz_table_entry(self._table, i).contents for i in range(n_entries))
        infos = (_describe(entry) for entry in entries if entry.role == _c.CZ_ROLE_WEIGHT)
        self.tensors: Mapping[str, TensorInfo] = {info.name: info for info in infos}
        for note in notes:
            warnings.warn(in_pythons_terms(_c.decode(note)), stacklevel=2)

    def close(self) -> None:
        with self._lock:
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> str:
        raise TypeError("an open Checkpoint cannot be copied; open its folder again")

    def arrays(self, names: Iterable[str] | None = None) -> "dict[str, NDArray[Any]]":
        """Some tensors or all, in one pass over the files. Tied ones share an array."""
        infos = [self._info(name) for name in (self.tensors if names is None else names)]
        firsts = dict.fromkeys(info.tied_to or info.name for info in infos)
        arrays = {name: self._empty_array(name) for name in firsts}
        self.read_into(arrays)
        return {info.name: arrays[info.tied_to or info.name] for info in infos}

    def array(self, name: str) -> "NDArray[Any]":
        """For going through the tensors one at a time. The first call checks them all."""
        array = self._empty_array(name)
        self._read_one(name, Target(array.ctypes.data, array.dtype.name))
        return array

    def read_into(self, buffers: "Mapping[str, WriteableBuffer | NDArray[Any]]") -> None:
        """Fills each tensor's buffer, in one pass over the files.

        A buffer of floats gets the values in its type, and one of bytes gets them as stored.
        """
        views = {name: memoryview(buffer) for name, buffer in buffers.items()}
        self._read({name: _target_in(view, self._info(name)) for name, view in views.items()})

    def _info(self, name: str) -> TensorInfo:
        if name not in self.tensors:
            raise KeyError(f"{self.dir} has no tensor {name!r}; `tensors` lists those it has")
        return self.tensors[name]

    def _empty_array(self, name: str) -> "NDArray[Any]":
        import numpy

        info = self._info(name)
        return numpy.empty(info.shape, info.full_dtype)

    def _entry(self, name: str) -> Any:  # noqa: ANN401
        if not self._release.alive:
            raise errors.ArgumentError(f"{self.dir} has been closed; open it again")
        return _c.lib.cz_table_find(self._table, _c.encode(name), _c.CZ_ROLE_WEIGHT)

    def _read(self, targets: Mapping[str, Target]) -> None:
        if not targets:
            return
        with self._lock:
            destinations = (_c.cz_destination * len(targets))()
            for to, (name, target) in zip(destinations, targets.items(), strict=True):
                to.entry = self._entry(name)
                to.dtype = _c.DTYPE_NAMES.index(target.dtype)
                to.data = target.address
            _c.call(_c.lib.cz_table_read_whole, self._table, destinations, len(targets))

    def _read_one(self, name: str, target: Target) -> None:
        # One of DeepSpeed's checksums covers a rank's shard of all tensors. To check it for each
        # of them would read the checkpoint as many times.
        with self._lock:
            if not self._is_checked:
                firsts = (info for info in self.tensors.values() if info.tied_to is None)
                self._read({info.name: Target(None, info.dtype) for info in firsts})
                self._is_checked = True
            entry, numel = self._entry(name), self.tensors[name].numel
            dtype = _c.DTYPE_NAMES.index(target.dtype)
            _c.call(_c.lib.cz_table_read, self._table, entry, 0, numel, dtype, target.address)
