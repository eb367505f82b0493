"""Writes cases.jsonl from the schedulers of DeepSpeed and transformers."""

import json
from pathlib import Path
from typing import Any, Protocol

import torch
from deepspeed.runtime import lr_schedules
from transformers import get_scheduler

PEAK_RATE = 0.01
N_UPDATES = 24
RUN = {"warmup_num_steps": 4, "total_num_steps": 19}
CYCLE = {"cycle_min_lr": 0.001, "cycle_max_lr": 0.02, "cycle_first_step_size": 7}
DECAY = {**RUN, "warmup_max_lr": 0.001}
RANGE = {"lr_range_test_min_lr": 0.001}
CASES: list[tuple[str, dict[str, Any]]] = [
    ("WarmupLR", {"warmup_num_steps": 5, "warmup_min_lr": [0, 0.001], "warmup_max_lr": [0.1, 0.2]}),
    ("WarmupDecayLR", {**DECAY, "warmup_type": "linear", "warmup_min_lr": [0.0002, 0.0001]}),
    ("WarmupCosineLR", {**RUN, "warmup_min_ratio": 0.1}),
    ("OneCycle", CYCLE),
    ("OneCycle", {**CYCLE, "cycle_first_stair_count": 3, "cycle_max_lr": [0.02, 0.05]}),
    ("OneCycle", {**CYCLE, "cycle_second_step_size": 0, "cycle_momentum": False}),
    ("OneCycle", {**CYCLE, "cycle_second_step_size": 9, "cycle_second_stair_count": 4}),
    ("OneCycle", {**CYCLE, "decay_step_size": 3, "decay_lr_rate": 0.5, "decay_mom_rate": 0.01}),
    ("OneCycle", {**CYCLE, "cycle_min_mom": [0.6, 0.6], "cycle_max_mom": 0.95, "decay_lr_rate": 1}),
    ("LRRangeTest", RANGE),
    ("LRRangeTest", {"lr_range_test_min_lr": [0.1, 0.2], "lr_range_test_step_rate": 5}),
    ("LRRangeTest", {**RANGE, "lr_range_test_step_size": 5, "lr_range_test_staircase": True}),
    ("linear", RUN),
    ("cosine", {**RUN, "num_cycles": 1.5}),
    ("cosine_with_restarts", RUN),
    ("cosine_with_restarts", {**RUN, "num_cycles": 3}),
    ("cosine_with_min_lr", {**RUN, "min_lr": 0.002}),
    ("cosine_with_min_lr", {**RUN, "min_lr_rate": 0.1, "num_cycles": 1}),
    ("cosine_warmup_with_min_lr", {**RUN, "min_lr": 0.002}),
    ("cosine_warmup_with_min_lr", {**RUN, "min_lr_rate": 0.1, "warmup_lr_rate": 0.6}),
    ("polynomial", RUN),
    ("polynomial", {**RUN, "lr_end": 0.001, "power": 2.5}),
    ("inverse_sqrt", RUN),
    ("inverse_sqrt", {**RUN, "warmup_num_steps": 0}),
    ("inverse_sqrt", {**RUN, "timescale": 2}),
    ("warmup_stable_decay", {**RUN, "num_decay_steps": 6}),
    ("warmup_stable_decay", {**RUN, "num_decay_steps": 17, "warmup_type": "1-sqrt"}),
    ("warmup_stable_decay", {**RUN, "num_decay_steps": 6, "decay_type": "1-sqrt"}),
    ("warmup_stable_decay", {**RUN, "num_decay_steps": 5, "num_stable_steps": 2, "num_cycles": 1}),
    (
        "warmup_stable_decay",
        {
            **RUN,
            "num_decay_steps": 8,
            "warmup_type": "cosine",
            "decay_type": "linear",
            "min_lr_ratio": 0.2,
        },
    ),
]


class Scheduler(Protocol):
    def step(self) -> None: ...


def make_scheduler(name: str, params: dict[str, Any], optimizer: torch.optim.AdamW) -> Scheduler:
    scheduler: Scheduler
    if name[0].isupper():
        scheduler = getattr(lr_schedules, name)(optimizer, **params)
    else:
        keywords = {key: value for key, value in params.items() if key not in RUN}
        warmup, total = params["warmup_num_steps"], params["total_num_steps"]
        scheduler = get_scheduler(name, optimizer, warmup, total, keywords)
    return scheduler


def record(name: str, params: dict[str, Any], n_updates: int) -> str:
    """Each update is [group 0's rate, group 1's rate, beta1, beta2]."""
    groups = [{"params": [torch.nn.Parameter(torch.zeros(1))]} for _ in range(2)]
    optimizer = torch.optim.AdamW(groups, lr=PEAK_RATE)
    scheduler = make_scheduler(name, params, optimizer)
    updates = []
    for _ in range(n_updates):
        first, second = optimizer.param_groups
        numbers = (first["lr"], second["lr"], *first["betas"])
        updates.append([float(f"{number:.14g}") for number in numbers])
        optimizer.step()
        scheduler.step()
    config = {
        "optimizer": {"params": {"lr": PEAK_RATE}},
        "scheduler": {"type": name, "params": params},
    }
    return json.dumps({"config": config, "updates": updates}, separators=(",", ":")) + "\n"


if __name__ == "__main__":
    lines = [record(name, params, N_UPDATES) for name, params in CASES]
    Path(__file__).with_name("cases.jsonl").write_text("".join(lines))
