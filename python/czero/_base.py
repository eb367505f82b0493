"""Whether a model stands on the base that a checkpoint was trained on.

A checkpoint's weights replace the model's. On another base, that would ignore the base that was
asked for, and an adapter would go on to name a base that it never saw.
"""

import math
from collections.abc import Mapping
from ctypes import c_void_p
from pathlib import Path
from typing import TypedDict

import torch
from torch import nn

from czero import _c, _tables
from czero._inventory import Weight
from czero._weights import Weights
from czero.errors import FormatError

_CHUNK_NUMEL = 1 << 22
_SAMPLE_NUMEL = 16


class Base(TypedDict):
    """What a run began with. A resumed run keeps that of its checkpoint."""

    name: str
    samples: dict[str, list[float]]  # The first elements of each matrix, if there is a name.


def name_of(model: nn.Module) -> str:
    """What the model was loaded from, or "" if it does not say."""
    return str(getattr(model, "name_or_path", None) or "")


def adapters_of(model: nn.Module) -> set[str]:
    return set(getattr(model, "peft_config", ()))


def _sample(item: _tables.Item) -> list[float]:
    values = torch.empty(min(_SAMPLE_NUMEL, math.prod(item.shape)), dtype=item.dtype, device="cpu")
    if len(values) > 0:
        item.read(0, len(values), values.data_ptr())
    samples: list[float] = values.float().tolist()
    return samples


def describe(model: nn.Module, starting_values: Mapping[str, _tables.Item]) -> Base:
    name = name_of(model)
    matrices = {key: item for key, item in starting_values.items() if name and len(item.shape) > 1}
    return Base(name=name, samples={key: _sample(item) for key, item in matrices.items()})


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


def _find_other_frozen(weights: Weights, saved: c_void_p, has_same_name: bool) -> str | None:
    compared = _base_weights(weights, saved)
    # Under the same name, a few tensors may be drawn anew at each start, as added tokens are.
    n_allowed = len(compared) // 2 if has_same_name else 0
    differing: list[str] = []
    with weights.native.table() as live:
        for weight in compared:
            if _differs(weight, live, saved):
                differing.append(weight.name)
            if len(differing) > n_allowed:
                return differing[0]
    return None


def _is_own_output(name: str, tag: Path) -> bool:
    run = tag.resolve().parent
    run = run.parent if run.name.startswith("checkpoint-") else run  # The Trainer's layout.
    return Path(name).exists() and Path(name).resolve().is_relative_to(run)


def _find_other_start(now: Base, before: Base, saved: c_void_p) -> str | None:
    """Most matrices must be those that the run began with, or has now. A new head is neither."""
    differing = []
    for name, sample in now["samples"].items():
        known = [before["samples"].get(name, [])]
        if entry := _tables.find(saved, name):
            known.append(_sample(_tables.entry_item(saved, entry, torch.float32)))
        candidates = (torch.tensor(other) for other in known if len(other) == len(sample))
        if not any(_are_alike(torch.tensor(sample), other) for other in candidates):
            differing.append(name)
    return differing[0] if 2 * len(differing) > len(now["samples"]) else None


def check(weights: Weights, now: Base, before: Base | None, saved: c_void_p, tag: str) -> None:
    """Reading is a part of a pass.

    A model that names no base and has no adapter is just a place for a checkpoint's values.
    """
    name, saved_name = now["name"], before["name"] if before else ""
    is_renamed = name not in ("", saved_name)
    has_adapter = bool(adapters_of(weights.inventory.model))
    odd = None
    if is_renamed or has_adapter:
        odd = _find_other_frozen(weights, saved, has_same_name=bool(name) and not is_renamed)
    is_stranger = is_renamed and not has_adapter and not _is_own_output(name, Path(tag))
    if not odd and is_stranger and before and saved_name:
        odd = _find_other_start(now, before, saved)
    if odd:
        raise FormatError(
            f'{tag} was trained on another base: this model has other values, as in "{odd}"; '
            f"start from {saved_name or 'the one that it had'}, as it was then, or start a new run"
        )
