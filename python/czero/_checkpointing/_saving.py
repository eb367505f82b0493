"""Checkpoints and exports of a PyTorch model."""

import contextlib
import copy
import ctypes
import json
import os
import pickle
import warnings
from collections.abc import Iterable, Iterator, Mapping
from ctypes import c_void_p
from pathlib import Path
from typing import Any

import torch

from czero import _state
from czero._checkpointing import (
    _deepspeed_state,
    _from_pretrained,
    _lora_parameters,
    _sentence_files,
)
from czero._ffi import _c, _tables
from czero._ffi._c import lib
from czero._ffi._memory import DTYPES
from czero._registry import ParameterRegistry
from czero._sharding._weights import Weights
from czero.errors import ArgumentError, FormatError, NotFoundError

PathLike = str | os.PathLike[str]

_STATE_FILE = "torch_state.pt"
# What training leaves in a folder, whether or not it can be resumed.
_TRAINED_FILES = (
    "latest",
    "*.safetensors",
    "pytorch_model*.bin",
    "*/manifest.json",
    "*/*_model_states.pt",
    "checkpoint-*/trainer_state.json",
)


def holds_training(place: PathLike) -> bool:
    """Whether whoever loads from there expects more than a fresh start."""
    folder = Path(place)
    found = (path for pattern in _TRAINED_FILES for path in folder.glob(pattern))
    is_committed = (not path.relative_to(folder).parts[0].startswith(".") for path in found)
    return folder.is_file() or any(is_committed)


def _pickle(state: dict[str, Any]) -> bytes:
    data = _state.dumps(state)
    try:
        _state.loads(data)
    except pickle.UnpicklingError:
        warnings.warn(
            "client_state, the scheduler or a module's extra state holds objects that "
            "load_checkpoint() will refuse; use plain data, or list their classes with "
            "torch.serialization.add_safe_globals()",
            stacklevel=4,
        )
    return data


def _address(data: bytes) -> c_void_p:
    return ctypes.cast(ctypes.c_char_p(data), c_void_p)


def _cached_config(name: str | None) -> bytes | None:
    """That of a hub's model, from which zero_to_fp32 sees whether the embedding was resized."""
    import huggingface_hub

    try:
        path = huggingface_hub.try_to_load_from_cache(name or "", "config.json")
    except ValueError:  # It is no name of the hub's.
        return None
    return Path(path).read_bytes() if isinstance(path, str) else None


def _pretrained_files(registry: ParameterRegistry) -> dict[str, bytes]:
    """What a model of transformers adds, also from within a wrapper."""
    found = _from_pretrained.find_pretrained(registry.model)
    if found is None:
        return {}
    prefix, pretrained = found
    files = _from_pretrained.describe(registry, prefix, pretrained)
    generation = getattr(pretrained, "generation_config", None)
    if generation is not None and pretrained.can_generate():
        generation = copy.copy(generation)
        vars(generation).pop("compile_config", None)  # As in save_pretrained(): it does not load.
        files["generation_config.json"] = generation.to_json_string().encode()
    return files


def _model_files(registry: ParameterRegistry) -> dict[str, bytes]:
    """What makes zero_to_fp32's output a folder that transformers or PEFT loads."""
    files, model = {}, registry.model
    if _sentence_files.is_sentence_model(model):
        files = _sentence_files.read(model)
        model = getattr(model, "transformers_model", None) or model
    if registry.quantized.samples:  # No tag holds those weights, so an export needs --base.
        files["quantized.json"] = json.dumps(list(registry.quantized.samples), indent=2).encode()
    config = getattr(model, "config", None)
    if config is not None and hasattr(config, "to_json_string"):
        if registry.quantized.samples:  # A merge takes those layers from a base that is not.
            config = copy.copy(config)
            vars(config).pop("quantization_config", None)
        files["config.json"] = config.to_json_string().encode()
    adapters = getattr(model, "peft_config", None)
    if isinstance(adapters, dict) and len(adapters) == 1:
        ((name, adapter),) = adapters.items()
        files |= _lora_parameters.describe(registry.model, name)
        files["adapter_config.json"] = json.dumps(
            adapter.to_dict(), indent=2, default=sorted
        ).encode()
        if pretrained := _cached_config(adapter.base_model_name_or_path):
            files["pretrained_config.json"] = pretrained
    return files


def _buffer_items(
    weights: Weights, earlier: Mapping[torch.Tensor, torch.Tensor]
) -> dict[str, _tables.Item]:
    buffers = weights.registry.buffers()
    return {name: _tables.tensor_item(earlier.get(b, b)) for name, b in buffers.items()}


def save(
    weights: Weights,
    folder: PathLike,
    tag: str,
    state: dict[str, Any],
    *,
    earlier_buffers: Mapping[torch.Tensor, torch.Tensor],
    keep: int,
    exclude_frozen: bool,
    background: bool,
) -> None:
    native = weights.native
    native.finish_save()
    with contextlib.ExitStack() as stack:
        with native.comm.propagating_failure():
            files = {_STATE_FILE: _pickle(state), **_model_files(weights.registry)}
            files |= _pretrained_files(weights.registry)
            items = _buffer_items(weights, earlier_buffers)
            buffers = stack.enter_context(_tables.make("the buffers", items, _c.CZ_KIND_BUFFER))
            attachments = [
                _c.cz_attachment(name=name.encode(), data=_address(data), nbytes=len(data))
                for name, data in files.items()
            ]
            options = _c.cz_save_options(
                dir=_c.encode(folder),
                tag=_c.encode(tag),
                attachments=(_c.cz_attachment * len(files))(*attachments),
                n_attachments=len(files),
                buffers=buffers,
                keep=keep,
                exclude_frozen=exclude_frozen,
                background=background,
            )
        native.begin_save(options)


