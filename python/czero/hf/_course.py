"""What a run of the Trainer sets out to do, and whether a resume can still mean that.

The Trainer finds its place in the data from the count of steps alone. With another batch or other
rows it would skip or repeat some without a word, or make no step at all.
"""

# ruff: noqa: ANN401

import math
import random
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from czero.errors import ConfigError

_N_SAMPLED_ROWS = 256


class Course(NamedTuple):
    n_steps: int
    steps_per_epoch: int
    batch_rows: int  # Over all ranks and micro-batches.
    n_rows: int | None
    rows_checksum: int | None
    data_seed: int
    learning_rate: float


def _values(row: Any) -> Any:
    """Equal for equal rows, whatever holds them."""
    if isinstance(row, Mapping):
        return [(str(key), _values(row[key])) for key in sorted(row, key=str)]
    if hasattr(row, "tolist"):
        return row.tolist()
    if isinstance(row, list | tuple):
        return [_values(value) for value in row]
    return row if isinstance(row, str | bytes | int | float | None) else type(row).__name__


def _checksum(rows: Any, seed: int) -> int:
    """Of evenly spaced rows. It leaves the random generators as they were."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    checksum = 0
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            for index in range(0, len(rows), math.ceil(len(rows) / _N_SAMPLED_ROWS) or 1):
                checksum = zlib.crc32(repr(_values(rows[index])).encode(), checksum)
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
    return checksum


def describe_rows(rows: Any) -> tuple[int | None, int | None]:
    """Their number and checksum, as far as they can be known. Rows drawn at random have none."""
    if not hasattr(rows, "__len__"):
        return None, None
    if isinstance(rows, torch.utils.data.IterableDataset):
        return len(rows), None
    try:
        first, second = _checksum(rows, 0), _checksum(rows, 1)
    except (TypeError, LookupError, NotImplementedError):  # They go by a sampler's own keys.
        return len(rows), None
    return len(rows), first if first == second else None


def _change_of_data(now: Course, saved: Course, step: int) -> str | None:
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


def _infer_change(now: Course, state: Any) -> str | None:
    """For a folder that has only the Trainer's own state, as one from DeepSpeed."""
    if now.n_rows is None or abs(state.epoch * now.steps_per_epoch - state.global_step) < 1:
        return None
    return (
        f"those steps were {state.epoch:.3g} epochs, but an epoch now has {now.steps_per_epoch}; "
        "give the same data, and the same rows a step"
    )


def check_resume(now: Course, saved: Course | None, state: Any, args: Any, folder: str) -> None:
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
    has_new_rate = saved is not None and saved.learning_rate != now.learning_rate
    if step > now.n_steps or (step == now.n_steps and (change or has_new_rate)):
        raise ConfigError(
            f"{folder} has made {step} steps, and this run is to end after {now.n_steps}, so none "
            "would follow its settings; raise num_train_epochs or max_steps, or start a new run "
            "from that folder's model"
        )
