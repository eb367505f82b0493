"""DeepSpeed's activation checkpointing, done by PyTorch's."""

# ruff: noqa: ANN401

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.utils.checkpoint

from czero._config import Source
from czero._config_blocks import read_block
from czero.errors import UnsupportedError


@dataclass
class _Options:
    is_configured: bool = False
    keeps_inputs_in_ram: bool = False


_options = _Options()


def configure(
    mpu_: None,
    deepspeed_config: Source | None = None,
    partition_activations: bool | None = None,
    contiguous_checkpointing: bool | None = None,
    num_checkpoints: int | None = None,
    checkpoint_in_cpu: bool | None = None,
    synchronize: bool | None = None,
    profile: bool | None = None,
) -> None:
    """Only `checkpoint_in_cpu`, or the config's `cpu_checkpointing`, has an effect.

    Partitioning is over model-parallel ranks, of which there is one.
    """
    if mpu_ is not None:
        raise UnsupportedError("czero is data-parallel only; pass None for mpu_")
    if checkpoint_in_cpu is None and deepspeed_config is not None:
        block = read_block(deepspeed_config, "activation_checkpointing")
        checkpoint_in_cpu = block.get("cpu_checkpointing")
    _options.is_configured = True
    _options.keeps_inputs_in_ram = bool(checkpoint_in_cpu)


def is_configured() -> bool:
    return _options.is_configured


def reset() -> None:
    """Has nothing to free: no buffer outlives its graph."""


def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls the function without keeping its activations, and again in the backward pass."""
    bound = functools.partial(function, **kwargs)  # PyTorch would take some keywords as its own.
    saving = torch.autograd.graph.save_on_cpu if _options.keeps_inputs_in_ram else None
    with saving() if saving else contextlib.nullcontext():
        return torch.utils.checkpoint.checkpoint(bound, *args, use_reentrant=False)


non_reentrant_checkpoint = checkpoint
