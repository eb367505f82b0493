"""The libraries' own DeepSpeed code, under `czero run`, against their runs without DeepSpeed."""

import functools
import importlib

import pytest
from trainers import RECORDED_CHECKPOINT, assert_as_recorded, assert_same

from training import COMPILES_WHOLE, build, start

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


def test_trainer_resumes_from_deepspeeds_folder(run, tmp_path):
    result = run("train", "recorded", 3, None, tmp_path, resume=RECORDED_CHECKPOINT)
    assert_as_recorded(result, ("loss", "grad_norm"))


def test_trainer_resumes_the_saved_schedule_whatever_its_rate(run, models, plain, tmp_path):
    run("train", "trainer", 2, models, tmp_path)
    changes = {"resume": tmp_path / "checkpoint-2", "learning_rate": 1.0}
    resumed = run("train", "trainer", 2, models, tmp_path / "rest", **changes)
    assert_same(resumed, plain("trainer", lora=False))


def test_trainer_with_offload_loads_its_best_model(run, models, plain, tmp_path):
    """With offload, accelerate replaces the optimizer. The worst is the best, and so the first."""
    best = {"load_best_model_at_end": True, "greater_is_better": True, "max_steps": 2}
    best |= {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1}
    zero = {"stage": 2, "offload_optimizer": {"device": "cpu"}}
    ours = run("train", "trainer", 2, models, tmp_path, config={"zero_optimization": zero}, **best)
    assert ours["eval_loss"][0] > ours["eval_loss"][1]
    assert_same(ours, plain("trainer", **best))


def test_trainer_fills_the_configs_optimizer_and_scheduler_as_czero_hf(run, models, tmp_path):
    adam = dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")
    schedule = ("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps")
    config = {
        "optimizer": {"type": "AdamW", "params": adam},
        "scheduler": {"type": "WarmupDecayLR", "params": dict.fromkeys(schedule, "auto")},
    }
    train = functools.partial(run, "train", "trainer", 2, models, config=config, warmup_steps=2)
    whole = train(tmp_path / "whole")
    assert_same(whole, train(tmp_path / "mixin", mixin=True, save_strategy="no"))
    assert train(tmp_path / "rest", resume=tmp_path / "whole/checkpoint-2") == whole


@STAGES
def test_accelerate_loop_with_inline_options(run, models, tmp_path, stage):
    whole = run("loop", stage, models, tmp_path / "whole")
    assert_same(whole, run("loop", None, models, tmp_path / "plain"))
    assert run("loop", stage, models, tmp_path / "rest", tmp_path / "whole/epoch0") == whole


def test_an_adapter_is_saved_with_the_frozen_rows_of_new_tokens(run, models, plain, tmp_path):
    ours = run("train", "sft_with_new_tokens", 3, models, tmp_path, lora=True, save_strategy="no")
    assert "base_model.model.lm_head.weight" in ours
    assert_same(ours, plain("sft_with_new_tokens", lora=True))


def test_paged_adamw_is_adamw(run, models, plain, tmp_path):
    ours = run("train", "trainer", 2, models, tmp_path, optim="paged_adamw_32bit", save_steps=9)
    assert_same(ours, plain("trainer", lora=False))


def test_sharded_weights_outlive_free_memory(run, models, tmp_path):
    first, freed, prepared_again, last = run("reuse_after_freeing", models, tmp_path)
    assert first > freed == prepared_again > last


@pytest.mark.parametrize("job", ["dpo", "grpo", "kto", "reward", "rloo"])
def test_mixin_before_trls_trainers(run, models, plain, tmp_path, job):
    mixed = run("train", job, 3, models, tmp_path, mixin=True, save_strategy="no")
    assert_same(mixed, plain(job, lora=False))


@pytest.mark.skipif(not COMPILES_WHOLE, reason="this PyTorch cannot compile transformers' models")
@pytest.mark.parametrize("mixin", [False, True])
def test_trainers_flag_compiles(run, models, plain, tmp_path, mixin):
    flags = {"torch_compile": True, "torch_compile_backend": "eager", "save_strategy": "no"}
    compiled = run("train", "trainer", 2, models, tmp_path, mixin=mixin, **flags)
    assert_same(compiled, plain("trainer", lora=False))


def ask_steps_per_print(**more):
    return start(build("mlp"), 2, **more).steps_per_print()


def test_steps_per_print_is_the_configs(run_ranks):
    assert run_ranks(2).run(ask_steps_per_print, steps_per_print=7) == [7, 7]
    assert run_ranks(2).run(ask_steps_per_print) == [None, None]
