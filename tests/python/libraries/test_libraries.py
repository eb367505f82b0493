"""The libraries' own DeepSpeed code, under `czero run`, against their runs without DeepSpeed."""

import functools
import importlib

import pytest
from trainers import assert_same

STAGES = pytest.mark.parametrize("stage", [2, 3])


def call(name, *arguments, **named):
    runs = importlib.import_module("library_runs")
    runs.start_afresh()
    try:
        return getattr(runs, name)(*arguments, **named)
    finally:
        runs.start_afresh()


@pytest.fixture(scope="module")
def run(run_ranks):
    """Gives rank 0's result of a function of library_runs, which only the ranks need to import."""
    return lambda *arguments, **named: run_ranks(2).run(call, *arguments, **named)[0]


@pytest.fixture(scope="module")
def models(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    run("save_models", folder)
    return folder


@pytest.fixture(scope="module")
def plain(run, models, tmp_path_factory):
    @functools.cache
    def train(job, **changes):
        out = tmp_path_factory.mktemp("plain")
        return run("train", job, None, models, out, **{"save_strategy": "no"} | changes)

    return train


@STAGES
@pytest.mark.parametrize(
    ("job", "lora"),
    [
        ("trainer", False),
        ("sentences", False),
        *((job, lora) for job in ("sft", "dpo", "grpo") for lora in (False, True)),
    ],
)
def test_trains_as_without_deepspeed_and_resumes(run, models, plain, tmp_path, job, lora, stage):
    whole = run("train", job, stage, models, tmp_path / "whole", lora=lora)
    assert_same(whole, plain(job, lora=lora))
    assert max(whole["grad_norm"]) > 0.01  # So it was clipped.
    checkpoint = tmp_path / "whole/checkpoint-2"
    assert list(checkpoint.glob("global_step2/manifest.json"))
    resumed = run("train", job, stage, models, tmp_path / "rest", lora=lora, resume=checkpoint)
    assert resumed == whole


@STAGES
def test_accelerate_loop_with_inline_options(run, models, tmp_path, stage):
    whole = run("loop", stage, models, tmp_path / "whole")
    assert_same(whole, run("loop", None, models, tmp_path / "plain"))
    assert run("loop", stage, models, tmp_path / "rest", tmp_path / "whole/epoch0") == whole


@pytest.mark.parametrize("job", ["dpo", "grpo"])
def test_mixin_before_a_trainer_whose_second_argument_is_not_args(
    run, models, plain, tmp_path, job
):
    mixed = run("train", job, 3, models, tmp_path, mixin=True, save_strategy="no")
    assert_same(mixed, plain(job, lora=False))
