"""The values with which a model starts: rank 0's, or those of its files."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from ctypes import c_void_p
from pathlib import Path

import torch
from torch import nn

from czero import _conversions, _drawing, _staging
from czero._checkpointing._from_pretrained import bare_name, find_pretrained
from czero._ffi import _c, _tables
from czero._ffi._c import lib
from czero._ffi._communicator import Communicator
from czero._registry import ParameterRegistry
from czero._sharding._parameter import point
from czero.errors import ArgumentError, FormatError

Files = str | os.PathLike[str]

_PEFT_PREFIX = "base_model.model."


def _spellings(model: nn.Module, name: str) -> Iterator[str]:
    """What files may call a tensor: PEFT and transformers' heads both lengthen names."""
    yield name
    name = bare_name(name).removeprefix(_PEFT_PREFIX)
    yield name
    if prefix := getattr(model, "base_model_prefix", ""):
        yield name.removeprefix(f"{prefix}.")
        yield f"{prefix}.{name}"


class _Stored:
    """The tensors of the files, by the model's names."""

    def __init__(self, registry: ParameterRegistry, files: Files, table: c_void_p) -> None:
        self._model = registry.model
        n_entries = lib.cz_table_n_entries(table)
        entries = [lib.cz_table_entry(table, index).contents for index in range(n_entries)]
        entries = [entry for entry in entries if entry.role == _c.CZ_ROLE_WEIGHT]
        self._items = {_c.decode(e.name): _tables.entry_item(table, e) for e in entries}
        # A checkpoint, or a file of save_16bit_model(), has tensors as they lie in the model.
        is_checkpoint = any(entry.kind != _c.CZ_KIND_UNKNOWN for entry in entries)
        self._is_for_transformers = Path(files).is_dir() and not is_checkpoint
        self._converted: dict[str, _tables.Item] = {}
        if (found := find_pretrained(self._model)) and _conversions.has_rules():
            prefix, pretrained = found
            names = [*(n for weight in registry.weights for n in weight.names), *registry.buffers()]
            bare = {n: bare_name(n.removeprefix(prefix)) for n in names if n.startswith(prefix)}
            items = _conversions.read_as_loaded(pretrained, set(bare.values()), self._items)
            self._converted = {name: items[key] for name, key in bare.items() if key in items}

    def find(self, names: list[str]) -> _tables.Item | None:
        spellings = (spelling for name in names for spelling in _spellings(self._model, name))
        as_stored = next(filter(None, map(self._items.get, spellings)), None)
        converted = next(filter(None, map(self._converted.get, names)), None)
        return (converted or as_stored) if self._is_for_transformers else (as_stored or converted)


