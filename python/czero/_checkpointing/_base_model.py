"""Checks that a resumed model has the base model that its checkpoint was trained on.

A checkpoint's weights replace the model's. On another base, that would ignore the base that was
asked for, and an adapter would go on to name a base that it never saw.
"""

import bisect
import math
import weakref
from ctypes import c_void_p
from pathlib import Path
from typing import TypedDict

import torch
from torch import nn

from czero._drawing import token_tables
from czero._ffi import _c, _tables
from czero._initial_weights import InitialWeights
from czero._registry import Weight
from czero._sharding._weights import Weights
from czero.errors import FormatError

_CHUNK_NUMEL = 1 << 22
_SAMPLE_NUMEL = 16

# An engine has had these, so their values may have moved on from those that were loaded.
_used_models: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class BaseModel(TypedDict):
    """What a run began with. A resumed run keeps that of its checkpoint."""

    name: str
    samples: dict[str, list[float]]  # The first elements of each tensor, if there is a name.
    loaded: list[str]  # The tensors known to come from files. Others may be drawn at each start.


def name_of(model: nn.Module) -> str:
    """What the model was loaded from, or "" if it does not say."""
    return str(getattr(model, "name_or_path", None) or "")


def adapters_of(model: nn.Module) -> set[str]:
    return set(getattr(model, "peft_config", ()))


def saved_parameters(model: nn.Module) -> list[nn.Parameter]:
    """What save_pretrained needs: of a PEFT model, not the frozen base."""
    adapters = adapters_of(model)
    if not adapters:
        return list(model.parameters())
    # PEFT also saves adapters that are switched off, and embeddings that were resized.
    getters = (getattr(model, f"get_{side}_embeddings", None) for side in ("input", "output"))
    layers = [layer for getter in getters if getter and (layer := getter()) is not None]
    embeddings = {parameter for layer in layers for parameter in layer.parameters()}
    return [
        parameter
        for name, parameter in model.named_parameters()
        if parameter.requires_grad or parameter in embeddings or adapters & set(name.split("."))
    ]


def _sample(item: _tables.Item) -> list[float]:
    values = torch.empty(min(_SAMPLE_NUMEL, math.prod(item.shape)), dtype=item.dtype, device="cpu")
    if len(values) > 0:
        item.read(0, len(values), values.data_ptr())
    samples: list[float] = values.float().tolist()
    return samples


def describe(model: nn.Module, initial: InitialWeights) -> BaseModel:
    name = name_of(model)
    samples = {key: _sample(item) for key, item in initial.items().items() if name}
    loaded = [] if model in _used_models else initial.loaded_names()
    _used_models.add(model)
    return BaseModel(name=name, samples=samples, loaded=loaded)


def _are_alike(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Either may have been rounded to 16 bits."""
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        for exact, rounded in ((first, second), (second, first)):
            if torch.allclose(exact.to(dtype).float(), rounded, rtol=0, atol=0, equal_nan=True):
                return True
    return False


def _differs(items: list[_tables.Item], first: int, end: int) -> bool:
    """Whether two tensors differ in that range of their elements."""
    for begin in range(first, end, _CHUNK_NUMEL):
        chunks = torch.empty(2, min(_CHUNK_NUMEL, end - begin), dtype=torch.float32, device="cpu")
        for item, chunk in zip(items, chunks, strict=True):
            item.read(begin, len(chunk), chunk.data_ptr())
        if not _are_alike(*chunks):
            return True
    return False


def _base_weights(weights: Weights, now: BaseModel) -> list[Weight]:
    """Not an adapter's, nor those that the base's files lack, such as a new head."""
    adapters, loaded = adapters_of(weights.registry.model), set(now["loaded"])
    return [
        weight
        for weight in weights.registry.weights
        if weight.names
        and not adapters & set(weight.name.split("."))
        and (weight.name in loaded or not loaded)
    ]


def _is_frozen_in_both(weight: Weight, saved: c_void_p) -> bool:
    """A head that an adapter has replaced does not count."""
    if weight.wants_training() or "original_module" in weight.name.split("."):
        return False
    entry = _tables.find(saved, weight.name)
    if entry is None or entry.kind != _c.CZ_KIND_FROZEN:
        return False
    return bool(entry.shape.to_tuple() == weight.shape)


def _numel_before_added_rows(items: list[_tables.Item]) -> int:
    """Added tokens are drawn anew at each start, so they are the last rows, and all differ."""
    n_rows, width = items[0].shape[0], math.prod(items[0].shape[1:])

    def is_other(row: int) -> bool:
        return _differs(items, row * width, (row + 1) * width)

    if n_rows == 0 or not is_other(n_rows - 1):
        return n_rows * width
    return width * bisect.bisect_left(range(n_rows), True, lo=1, key=is_other)


def _find_other_frozen(
    weights: Weights, now: BaseModel, saved: c_void_p, has_same_name: bool
) -> str | None:
    may_have_grown = token_tables(weights.registry.model) if has_same_name else set()
    compared = [w for w in _base_weights(weights, now) if _is_frozen_in_both(w, saved)]
    with weights.native.table() as live:
        for weight in compared:
            entries = [(table, _tables.find(table, weight.name)) for table in (live, saved)]
            items = [_tables.entry_item(table, e, torch.float32) for table, e in entries if e]
            is_table = weight.parameter in may_have_grown
            numel = _numel_before_added_rows(items) if is_table else weight.shape.numel()
            if _differs(items, 0, numel):
                return weight.name
    return None


def _is_own_output(name: str, tag: Path) -> bool:
    """The run's folder and the Trainer's checkpoint-N may hold the model of any of its steps."""

    def run_of(folder: Path) -> Path:
        return folder.parent if folder.name.startswith("checkpoint-") else folder

    return Path(name).is_dir() and run_of(Path(name).resolve()) == run_of(tag.resolve().parent)


def _find_other_start(
    weights: Weights, now: BaseModel, before: BaseModel, saved: c_void_p
) -> str | None:
    """Each tensor must be as the run began with it, or as the checkpoint has it."""
    for name in (w.name for w in _base_weights(weights, now) if w.name in before["samples"]):
        sample, known = now["samples"][name], [before["samples"][name]]
        if entry := _tables.find(saved, name):
            known.append(_sample(_tables.entry_item(saved, entry, torch.float32)))
        candidates = (torch.tensor(other) for other in known if len(other) == len(sample))
        if not any(_are_alike(torch.tensor(sample), other) for other in candidates):
            return name
    return None


def check(
    weights: Weights, now: BaseModel, before: BaseModel | None, saved: c_void_p, tag: str
) -> None:
    """Reading is a part of a pass.

    A model that names no base and has no adapter is just a place for a checkpoint's values. So is
    one of the run's name that was not loaded, as in training from scratch.
    """
    name, saved_name = now["name"], before["name"] if before else ""
    is_renamed = name not in ("", saved_name)
    has_adapter = bool(adapters_of(weights.registry.model))
    odd = None
    if is_renamed or has_adapter:
        odd = _find_other_frozen(weights, now, saved, has_same_name=bool(name) and not is_renamed)
    claims_base = bool(name) and (is_renamed or bool(now["loaded"]))
    if not odd and before and claims_base and not _is_own_output(name, Path(tag)):
        odd = _find_other_start(weights, now, before, saved)
    if odd:
        raise FormatError(
            f'{tag} was trained on another base: this model has other values, as in "{odd}"; '
            f"start from {saved_name or 'the one that it had'}, as it was then, or start a new run"
        )
