"""The engine's part of the Trainer's checkpoint-N folders, which are laid out as DeepSpeed's."""

# ruff: noqa: ANN401

import contextlib
from pathlib import Path
from typing import Any

import torch
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_callback import TrainerState

from czero._checkpointing import _hyperparameters
from czero._checkpointing._base_model import adapters_of
from czero._checkpointing._saving import Checkpoint
from czero.engine import Engine
from czero.errors import NotFoundError, UnsupportedError
from czero.hf._run_plan import RunPlan
from czero.optimizer import ConfigScheduler


def save(
    engine: Engine, scheduler: Any, folder: Path, plan: RunPlan, scheduler_settings: Any
) -> None:
    """`scheduler_settings` describes the scheduler as it began."""
    engine.save_checkpoint(
        folder, client_state={"course": plan._asdict(), "scheduler": scheduler_settings}
    )
    if engine.global_rank == 0:
        torch.save(scheduler.state_dict(), folder / SCHEDULER_NAME)


def has_tag(folder: Path) -> bool:
    return (folder / "latest").exists() or any(folder.glob("global_step*"))


def check_resumable(folder: Path) -> None:
    if has_tag(folder):
        return
    remedy = "to train on with new moments, load its model with from_pretrained, and do not resume"
    if (folder / OPTIMIZER_NAME).exists():
        raise UnsupportedError(
            f"{folder} is from a Trainer without ZeRO, and czero cannot read the moments in its "
            f"{OPTIMIZER_NAME}; {remedy}"
        )
    if not (folder / TRAINER_STATE_NAME).exists():
        raise NotFoundError(f"{folder} is not a checkpoint-N folder of the Trainer; give one")
    raise NotFoundError(f"{folder} has only weights, as with save_only_model; {remedy}")


def read_plan(folder: Path) -> RunPlan | None:
    """None if czero's Trainer did not note one."""
    with contextlib.ExitStack() as stack:
        plan = Checkpoint(folder, None, stack).state().get("client_state", {}).get("course")
    return RunPlan(**plan) if plan else None


def find_best(folder: Path) -> str | None:
    """The best checkpoint up to that of `folder`. The run may have been moved since."""
    noted = TrainerState.load_from_json(folder / TRAINER_STATE_NAME).best_model_checkpoint
    if noted is None:
        return None
    for place in (folder.parent / Path(noted).name, Path(noted)):
        if place.is_dir():
            return str(place)
    raise NotFoundError(
        f"the run's best checkpoint, {noted}, is gone, so load_best_model_at_end could end on a "
        f"worse model; put it beside {folder}, or resume without that argument"
    )


def load_tag(engine: Engine, folder: Path, weights_only: bool = False) -> dict[str, Any]:
    """Returns its client_state."""
    # DeepSpeed's tags leave out a PEFT model's base.
    is_whole = not adapters_of(engine.module) or any(folder.glob("*/manifest.json"))
    _, client_state = engine.load_checkpoint(
        folder, load_module_strict=is_whole, load_module_only=weights_only
    )
    if client_state is None:
        raise NotFoundError(f"{folder} has no `latest` that names its tag; use an earlier folder")
    return client_state


def resume(engine: Engine, scheduler: Any, folder: Path, scheduler_settings: Any) -> None:
    saved_settings = load_tag(engine, folder).get("scheduler")
    if isinstance(scheduler, ConfigScheduler):
        scheduler.step()
        return
    _hyperparameters.check_same_scheduler(
        scheduler_settings, saved_settings, "start a new run from that folder's model"
    )
    _resume_scheduler(engine, scheduler, folder / SCHEDULER_NAME)


def _resume_scheduler(engine: Engine, scheduler: Any, file: Path) -> None:
    state = torch.load(file, weights_only=True) if file.exists() else None
    if not state:
        raise NotFoundError(
            f"{file} is missing or empty, so the run followed its config's `scheduler` block; "
            "resume with that block"
        )
    _hyperparameters.restore_rates(engine.optimizer.param_groups, state)
    _hyperparameters.restore_scheduler(scheduler, engine.optimizer.param_groups, state)