class InitialWeights:
    def __init__(
        self, registry: ParameterRegistry, files: Files | None, stack: contextlib.ExitStack
    ) -> None:
        self._registry = registry
        self._files = files
        self._stored: _Stored | None = None
        self._pretrained = (find_pretrained(registry.model) or (None, None))[1]
        self._added_rows: dict[str, torch.Tensor] = {}
        self._notes: list[str] = []
        if files is not None:
            table = _c.create(lib.cz_table_open, _c.encode(files))
            stack.callback(lib.cz_table_close, table)
            self._stored = _Stored(registry, files, table)
        self._from_files = {
            weight.name: item
            for weight in registry.weights
            if (item := self._look_up(weight.names, weight.parameter))
        }
        self._own = {
            w.name: w.parameter for w in registry.weights if w.name not in self._from_files
        }
        if files is not None and not self._from_files:
            raise FormatError(f"{files} has none of the model's tensors; use this model's weights")
        self._fill_parameters()
        self._fill_buffers()

    def _place_of(self, name: str) -> tuple[nn.Module, str]:
        path, _, attribute = name.rpartition(".")
        return self._registry.model.get_submodule(path), attribute

    def _fill_parameters(self) -> None:
        empty = {name: parameter for name, parameter in self._own.items() if parameter.is_meta}
        if empty and (self._files is None or self._pretrained is None):
            raise self._no_values(next(iter(empty)))
        adapters = _drawing.draw_adapters(self._registry.model, set(empty.values()))
        heads: dict[str, torch.Tensor | None] = {}  # By bare names, as PEFT's copies share them.
        for name, parameter in empty.items():
            if parameter in adapters:
                continue
            if bare_name(name) not in heads:
                heads[bare_name(name)] = _drawing.draw_head(self._pretrained, *self._place_of(name))
            if (values := heads[bare_name(name)]) is None:
                raise self._no_values(name)
            point(parameter, values.clone())
        lacking = [name for name, parameter in self._own.items() if parameter not in adapters]
        if self._files is not None and lacking:
            self._notes.append(
                f"{self._files} lacks {len(lacking)} of the model's parameters, such as "
                f'"{lacking[0]}"; they keep their values, or are drawn if they have none'
            )

    def _no_values(self, name: str) -> Exception:
        if self._files is None:
            return ArgumentError(
                f'"{name}" is on the meta device; give initialize the model\'s files as `weights`'
            )
        return FormatError(
            f'"{name}" is on the meta device, and {self._files} does not have it; give it values '
            "before initialize"
        )

    def _look_up(self, names: list[str], tensor: torch.Tensor) -> _tables.Item | None:
        item = self._stored.find(names) if self._stored else None
        if item is None or item.shape == tensor.shape:
            return item
        has_other_rows = len(item.shape) == tensor.dim() and item.shape[1:] == tensor.shape[1:]
        if has_other_rows and tensor.is_meta and tensor in _drawing.token_tables(self._pretrained):
            return self._resize(names[0], item, tensor.shape)
        raise FormatError(
            f'{self._files} holds "{names[0]}" in the shape {item.shape}, but the model needs '
            f"{tuple(tensor.shape)}; use this model's weights"
        )

    def _resize(self, name: str, item: _tables.Item, shape: torch.Size) -> _tables.Item:
        n_added, key = shape[0] - item.shape[0], bare_name(name)
        fate = f"the last {n_added} are drawn anew" if n_added > 0 else "the rest are dropped"
        self._notes.append(
            f'{self._files} has {item.shape[0]} rows for "{key}", and the model {shape[0]}; {fate}'
        )
        if n_added < 0:
            return _conversions.joined([item], tuple(shape))
        if key not in self._added_rows:  # PEFT's copy of a layer gets the same.
            rows = _drawing.draw_rows(self._pretrained, *self._place_of(name), n_added)
            self._added_rows[key] = rows.to(item.dtype)
        return _conversions.joined([item, _tables.tensor_item(self._added_rows[key])], tuple(shape))

    def _fill_buffers(self) -> None:
        model = self._registry.model
        persistent = self._registry.buffers()
        for name, tensor in self._registry.buffers(persistent_only=False).items():
            path = name.rpartition(".")[0]
            module, attribute = self._place_of(name)
            item = self._look_up([name], tensor) if name in persistent else None
            if item and tensor.is_meta:
                values = _tables.read(item).to(tensor.dtype)
                is_parameter = isinstance(tensor, nn.Parameter)
                setattr(module, attribute, nn.Parameter(values, False) if is_parameter else values)
            elif item:
                tensor.detach().copy_(_tables.read(item))
            elif getattr(module, attribute).is_meta and not _compute_buffers(model, path):
                raise self._no_values(name)

    def _to_send(self) -> dict[str, torch.Tensor]:
        return {**self._own, **self._added_rows, **self._registry.buffers()}

    def describe(self) -> list[tuple[str, tuple[int, ...], str]]:
        """What broadcast() sends, which must be alike on all ranks."""
        tensors = self._to_send()
        return [(name, tuple(tensor.shape), str(tensor.dtype)) for name, tensor in tensors.items()]

    def broadcast(self, comm: Communicator) -> None:
        """Collective. Gives every rank what rank 0 does not take from the files."""
        first, *others = comm.all_gather_object(self.describe())
        for rank, theirs in enumerate(others, 1):
            if theirs != first:
                odd = min(set(first) ^ set(theirs), default=first[0] if first else theirs[0])
                raise ArgumentError(
                    f'the models of ranks 0 and {rank} differ at "{odd[0]}"; build the same one on '
                    "all ranks"
                )
        if comm.world_size > 1:
            _staging.broadcast(self._to_send().values(), comm)
        _staging.forget(weight.parameter for weight in self._registry.weights)
        for note in dict.fromkeys(self._notes) if comm.rank == 0 else ():
            warnings.warn(note, stacklevel=2)

    def loaded_names(self) -> list[str]:
        """Those from the files, and those that transformers' from_pretrained marks as loaded."""
        marked = (n for n, p in self._own.items() if getattr(p, "_is_hf_initialized", False))
        return [*self._from_files, *marked]

    def items(self) -> dict[str, _tables.Item]:
        return {**self._from_files, **{n: _tables.tensor_item(p) for n, p in self._own.items()}}


def _compute_buffers(model: nn.Module, path: str) -> bool:
    """Asks a transformers model for the buffers that no file holds, such as rotary frequencies.

    A buffer counts as computed if it comes out the same from two different fillings.
    """
    steps = path.split(".") if path else []
    lineage = [model.get_submodule(".".join(steps[:n])) for n in range(len(steps), -1, -1)]
    module = lineage[0]
    owner = next((m for m in lineage if hasattr(type(m), "_init_weights")), None)
    if owner is None or not all(p.is_meta for p in module.parameters()):
        return False
    buffers = dict(module._buffers)
    empty = {name: b for name, b in buffers.items() if b is not None and b.is_meta}
    results = []
    for filling in (0, 1):
        for name, buffer in buffers.items():
            if buffer is not None:
                blank = torch.full_like(buffer, filling, device="cpu")
                module._buffers[name] = blank if name in empty else buffer.clone()
        with torch.no_grad():
            owner._init_weights(module)
        results.append({name: module._buffers[name] for name in empty})
    computed = all(torch.equal(results[0][name], results[1][name]) for name in empty)
    module._buffers.update({**buffers, **results[0]} if computed else buffers)
    return computed and bool(empty)


def place_buffers(registry: ParameterRegistry, device: torch.device, dtype: torch.dtype) -> None:
    """Buffers keep their type, but for running statistics, which must have their weights'."""
    for tensor in registry.buffers(persistent_only=False).values():
        tensor.data = tensor.data.to(device)
    for module in registry.model.modules():
        if isinstance(module, nn.modules.batchnorm._NormBase) and module.affine:
            for statistic in (module.running_mean, module.running_var):
                if statistic is not None:
                    statistic.data = statistic.data.to(dtype)
