"""zero_train beside the Trainer: its arguments, and its files for TensorBoard."""

import dataclasses
import json
import subprocess
from pathlib import Path

import pytest
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from czero._ffi._load import program_path

DEMO = Path(__file__).parents[3] / "tools/demo"


def zero_train(*words):
    command = [program_path("zero_train"), *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_every_training_argument_is_known():
    fields = dataclasses.fields(transformers.TrainingArguments)
    names = [field.name for field in fields if field.init and not field.name.startswith("_")]
    assert len(names) > 100
    assert "unknown flag" in zero_train("--no_such_argument").stderr
    assert [name for name in names if "unknown flag" in zero_train(f"--{name}").stderr] == []


def test_tensorboard_shows_each_step_once_after_a_resume(tmp_path):
    words = [
        *("--config_name", DEMO / "small-model", "--train_file", DEMO / "train.txt"),
        *("--validation_file", DEMO / "validation.txt", "--max_eval_samples", 2),
        *("--max_seq_length", 16, "--max_steps", 4, "--logging_steps", 1, "--save_steps", 2),
        *("--report_to", "wandb", "tensorboard", "--output_dir", tmp_path),
    ]
    assert zero_train(*words).returncode == 0
    resume = ("--resume_from_checkpoint", tmp_path / "global_step2", "--learning_rate", 0.1)
    assert zero_train(*words, *resume).returncode == 0

    events = EventAccumulator(str(tmp_path / "runs")).Reload()
    for name, tag, key in [
        ("metrics.jsonl", "train/loss", "loss"),
        ("metrics.jsonl", "train/learning_rate", "learning_rate"),
        ("eval_metrics.jsonl", "eval/loss", "eval_loss"),
    ]:
        lines = [json.loads(line) for line in (tmp_path / name).read_text().splitlines()]
        shown = [(event.step, event.value) for event in events.Scalars(tag)]
        assert shown == [(line["step"], pytest.approx(line[key])) for line in lines]
