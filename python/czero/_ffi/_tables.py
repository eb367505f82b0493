"""Between the C library's tables and tensors."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from ctypes import c_void_p
from dataclasses import dataclass
from typing import Any

import torch

from czero._ffi import _c
from czero._ffi._c import lib
from czero._ffi._memory import DTYPES, host_view
from czero.errors import UnsupportedError


@dataclass(eq=False)
class Item:
    """A tensor of a table. `read` takes the first element, their number, and an address."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[int, int, int], None]


def tensor_item(tensor: torch.Tensor) -> Item:
    flat = tensor.detach().reshape(-1)

    def read(begin: int, numel: int, address: int) -> None:
        host_view(address, numel, flat.dtype).copy_(flat[begin : begin + numel])

    return Item(tuple(tensor.shape), tensor.dtype, read)


def _read_entry(
    table: c_void_p, entry: _c.cz_entry, dtype: int, begin: int, numel: int, address: int
) -> None:
    _c.call(lib.cz_table_read, table, entry, begin, numel, dtype, address)


def find(table: c_void_p, name: str, role: int = _c.CZ_ROLE_WEIGHT) -> _c.cz_entry | None:
    pointer = lib.cz_table_find(table, _c.encode(name), role)
    return pointer.contents if pointer else None


def entry_item(table: c_void_p, entry: _c.cz_entry, dtype: torch.dtype | None = None) -> Item:
    dtype = dtype or DTYPES[entry.dtype]
    read = functools.partial(_read_entry, table, entry, DTYPES.index(dtype))
    return Item(entry.shape.to_tuple(), dtype, read)


def read(item: Item) -> torch.Tensor:
    tensor = torch.empty(item.shape, dtype=item.dtype, device="cpu")
    if tensor.numel() > 0:
        item.read(0, tensor.numel(), tensor.data_ptr())
    return tensor


def n_updates(table: c_void_p, name: str) -> int:
    """The steps that have gone into a tensor's moments."""
    entry = find(table, name, _c.CZ_ROLE_EXP_AVG)
    return entry.n_updates if entry else 0


@contextlib.contextmanager
def make(
    title: str,
    items: Mapping[str, Item],
    kind: int = _c.CZ_KIND_UNKNOWN,
    moments: Mapping[tuple[str, int], Item] | None = None,
) -> Iterator[c_void_p]:
    """Names that have the same item are tied. `moments` go by name and role."""
    entries = {(name, _c.CZ_ROLE_WEIGHT): item for name, item in items.items()}
    entries.update(moments or {})
    ordered = list(entries.values())

    def read(entry: Any, begin: int, numel: int, address: int) -> None:  # noqa: ANN401
        if numel > 0:
            ordered[entry[0].key].read(begin, numel, address)

    source = _c.cz_source(name=_c.encode(title), read=_c.callback(_c.ReadFn, read))
    table = _c.create(lib.cz_table_create, source)
    try:
        first_names: dict[Item, str] = {}
        for key, ((name, role), item) in enumerate(entries.items()):
            if item.dtype not in DTYPES:
                raise UnsupportedError(f'"{name}" is {item.dtype}, which czero cannot store')
            entry = _c.cz_entry(
                name=_c.encode(name),
                role=role,
                kind=kind,
                dtype=DTYPES.index(item.dtype),
                shape=_c.cz_shape.of(item.shape),
                tied_to=_c.encode(first_names.get(item)),
                key=key,
            )
            _c.call(lib.cz_table_add, table, entry)
            first_names.setdefault(item, name)
        yield table
    finally:
        lib.cz_table_close(table)
