"""`deepspeed.comm`'s way to connect the ranks, through which accelerate also learns of them."""

import sys
from typing import Any

import torch.distributed as dist

from czero import distributed


def _report_cpu_ranks() -> None:
    """accelerate connects the ranks while it sets up its state.

    Without an accelerator it then takes each rank for the only one, unless the state names a back
    end. All ranks would train on the same rows, and write the same files.
    """
    module = sys.modules.get("accelerate.state")
    if module is None or not dist.is_initialized():
        return
    state = module.PartialState._shared_state
    is_being_set_up = "backend" in state and "num_processes" not in state
    if is_being_set_up and state["backend"] is None:
        state["backend"] = "gloo"


def is_initialized() -> bool:
    _report_cpu_ranks()
    return bool(dist.is_initialized())


def init_distributed(*arguments: Any, **named: Any) -> None:  # noqa: ANN401
    """Takes the arguments of czero.init_distributed."""
    distributed.init_distributed(*arguments, **named)
    _report_cpu_ranks()
