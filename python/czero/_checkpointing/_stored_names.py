"""The names under which transformers stores a model, as zero_to_fp32 must know them.

ckpt/hf/conversions.h describes the record.
"""

# ruff: noqa: ANN401

import copy
import json
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from czero import _conversions
from czero._conversions import Tensors

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class StoredNames:
    record: bytes | None = None  # None if they are the model's own.
    misfit: str = ""  # Why from_pretrained() would spoil tensors that have the model's own names.


# By model: its tensors' shapes, and what was found for those. It takes seconds for many experts.
_found: weakref.WeakKeyDictionary[nn.Module, tuple[Shapes, StoredNames]] = (
    weakref.WeakKeyDictionary()
)


def _as_saved(pretrained: Any, own: Tensors) -> Tensors:
    """What save_pretrained() writes, but never under the obsolete names that it may have read."""
    from transformers import conversion_mapping, core_model_loading

    twin = copy.copy(pretrained)
    if rules := getattr(pretrained, "_weight_conversions", None):
        legacy = conversion_mapping.get_checkpoint_conversion_mapping("legacy") or []
        obsolete = [rule.source_patterns for rule in legacy]
        twin._weight_conversions = [
            rule for rule in rules if rule.was_used() and rule.source_patterns not in obsolete
        ]
    try:
        return dict(core_model_loading.revert_weight_conversion(twin, dict(own)))
    except Exception:  # Not every conversion can be undone, and the save must go on.
        return own


def _shapes(tensors: Tensors) -> Shapes:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def _try(conversion: _conversions.Conversion, pretrained: Any, tensors: Tensors) -> Tensors:
    try:
        return conversion.run(pretrained, tensors.__getitem__)
    except Exception:  # An operation may raise anything at tensors that it was not made for.
        return {}


def _find_groups(pretrained: Any, own: Tensors) -> list[dict[str, Shapes]]:
    """Only what loads back as the model's tensors, and moves no element past another."""
    stored = _as_saved(pretrained, own)
    groups = []
    for conversion in _conversions.plan(pretrained, own, stored):
        parts = {name: stored[name] for name in conversion.end_to_end() or ()}
        made = _shapes(_try(conversion, pretrained, parts)) if parts else {}
        is_right = all(name in own and own[name].shape == made[name] for name in made)
        if made and is_right and made.keys() != parts.keys():
            groups.append({"model": made, "stored": _shapes(parts)})
    return groups


def _find_misfit(pretrained: Any, own: Tensors) -> str:
    for conversion in _conversions.plan(pretrained, own, own):
        results = _try(conversion, pretrained, own)
        for name in (name for names in conversion.sources.values() for name in names):
            if results.get(name) is not own[name]:
                return f'it would take "{name}" for an older layout, which czero cannot write'
    return ""


def _describe(pretrained: Any, shapes: Shapes) -> StoredNames:
    own = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    groups = _find_groups(pretrained, own)
    prefix = f"{pretrained.base_model_prefix}." if pretrained.base_model_prefix else ""
    record = json.dumps({"prefix": prefix, "groups": groups}).encode() if groups else None
    return StoredNames(record, _find_misfit(pretrained, own))


def describe(pretrained: Any, shapes: Shapes) -> StoredNames:
    """`shapes` are those of the model's state dict, without any wrapper or adapter."""
    if not _conversions.has_rules():
        return StoredNames()
    if pretrained not in _found or _found[pretrained][0] != shapes:
        _found[pretrained] = (shapes, _describe(pretrained, shapes))
    return _found[pretrained][1]
