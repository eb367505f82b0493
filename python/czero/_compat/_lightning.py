"""What Lightning's convert_zero_checkpoint_to_fp32_state_dict() gives to torch.load().

It expects the paths of two of DeepSpeed's files. czero's tags have neither, so these are files in
memory, with the entries that it reads.
"""

import contextlib
import io
from pathlib import Path

import torch

from czero._checkpointing._saving import Checkpoint, PathLike


def _in_memory(content: object) -> io.BytesIO:
    file = io.BytesIO()
    torch.save(content, file)
    file.seek(0)
    return file


def get_optim_files(checkpoint_dir: PathLike) -> list[io.BytesIO]:
    """The stage is only passed on to get_model_state_file(), which needs none."""
    return [_in_memory({"optimizer_state_dict": {"zero_stage": None}})]


def get_model_state_file(checkpoint_dir: PathLike, zero_stage: int | None) -> io.BytesIO:
    """Holds the tag's client_state."""
    tag = Path(checkpoint_dir)
    with contextlib.ExitStack() as stack:
        return _in_memory(Checkpoint(tag.parent, tag.name, stack).state().get("client_state", {}))