def _state_kind(config: dict[str, Any]) -> str:
    return str(config.get("czero", {}).get("optimizer_state", "fp32"))


class Checkpoint:
    """An open checkpoint, czero's or DeepSpeed's."""

    def __init__(self, folder: PathLike, tag: str | None, stack: contextlib.ExitStack) -> None:
        self.handle = _c.create(lib.cz_ckpt_open, _c.encode(folder), _c.encode(tag))
        stack.callback(lib.cz_ckpt_close, self.handle)
        self.table = lib.cz_ckpt_table(self.handle)
        self.path = _c.decode(lib.cz_ckpt_dir(self.handle))

    def state(self) -> dict[str, Any]:
        """What save() was given, or as much of that as another program has saved."""
        attachment = _c.cz_attachment()
        try:
            _c.call(lib.cz_ckpt_attachment, self.handle, _STATE_FILE.encode(), attachment)
            return _state.loads(ctypes.string_at(attachment.data, attachment.nbytes))
        except NotFoundError:
            return _deepspeed_state.read(Path(self.path))
        except pickle.UnpicklingError as error:
            raise FormatError(
                f"{self.path}/{_STATE_FILE} holds objects that could run code when loaded; if you "
                "trust it, list their classes with torch.serialization.add_safe_globals()"
            ) from error

    def warn_of_other_state(self, config: dict[str, Any]) -> None:
        """If a run with this config keeps another kind of optimizer state."""
        manifest = Path(self.path, "manifest.json")  # DeepSpeed's tags have none.
        saved_config = json.loads(manifest.read_bytes()).get("config") if manifest.exists() else {}
        saved, own = _state_kind(saved_config or {}), _state_kind(config)
        if saved != own:
            warnings.warn(
                f'{self.path} has "{saved}" optimizer state, and this run goes on with "{own}"; to '
                f'keep it, set the config\'s czero.optimizer_state to "{saved}", or name such an '
                "optimizer in the Trainer's optim",
                stacklevel=3,
            )

    def read_buffers(self, weights: Weights, strict: bool) -> dict[str, torch.Tensor]:
        values = {}
        for name, buffer in weights.registry.buffers().items():
            entry = _tables.find(self.table, name)
            if entry is None and not strict:
                continue
            if entry is None or entry.shape.to_tuple() != buffer.shape:
                raise FormatError(
                    f'{self.path} has no buffer "{name}" of the shape {tuple(buffer.shape)}; '
                    "resume with the model that was saved"
                )
            values[name] = _tables.read(_tables.entry_item(self.table, entry))
        return values


@contextlib.contextmanager
def _model_items(
    weights: Weights, dtype: torch.dtype, exclude_frozen: bool, spared: Iterable[torch.Tensor] = ()
) -> Iterator[dict[str, _tables.Item]]:
    """The state dict, with `spared` even if frozen. Reading its parameters is a part of a pass."""
    kept = set(map(id, spared))
    if dtype not in DTYPES or not dtype.is_floating_point:
        raise ArgumentError(f"dtype is {dtype}; use torch.float32, bfloat16 or float16")
    with weights.native.table() as table:
        items: dict[str, _tables.Item] = {}
        for weight in weights.registry.weights:
            entry = _tables.find(table, weight.name)
            is_wanted = weight.parameter.requires_grad or id(weight.parameter) in kept
            if entry and (is_wanted or not exclude_frozen):
                items |= dict.fromkeys(weight.names, _tables.entry_item(table, entry, dtype))
        quantized = {} if exclude_frozen else weights.registry.quantized.state_dict()
        items |= {name: _tables.tensor_item(tensor) for name, tensor in quantized.items()}
        yield items | _buffer_items(weights, {})


def state_dict(
    weights: Weights, dtype: torch.dtype, exclude_frozen: bool, spared: Iterable[torch.Tensor] = ()
) -> dict[str, torch.Tensor]:
    with _model_items(weights, dtype, exclude_frozen, spared) as items:
        tensors = {item: _tables.read(item) for item in dict.fromkeys(items.values())}
        return {name: tensors[item] for name, item in items.items()}


def as_given(weights: Weights, parameters: list[torch.Tensor]) -> dict[torch.Tensor, torch.Tensor]:
    """Reading is a part of a pass. A type that is narrower than the engine's is widened."""
    values = {}
    with weights.native.table() as table:
        for weight in filter(None, map(weights.registry.find, parameters)):
            dtype = torch.promote_types(weight.given_dtype, weights.native.dtype)
            dtype = dtype if dtype in DTYPES and dtype.itemsize <= 4 else torch.float32
            if entry := _tables.find(table, weight.name):
                values[weight.parameter] = _tables.read(_tables.entry_item(table, entry, dtype))
    return values


def export(weights: Weights, path: PathLike, exclude_frozen: bool) -> None:
    with (
        _model_items(weights, weights.native.dtype, exclude_frozen) as items,
        _tables.make("the model", items) as table,
    ):
        _c.call(lib.cz_table_export, table, _c.encode(path), _c.cz_export_options(keep_dtypes=True))
