"""The values with which a model starts: rank 0's, or those of its files."""

import contextlib
import os
import warnings
from collections.abc import Iterable, Iterator
from ctypes import c_void_p

import torch
from torch import nn

from czero import _staging
from czero._ffi import _c, _tables
from czero._ffi._c import lib
from czero._ffi._communicator import Communicator
from czero._registry import ParameterRegistry
from czero.errors import ArgumentError, FormatError

Files = str | os.PathLike[str]

_PEFT_PREFIX = "base_model.model."


def _spellings(model: nn.Module, name: str) -> Iterator[str]:
    """What files may call a tensor: PEFT and transformers' heads both lengthen names."""
    yield name
    name = name.removeprefix(_PEFT_PREFIX).replace(".base_layer.", ".")
    name = name.replace(".original_module.", ".")
    yield name
    if prefix := getattr(model, "base_model_prefix", ""):
        yield name.removeprefix(f"{prefix}.")
        yield f"{prefix}.{name}"


class InitialWeights:
    def __init__(
        self, registry: ParameterRegistry, files: Files | None, stack: contextlib.ExitStack
    ) -> None:
        self._registry = registry
        self._files = files
        self._table: c_void_p | None = None
        if files is not None:
            self._table = _c.create(lib.cz_table_open, _c.encode(files))
            stack.callback(lib.cz_table_close, self._table)
        self._from_files = {
            weight.name: item
            for weight in registry.weights
            if (item := self._look_up(weight.names, weight.shape))
        }
        self._own = {
            w.name: w.parameter for w in registry.weights if w.name not in self._from_files
        }
        if files is not None and not self._from_files:
            raise FormatError(f"{files} has none of the model's tensors; use this model's weights")
        for name, parameter in self._own.items():
            if parameter.is_meta:
                raise self._no_values(name)
        self._fill_buffers()

    def _no_values(self, name: str) -> Exception:
        if self._files is None:
            return ArgumentError(
                f'"{name}" is on the meta device; give initialize the model\'s files as `weights`'
            )
        return FormatError(
            f'"{name}" is on the meta device, and {self._files} does not have it; give it values '
            "before initialize"
        )

    def _look_up(self, names: Iterable[str], shape: torch.Size) -> _tables.Item | None:
        if self._table is None:
            return None
        for spelling in (s for name in names for s in _spellings(self._registry.model, name)):
            if entry := _tables.find(self._table, spelling):
                item = _tables.entry_item(self._table, entry)
                if item.shape != shape:
                    raise FormatError(
                        f'{self._files} holds "{spelling}" in the shape {item.shape}, but the '
                        f"model needs {tuple(shape)}; use this model's weights"
                    )
                return item
        return None

    def _fill_buffers(self) -> None:
        model = self._registry.model
        persistent = self._registry.buffers()
        for name, tensor in self._registry.buffers(persistent_only=False).items():
            path, _, attribute = name.rpartition(".")
            module = model.get_submodule(path)
            item = self._look_up([name], tensor.shape) if name in persistent else None
            if item and tensor.is_meta:
                values = _tables.read(item).to(tensor.dtype)
                is_parameter = isinstance(tensor, nn.Parameter)
                setattr(module, attribute, nn.Parameter(values, False) if is_parameter else values)
            elif item:
                tensor.detach().copy_(_tables.read(item))
            elif getattr(module, attribute).is_meta and not _compute_buffers(model, path):
                raise self._no_values(name)

    def describe(self) -> list[tuple[str, tuple[int, ...], str]]:
        """What broadcast() sends, which must be alike on all ranks."""
        tensors = {**self._own, **self._registry.buffers()}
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
        _staging.broadcast([*self._own.values(), *self._registry.buffers().values()], comm)
        if self._files is not None and self._own and comm.rank == 0:
            warnings.warn(
                f"{self._files} lacks {len(self._own)} of the model's parameters, such as "
                f'"{next(iter(self._own))}"; they keep their values',
                stacklevel=2,
            )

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
