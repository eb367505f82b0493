"""The optimizer's and the scheduler's hyperparameters, as a script set them before any step.

A resume restores what training has changed since, but must not undo what the script now sets anew.
Comparing the script's initial values with the checkpoint's tells the two apart. A checkpoint keeps
them under the key "outset", and the schedule's scale under "pace".
"""

# ruff: noqa: ANN401

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR

from czero.errors import ConfigError
from czero.optimizer import ConfigScheduler, Group, Optimizer

InitialHyperparameters = dict[str, Any]

_POSITIONS = ("last_epoch", "last_batch_iteration")
# What follows from a scheduler's position, or is no part of its schedule.
_NO_SETTINGS = (*_POSITIONS, "_last_lr", "_step_count", "verbose")


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return type(value) in (bool, int, float, str, type(None))


def _initial_rate(group: Group) -> float:
    """A warmup changes "lr" before the first step."""
    return float(group["initial_lr" if "initial_lr" in group else "lr"])


def _settings_in(value: Any, path: str, owners: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Plain values by their paths, at any depth. `owners` has the ids of what holds `value`."""
    if id(value) in owners or isinstance(value, torch.optim.Optimizer):
        return
    owners = (*owners, id(value))
    if hasattr(value, "tolist"):
        yield from _settings_in(value.tolist(), path, owners)
    elif _is_plain(value):
        yield path, copy.deepcopy(value)
    elif isinstance(value, list | tuple):
        yield f"number of {path}", len(value)
        for index, item in enumerate(value):
            yield from _settings_in(item, f"{path}[{index}]", owners)
    elif isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        for key in (key for key in value if key not in _NO_SETTINGS):
            yield from _settings_in(value[key], f"{path}.{key}" if path else key, owners)
    elif isinstance(value, Mapping | set | frozenset):  # Such as MultiStepLR's milestones.
        items = value.items() if isinstance(value, Mapping) else value
        yield from _settings_in(sorted(items, key=repr), path, owners)
    else:
        yield path, getattr(value, "__qualname__", type(value).__qualname__)
        yield from _settings_in(getattr(value, "__dict__", {}), path, owners)


def describe_scheduler(scheduler: Any) -> dict[str, Any] | None:
    """The settings that load_state_dict() would replace. Call it before the first step."""
    if isinstance(scheduler, ConfigScheduler) or not hasattr(scheduler, "state_dict"):
        return None
    state = scheduler.state_dict()
    if isinstance(scheduler, LambdaLR):  # Only the attributes of callable objects are replaced.
        state = {"lr_lambdas": state.get("lr_lambdas")}
    if parts := getattr(scheduler, "_schedulers", None):  # Their states do not name their types.
        state = {"sequence": [type(part).__name__ for part in parts], **state}
    settings = dict(_settings_in(state, ""))
    if not isinstance(scheduler, LambdaLR) and hasattr(scheduler, "optimizer"):
        groups = scheduler.optimizer.param_groups
        settings["lr"] = [_initial_rate(group) for group in groups]
    return {"type": type(scheduler).__name__, **settings}


def describe(optimizer: Optimizer, scheduler: Any) -> InitialHyperparameters:
    groups = []
    for group in optimizer.group_settings():
        rate = _initial_rate(group)
        settings = {key: value for key, value in group.items() if _is_plain(value)}
        groups.append(settings | {"lr": rate, "initial_lr": rate})
    return {"groups": groups, "scheduler": describe_scheduler(scheduler)}


def check_same_scheduler(
    now: dict[str, Any] | None, saved: dict[str, Any] | None, remedy: str
) -> None:
    if now is None or saved is None:
        return
    for key, value in now.items():
        if saved.get(key, value) != value:
            raise ConfigError(
                f"the scheduler's {key} is {value}, but the checkpoint's state would make it "
                f"{saved[key]} again; resume with that, or {remedy}"
            )


def describe_schedule_scale(batch_rows: int | None, config: dict[str, Any]) -> dict[str, Any]:
    """The rows of a step, and the lengths that the config's schedule counts in steps."""
    params = (config.get("scheduler") or {}).get("params", {})
    return {"rows": batch_rows, "lengths": {k: v for k, v in params.items() if "step" in k}}


def _has_other_factors(scheduler: LambdaLR, state: dict[str, Any]) -> bool:
    """At the checkpoint's position."""
    groups = zip(scheduler.lr_lambdas, state["base_lrs"], state["_last_lr"], strict=False)
    return any(base * factor(state["last_epoch"]) != rate for factor, base, rate in groups)


def check_same_schedule_scale(now: dict[str, Any], scheduler: Any, state: dict[str, Any]) -> None:
    """If a schedule was rescaled for another batch, the checkpoint's step is elsewhere in it."""
    saved = state.get("pace", now)
    if None in (now["rows"], saved["rows"]) or now["rows"] == saved["rows"]:
        return
    if isinstance(scheduler, LambdaLR):
        is_rescaled = _has_other_factors(scheduler, state["scheduler"])
    else:
        is_rescaled = isinstance(scheduler, ConfigScheduler) and now["lengths"] != saved["lengths"]
    if is_rescaled:
        raise ConfigError(
            f"a step took {saved['rows']} rows and now takes {now['rows']}, and the schedule has "
            "other lengths, so it would jump to another share of the run; keep train_batch_size "
            "by changing gradient_accumulation_steps, or keep the schedule's lengths"
        )


def restore_groups(groups: list[Group], now: InitialHyperparameters, state: dict[str, Any]) -> None:
    """From a checkpoint's state, but for the hyperparameters that the script has changed."""
    if len(state.get("groups", ())) != len(groups):
        return
    saved = state.get("outset", now)["groups"]
    for group, new, old, last in zip(groups, now["groups"], saved, state["groups"], strict=True):
        group.update({key: value for key, value in last.items() if new.get(key) == old.get(key)})


def fits_scheduler(scheduler: Any, state: Any) -> bool:
    """load_state_dict() would take any keys, and leave the scheduler at its start."""
    if not isinstance(state, dict) or not hasattr(scheduler, "state_dict"):
        return False
    return all(key in state for key in _POSITIONS if key in scheduler.state_dict())


def restore_scheduler(scheduler: Any, groups: list[Group], saved: dict[str, Any]) -> None:
    """A LambdaLR takes only its position, since its rates and its length may be new."""
    state = dict(saved)
    # DeepSpeed drops empty groups, and with them the last of these lists' entries.
    for key in ("base_lrs", "_last_lr", "lr_lambdas"):
        if state.get(key):
            state[key] = [*state[key], *state[key][-1:] * (len(groups) - len(state[key]))]
    if isinstance(scheduler, LambdaLR):
        position, bases = state["last_epoch"], scheduler.base_lrs
        state.setdefault("lr_lambdas", [None] * len(groups))
        scheduler.load_state_dict(state | {"base_lrs": bases})
        for group, base, factor in zip(groups, bases, scheduler.lr_lambdas, strict=True):
            group["initial_lr"], group["lr"] = base, base * factor(position)
        scheduler._last_lr = [group["lr"] for group in groups]
    else:
        scheduler.load_state_dict(state)


def restore_rates(groups: list[Group], scheduler_state: dict[str, Any]) -> None:
    """For a checkpoint that has the groups' rates only in its scheduler, as DeepSpeed's."""
    rates = scheduler_state.get("_last_lr") or ()
    for index, group in enumerate(groups if rates else ()):
        group["lr"] = rates[min(index, len(rates) - 1)]
