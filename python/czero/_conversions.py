"""How transformers renames, fuses and splits the tensors of a model's files as it loads them.

The rules and the operations are transformers' own. They run here on lazy tensors, so that a rank
converts only what its shard needs.
"""

# ruff: noqa: ANN401

import copy
import functools
import importlib.util
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from czero._ffi import _tables
from czero.errors import FormatError

Tensors = dict[str, torch.Tensor]


@dataclass(eq=False)
class Conversion:
    """The stored tensors that make up one of the model's, or several."""

    target: str  # The first of the model's.
    converter: Any = None  # None if a tensor is only renamed.
    sources: dict[str, list[str]] = field(default_factory=dict)  # By the converter's patterns.

    def run(self, pretrained: Any, load: Callable[[str], torch.Tensor]) -> Tensors:
        if self.converter is None:
            return {self.target: load(self.sources[""][0])}
        converter = copy.deepcopy(self.converter)
        for pattern, names in self.sources.items():
            for name in names:
                converter.add_tensor(self.target, name, pattern, load(name))
        results = converter.convert(self.target, model=pretrained, config=pretrained.config)
        return {name: r[0] if isinstance(r, list) else r for name, r in results.items()}

    def end_to_end(self) -> list[str] | None:
        """Stored tensors whose elements, in this order, are those that run() gives. Or None."""
        if self.converter is None:
            return self.sources[""][:1]
        steps = [(type(op).__name__, getattr(op, "dim", None)) for op in self.converter.operations]
        lists = [self.sources.get(pattern, []) for pattern in self.converter.source_patterns]
        is_plain = steps in ([("Concatenate", 0)], [("Chunk", 0)], [("Split", 0)])
        if is_plain or (steps == [("MergeModulelist", 0)] and len(lists) == 1):
            return [name for names in lists for name in names]
        if steps == [("MergeModulelist", 0), ("Concatenate", 1)] and len(set(map(len, lists))) == 1:
            return [name for names in zip(*lists, strict=True) for name in names]
        return None


def has_rules() -> bool:
    """transformers has had them since its release 5."""
    return importlib.util.find_spec("transformers.conversion_mapping") is not None


def plan(pretrained: Any, own: Collection[str], stored: Collection[str]) -> list[Conversion]:
    """What from_pretrained() would do with the `stored` names, for a model with the `own` ones."""
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    rules = conversion_mapping.get_model_conversion_mapping(pretrained)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    place = (pretrained.base_model_prefix, dict.fromkeys(own, True))
    conversions: dict[str, Conversion] = {}
    for name in sorted(stored, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(name, renamings, converters, *place)
        if target not in own and name in own:
            target, pattern = name, None
        if target in own:
            conversion = conversions.setdefault(target, Conversion(target, by_pattern.get(pattern)))
            conversion.sources.setdefault(pattern or "", []).append(name)
    return list(conversions.values())


def _blank(item: _tables.Item) -> torch.Tensor:
    return torch.empty(item.shape, dtype=item.dtype, device="meta")


def read_as_loaded(
    pretrained: Any, own: Collection[str], stored: Mapping[str, _tables.Item]
) -> dict[str, _tables.Item]:
    """The stored tensors under the model's `own` names, and in its shapes."""

    @functools.lru_cache(maxsize=1)
    def convert(conversion: Conversion) -> Tensors:
        results = conversion.run(pretrained, lambda name: _tables.read(stored[name]))
        return {name: result.contiguous() for name, result in results.items()}

    def read(conversion: Conversion, name: str, begin: int, numel: int, address: int) -> None:
        _tables.tensor_item(convert(conversion)[name]).read(begin, numel, address)

    items = {}
    for conversion in plan(pretrained, own, stored):
        try:
            blanks = conversion.run(pretrained, lambda name: _blank(stored[name]))
        except (RuntimeError, ValueError) as error:
            raise FormatError(
                f'transformers cannot make "{conversion.target}" from the stored tensors '
                f"({error}); use this model's weights"
            ) from error
        parts = [stored[name] for name in conversion.end_to_end() or ()]
        offset = 0
        for name, blank in blanks.items():
            if parts and all(part.dtype == blank.dtype for part in parts):
                items[name] = joined(parts, tuple(blank.shape), offset)
                offset += blank.numel()
            else:
                reader = functools.partial(read, conversion, name)
                items[name] = _tables.Item(tuple(blank.shape), blank.dtype, reader)
    return items


def joined(parts: list[_tables.Item], shape: tuple[int, ...], offset: int = 0) -> _tables.Item:
    """A tensor of the parts' elements from `offset` on. They have one type."""
    dtype = parts[0].dtype

    def read(begin: int, numel: int, address: int) -> None:
        start = -offset
        for part in parts:
            end = start + math.prod(part.shape)
            first, last = max(begin, start), min(begin + numel, end)
            if first < last:
                part.read(first - start, last - first, address + (first - begin) * dtype.itemsize)
            start = end

    return _tables.Item(shape, dtype, read)
