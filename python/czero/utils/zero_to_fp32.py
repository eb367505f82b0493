"""DeepSpeed's functions for consolidating a checkpoint, for its checkpoints and czero's."""

import os
import subprocess
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeVar, overload

from czero import errors
from czero._ffi import _c, _load
from czero._remedies import in_pythons_terms
from czero.reader import Checkpoint, StrPath, Target, TensorInfo

if TYPE_CHECKING:
    import torch

Model = TypeVar("Model", bound="torch.nn.Module")
Tag = str | int | None


def _empty(info: TensorInfo) -> "torch.Tensor":
    import torch

    return torch.empty(info.shape, dtype=getattr(torch, info.full_dtype), device="cpu")


class LazyTensor:
    """A tensor that stays in its files until contiguous() reads it."""

    def __init__(self, checkpoint: Checkpoint, info: TensorInfo) -> None:
        import torch

        self._checkpoint = checkpoint
        self._info = info
        self.shape = torch.Size(info.shape)
        self.dtype: torch.dtype = getattr(torch, info.full_dtype)

    def contiguous(self) -> "torch.Tensor":
        tensor = _empty(self._info)
        target = Target(tensor.data_ptr(), self._info.full_dtype)
        self._checkpoint._read_one(self._info.name, target)
        return tensor


@overload
def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: StrPath,
    tag: Tag = ...,
    exclude_frozen_parameters: bool = ...,
    lazy_mode: Literal[False] = ...,
    *,
    base: StrPath | None = ...,
    allow_missing: bool = ...,
) -> "dict[str, torch.Tensor]": ...
@overload
def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: StrPath,
    tag: Tag = ...,
    exclude_frozen_parameters: bool = ...,
    lazy_mode: bool = ...,
    *,
    base: StrPath | None = ...,
    allow_missing: bool = ...,
) -> "dict[str, torch.Tensor] | dict[str, LazyTensor]": ...
def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: StrPath,
    tag: Tag = None,
    exclude_frozen_parameters: bool = False,
    lazy_mode: bool = False,
    *,
    base: StrPath | None = None,
    allow_missing: bool = False,
) -> "dict[str, torch.Tensor] | dict[str, LazyTensor]":
    """The model's state dict on the CPU. Tied names share a tensor, and integers stay integers.

    czero.Checkpoint explains the arguments, and gives the same without PyTorch.
    """
    checkpoint = Checkpoint(
        checkpoint_dir,
        tag,
        base=base,
        exclude_frozen_parameters=exclude_frozen_parameters,
        allow_missing=allow_missing,
    )
    first_names = {name: info.tied_to or name for name, info in checkpoint.tensors.items()}
    firsts = [info for info in checkpoint.tensors.values() if info.tied_to is None]
    if lazy_mode:
        lazy = {info.name: LazyTensor(checkpoint, info) for info in firsts}
        return {name: lazy[first] for name, first in first_names.items()}
    with checkpoint:
        tensors = {info.name: _empty(info) for info in firsts}
        checkpoint._read({i.name: Target(tensors[i.name].data_ptr(), i.full_dtype) for i in firsts})
    return {name: tensors[first] for name, first in first_names.items()}


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def load_state_dict_from_zero_checkpoint(
    model: Model, checkpoint_dir: StrPath, tag: Tag = None, *, base: StrPath | None = None
) -> Model:
    """Moves the model to the CPU and gives it the checkpoint's weights.

    What the checkpoint lacks stays as it is, with a warning.
    """
    state = get_fp32_state_dict_from_zero_checkpoint(
        checkpoint_dir, tag, base=base, allow_missing=True
    )
    if any(parameter.is_meta for parameter in model.parameters()):
        raise errors.ArgumentError(
            "the model is on the meta device, so it cannot take values; call "
            'model.to_empty(device="cpu") first'
        )
    own = model.state_dict().keys()
    homeless, unfilled = sorted(state.keys() - own), sorted(own - state.keys())
    if len(homeless) == len(state):
        raise errors.ArgumentError(
            f"the model has none of the names in {checkpoint_dir}, which are {_some(list(state))}; "
            "give the module that was trained, with any wrapper that it had"
        )
    if homeless and unfilled:
        raise errors.ArgumentError(
            f"the model has no {_some(homeless)}, and would keep its own {_some(unfilled)}; give "
            "the model that was trained, or choose among the names that "
            "get_fp32_state_dict_from_zero_checkpoint() gives"
        )
    result = model.cpu().load_state_dict(state, strict=False)
    if result.missing_keys:
        warnings.warn(f"not loaded, so as they were: {_some(result.missing_keys)}", stacklevel=2)
    if result.unexpected_keys:
        warnings.warn(f"the model has no {_some(result.unexpected_keys)}", stacklevel=2)
    return model


def _kind_of_failure(checkpoint_dir: StrPath, tag: str | None) -> type[errors.Error]:
    """The program's exit status does not tell the kinds apart, but opening the checkpoint may."""
    try:
        ckpt = _c.create(_c.lib.cz_ckpt_open, _c.encode(checkpoint_dir), _c.encode(tag))
    except errors.Error as error:
        return type(error)
    _c.lib.cz_ckpt_close(ckpt)
    return errors.Error


def convert_zero_checkpoint_to_fp32_state_dict(
    checkpoint_dir: StrPath,
    output_dir: StrPath,
    max_shard_size: str | int | None = "5GB",
    safe_serialization: bool = False,
    tag: Tag = None,
    exclude_frozen_parameters: bool = False,
    *,
    base: StrPath | None = None,
    allow_missing: bool = False,
    allow_mismatch: bool = False,
    strip_prefix: str | None = None,
    merge_lora: bool = False,
) -> None:
    """Runs the zero_to_fp32 program, which needs little memory and no PyTorch.

    The keywords are the program's flags. It prints the program's summary, which says which step
    was taken, and which was the best.
    """
    program = _load.program_path("zero_to_fp32")
    if fault := _load.find_fault(program):
        raise errors.NotFoundError(fault)
    tag = None if tag is None else str(tag)
    if not os.fspath(output_dir):
        raise errors.ArgumentError('output_dir is empty; give a folder, such as "."')

    flags = {
        "tag": tag,
        "base": None if base is None else os.fspath(base),
        "max_shard_size": 1 << 52 if max_shard_size is None else max_shard_size,
        "safe_serialization": bool(safe_serialization),
        "exclude_frozen_parameters": bool(exclude_frozen_parameters),
        "allow_missing": bool(allow_missing),
        "allow_mismatch": bool(allow_mismatch),
        "strip_prefix": strip_prefix,
        "merge_lora": bool(merge_lora),
    }
    paths = [program, Path(checkpoint_dir).absolute(), Path(output_dir).absolute()]
    options = [f"--{name}={value}" for name, value in flags.items() if value is not None]
    run = subprocess.run([*paths, *options], capture_output=True, check=False)

    notes, _, failure = in_pythons_terms(os.fsdecode(run.stderr)).partition("zero_to_fp32: error: ")
    for line in notes.splitlines():
        if line.startswith(label := "zero_to_fp32: warning: "):
            warnings.warn(line.removeprefix(label), stacklevel=2)
    if run.returncode != 0:
        kind = _kind_of_failure(checkpoint_dir, tag)
        raise kind(failure.strip() or f"{program} ended with status {run.returncode}")
    print(in_pythons_terms(os.fsdecode(run.stdout)), end="")
