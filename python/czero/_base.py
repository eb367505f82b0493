"""Whether a model stands on the base that a checkpoint was trained on.

A checkpoint's frozen weights replace the model's. On another base, that would ignore the base that
was asked for, and an adapter would go on to name a base that it never saw.
"""

from ctypes import c_void_p

import torch
from torch import nn

from czero import _c, _tables
from czero._inventory import Weight
from czero._weights import Weights
from czero.errors import FormatError

_CHUNK_NUMEL = 1 << 22


def name_of(model: nn.Module) -> str:
    """What the model was loaded from, or "" if it does not say."""
    return str(getattr(model, "name_or_path", None) or "")


def adapters_of(model: nn.Module) -> set[str]:
    return set(getattr(model, "peft_config", ()))


def _are_alike(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Either may have been rounded to 16 bits."""
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        for exact, rounded in ((first, second), (second, first)):
            if torch.allclose(exact.to(dtype).float(), rounded, rtol=0, atol=0, equal_nan=True):
                return True
    return False


def _differs(weight: Weight, *tables: c_void_p) -> bool:
    entries = [(table, _tables.find(table, weight.name)) for table in tables]
    items = [_tables.entry_item(table, e, torch.float32) for table, e in entries if e]
    numel = weight.shape.numel()
    for begin in range(0, numel, _CHUNK_NUMEL):
        chunks = torch.empty(2, min(_CHUNK_NUMEL, numel - begin), dtype=torch.float32, device="cpu")
        for item, chunk in zip(items, chunks, strict=True):
            item.read(begin, len(chunk), chunk.data_ptr())
        if not _are_alike(*chunks):
            return True
    return False


def _base_weights(weights: Weights, saved: c_void_p) -> list[Weight]:
    """Those frozen on both sides, but not an adapter's, nor the head that it has replaced."""
    own_parts = adapters_of(weights.inventory.model) | {"original_module"}
    return [
        weight
        for weight in weights.inventory.weights
        if not weight.wants_training()
        and not own_parts & set(weight.name.split("."))
        and (entry := _tables.find(saved, weight.name))
        and entry.kind == _c.CZ_KIND_FROZEN
        and entry.shape.to_tuple() == weight.shape
    ]


def is_in_doubt(model: nn.Module, saved_name: str | None) -> bool:
    """A model that names no base and has no adapter is just a place for a checkpoint's values."""
    return bool(adapters_of(model)) or name_of(model) not in ("", saved_name)


def check(weights: Weights, saved: c_void_p, saved_name: str | None, path: str) -> None:
    """Reading is a part of a pass."""
    name = name_of(weights.inventory.model)
    compared = _base_weights(weights, saved)
    # Under the same name, a few tensors may be drawn anew at each start, as added tokens are.
    n_allowed = len(compared) // 2 if name and name == saved_name else 0
    differing: list[str] = []
    with weights.native.table() as live:
        for weight in compared:
            if _differs(weight, live, saved):
                differing.append(weight.name)
            if len(differing) > n_allowed:
                raise FormatError(
                    f"{path} was trained on another base: this model has other frozen weights, "
                    f'such as "{differing[0]}"; start from {saved_name or "the one it had"}, with '
                    "the values that it had then, or start a new run"
                )
