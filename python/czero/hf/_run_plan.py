"""The steps and data that a run of the Trainer plans, and whether a resume still fits them.

The Trainer finds its place in the data from the count of steps alone. With another batch or other
rows it would skip or repeat some without a word, or make no step at all.
"""

# ruff: noqa: ANN401

import hashlib
import json
from typing import Any, NamedTuple

from czero.errors import ConfigError
from czero.hf import _fingerprint
from czero.hf._fill import make_config

_TRAINING_ARGUMENTS = (
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
    "label_smoothing_factor",
    "lr_scheduler_kwargs",
    "lr_scheduler_type",
    "max_grad_norm",
    "neftune_noise_alpha",
    "warmup_steps",
    "weight_decay",
)


class RunPlan(NamedTuple):
    n_steps: int
    steps_per_epoch: int
    batch_rows: int  # Over all ranks and micro-batches.
    n_rows: int | None
    rows_checksum: int | None
    data_seed: int
    learning_rate: float
    request: str | None = None  # See describe_request().


def describe_rows(rows: Any) -> tuple[int | None, int | None]:
    """Their number and checksum, as far as they can be known."""
    return len(rows) if hasattr(rows, "__len__") else None, _fingerprint.checksum(rows)


def describe_request(trainer: Any) -> str | None:
    """Equal only for the same rows and settings. Call it before the Trainer makes its optimizer.

    None if nothing proves that, as with a stream, or the script's own optimizer or scheduler.
    """
    rows = _fingerprint.identity(trainer.train_dataset)
    if rows is None or trainer.optimizer or trainer.lr_scheduler:
        return None
    settings = {name: getattr(trainer.args, name, None) for name in _TRAINING_ARGUMENTS}
    config = make_config(trainer.args, n_steps=None)
    settings["deepspeed"] = [config.get(block) for block in ("optimizer", "scheduler")]
    trained = [name for name, p in trainer.model.named_parameters() if p.requires_grad]
    request = [rows, settings, trained, trainer.optimizer_cls_and_kwargs]
    return hashlib.sha256(json.dumps(request, sort_keys=True, default=repr).encode()).hexdigest()


def _change_of_data(now: RunPlan, saved: RunPlan, step: int) -> str | None:
    if now.batch_rows != saved.batch_rows:
        return (
            f"a step took {saved.batch_rows} rows, and now takes {now.batch_rows}; change "
            "gradient_accumulation_steps or per_device_train_batch_size to keep the product"
        )
    if now.n_rows != saved.n_rows:
        return f"the data had {saved.n_rows} rows, and now has {now.n_rows}; give the same data"
    if None not in (now.rows_checksum, saved.rows_checksum) and (
        now.rows_checksum != saved.rows_checksum
    ):
        return "the data has other rows than it had; give the same data"
    if now.data_seed != saved.data_seed and step % saved.steps_per_epoch:
        return f"the epoch was shuffled with the seed {saved.data_seed}; give that seed"
    return None


def _infer_change(now: RunPlan, state: Any) -> str | None:
    """For a folder that has only the Trainer's own state, as one from DeepSpeed."""
    if now.n_rows is None or abs(state.epoch * now.steps_per_epoch - state.global_step) < 1:
        return None
    return (
        f"those steps were {state.epoch:.3g} epochs, but an epoch now has {now.steps_per_epoch}; "
        "give the same data, and the same rows a step"
    )


def _is_repeat(now: RunPlan, saved: RunPlan | None) -> bool:
    if saved is None or now.request is None:
        return False
    return (now.request, now.learning_rate) == (saved.request, saved.learning_rate)


def check_resume(now: RunPlan, saved: RunPlan | None, state: Any, args: Any, folder: str) -> None:
    """`state` is the checkpoint's TrainerState."""
    step = state.global_step
    change = _change_of_data(now, saved, step) if saved else _infer_change(now, state)
    has_same_epochs = saved is not None and saved.steps_per_epoch == now.steps_per_epoch
    needs_no_place = args.ignore_data_skip and (args.max_steps > 0 or has_same_epochs)
    if change and not needs_no_place:
        raise ConfigError(
            f"cannot resume {folder} after step {step}: {change}. Or set ignore_data_skip and "
            "max_steps to go on regardless, or start a new run from that folder's model"
        )
    if step > now.n_steps or (step == now.n_steps and (change or not _is_repeat(now, saved))):
        raise ConfigError(
            f"{folder} has made {step} steps, and this run is to end after {now.n_steps}, so none "
            "would follow its data and settings, which are not known to be the same; raise "
            "num_train_epochs or max_steps, or load that folder's model and do not resume"
        )
