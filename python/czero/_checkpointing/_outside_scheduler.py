"""Resuming with a scheduler that the caller moves, as accelerate and the Trainer do.

The caller loads that scheduler's state, which does not reach the groups before its next step. So
the first update takes its rates from the checkpoint, whatever rate the script now starts with.
"""

import warnings
from pathlib import Path
from typing import Any

from czero._checkpointing._deepspeed_state import _load
from czero.optimizer import Group

# In its stages, DeepSpeed nests the state of PyTorch's optimizer under some of these keys.
_WRAPPERS = ("optimizer", "optimizer_state_dict", "base_optimizer_state")
_FILES = ("*zero_pp_rank_0_mp_rank_00_optim_states.pt", "mp_rank_00_model_states.pt")


def _find_groups(saved: object) -> list[Group]:
    if not isinstance(saved, dict):
        return []
    inner = (_find_groups(saved.get(key)) for key in _WRAPPERS)
    return saved.get("param_groups") or next(filter(None, inner), [])


def _deepspeeds_groups(tag: Path) -> list[Group]:
    files = (file for pattern in _FILES for file in tag.glob(pattern))
    return next(filter(None, (_find_groups(_load(file)) for file in files)), [])


def restore_rates(groups: list[Group], state: dict[str, Any], tag: Path) -> None:
    """Does nothing if no scheduler has marked the groups."""
    if not all("initial_lr" in group for group in groups):
        return
    saved = state.get("groups") or _deepspeeds_groups(tag)
    if len(saved) != len(groups):  # DeepSpeed drops the empty ones.
        groups = [group for group in groups if group["params"]]
    if len(saved) != len(groups):
        warnings.warn(
            f"{tag} has the rates of {len(saved)} groups, and the optimizer has {len(groups)}, so "
            "the next update has the schedule's first rate; set each group's lr after loading",
            stacklevel=4,
        )
        return
    for group, last in zip(groups, saved, strict=True):
        if "initial_lr" in last:
            group["lr"] = last["lr"]
