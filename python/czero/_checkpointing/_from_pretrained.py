"""Whether from_pretrained() would rebuild a model from its config, as zero_to_fp32 must know.

Only the model's class can tell which tensors a config stands for, so a save records the answer.
"""

import copy
import json
import re
import sys
import weakref
from typing import Any

import torch
from torch import nn

from czero._checkpointing import _stored_names
from czero._checkpointing._stored_names import Shapes
from czero._registry import ParameterRegistry

# Parts of names that come from PyTorch's wrappers or PEFT's, and that an export drops.
_WRAPPER_PARTS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_PEFT_PARTS = {"base_layer", "original_module"}
# A SentenceTransformer's other modules are exported into folders of their own.
_SENTENCE_PREFIXES = {"0.model.", "0.auto_model."}

# By model: the text of its config, and what that was found to build.
_built: weakref.WeakKeyDictionary[nn.Module, tuple[str, Shapes | None]] = (
    weakref.WeakKeyDictionary()
)


def find_pretrained(model: nn.Module) -> tuple[str, Any] | None:
    """The model of transformers that `model` is or wraps, with the prefix of its names."""
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling is None:
        return None
    found: dict[str, Any] = {}
    for name, module in model.named_modules():
        if isinstance(module, modeling.PreTrainedModel) and not name.startswith(tuple(found)):
            found[f"{name}." if name else ""] = module
    candidates = list(found.items())
    if len(candidates) > 1:
        config = getattr(model, "config", None)
        candidates = [(prefix, inner) for prefix, inner in candidates if inner.config is config]
    return candidates[0] if candidates else None


def _without(parts: set[str], name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in parts)


def bare_name(name: str) -> str:
    """What a tensor would be called without wrappers. PEFT's copies get their originals' names."""
    return _without(_WRAPPER_PARTS | _PEFT_PARTS, re.sub(r"\.modules_to_save\.[^.]+", "", name))


def _build(pretrained: Any) -> Shapes | None:  # noqa: ANN401
    """None if the class needs more than a config. It takes no memory and no random numbers."""
    try:
        with torch.random.fork_rng(devices=[]), torch.device("meta"):
            fresh = type(pretrained)(copy.deepcopy(pretrained.config))
    except Exception:  # A constructor may raise anything, and the save must go on.
        return None
    return {name: tuple(p.shape) for name, p in fresh.named_parameters(remove_duplicate=False)}


def _expected_shapes(pretrained: Any) -> Shapes | None:  # noqa: ANN401
    text = pretrained.config.to_json_string()
    if pretrained not in _built or _built[pretrained][0] != text:
        _built[pretrained] = (text, _build(pretrained))
    return _built[pretrained][1]


def _held_shapes(registry: ParameterRegistry, prefix: str, dropped: set[str]) -> Shapes:
    """The parameters under `prefix`, but for an adapter's. The engine knows their whole shapes."""
    shapes = {}
    unpacked = registry.quantized.plain_shapes()
    for name, parameter in registry.model.named_parameters(remove_duplicate=False):
        is_of_adapter = ".lora_" in name or ".modules_to_save." in name
        if name.startswith(prefix) and not (is_of_adapter and "base_layer" in dropped):
            whole = registry.find(parameter) or parameter
            shapes[_without(dropped, name.removeprefix(prefix))] = unpacked.get(
                name, tuple(whole.shape)
            )
    return shapes


def _find_misfit(held: Shapes, expected: Shapes, outside: list[str]) -> str:
    for name, shape in expected.items():
        # An encoder may be made without its pooler, which changes none of its other outputs.
        if name not in held and "pooler" not in name.split("."):
            return f'it would draw "{name}" anew, which the trained model lacks'
        if held.get(name, shape) != shape:
            return f'it would make "{name}" {list(shape)}, which trained as {list(held[name])}'
    extra = outside + [name for name in held if name not in expected]
    return f'it has no place for "{extra[0]}"' if extra else ""


def describe(
    registry: ParameterRegistry,
    prefix: str,
    pretrained: Any,  # noqa: ANN401
) -> dict[str, bytes]:
    """A tag's files on how the model loads.

    loading.json has the wrapper's prefix, and why the config would not load the model, if that can
    be told.
    """
    bare_prefix = _without(_WRAPPER_PARTS, prefix)
    record = {"prefix": bare_prefix}
    dropped = _WRAPPER_PARTS | (_PEFT_PARTS if hasattr(pretrained, "peft_config") else set())
    held = _held_shapes(registry, prefix, dropped)
    buffers = {
        bare_name(name.removeprefix(prefix)): tuple(buffer.shape)
        for name, buffer in registry.buffers().items()
        if name.startswith(prefix)
    }
    stored = _stored_names.describe(pretrained, buffers | held)
    if stored.misfit:
        record["misfit"] = stored.misfit
    elif (expected := _expected_shapes(pretrained)) is not None:
        outside = [
            weight.name
            for weight in registry.weights
            if weight.names
            and bare_prefix not in _SENTENCE_PREFIXES
            and not any(name.startswith(prefix) for name in weight.names)
        ]
        record["misfit"] = _find_misfit(held, expected, outside)
    files = {"loading.json": json.dumps(record, indent=2).encode()}
    return files | ({"conversions.json": stored.record} if stored.record else {})
