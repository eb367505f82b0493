"""What czero.hf's Trainer saves, and what it resumes from."""

import json
import subprocess

import pytest
import torch
import transformers
from safetensors.torch import load_file
from test_trainer import OPTIMIZER, SCHEDULER
from trainers import (
    RECORDED_CHECKPOINT,
    InOrder,
    assert_as_recorded,
    assert_same,
    make_model,
    make_trainer,
    recorded_job,
    train,
)

import czero.hf
from czero._ffi._load import program_path

SAVING = {"save_strategy": "steps", "save_steps": 1}


def assert_loads_as(folder, kind, expected):
    if kind == "lora":
        import peft

        model = peft.PeftModel.from_pretrained(make_model("llama"), folder)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    weights = {name: weight.tolist() for name, weight in model.named_parameters()}
    assert_same(weights, {name: expected[name] for name in weights}, tolerance=0)


class OwnSave(czero.hf.Trainer):
    def _save(self, output_dir=None, state_dict=None):
        self.model.save_pretrained(output_dir)


def train_and_export(stage, kind, folder, **changes):
    trainer = make_trainer(stage, kind, max_steps=3, **changes)
    trainer.train()
    if kind == "lora":
        trainer.model.requires_grad_(False)
    trainer.save_model(str(folder))
    trainer.accelerator.wait_for_everyone()
    exact = trainer.engine.exact_parameters(trainer.model.parameters(), on_all_ranks=True)
    assert_loads_as(
        folder, kind, {n: exact[p].tolist() for n, p in trainer.model.named_parameters()}
    )


@pytest.mark.parametrize(
    ("stage", "kind", "changes"),
    [
        (2, "gpt2", {}),
        (3, "gpt2", {}),
        (3, "llama", {"bf16": True}),
        (3, "gpt2", {"trainer_class": OwnSave}),
        (2, "lora", {}),
        (3, "lora", {}),
    ],
)
def test_save_model_gives_whole_weights(ranks, tmp_path, stage, kind, changes):
    ranks(2).run(train_and_export, stage, kind, tmp_path, **changes)


def export_frozen_in_bf16(stage, trainer_class, folder):
    model = make_model("gpt2")
    expected = model.transformer.wpe.weight.requires_grad_(False).clone()
    trainer = make_trainer(stage, model, trainer_class=trainer_class, max_steps=1, bf16=True)
    trainer.train()
    trainer.train()
    trainer.save_model(str(folder))
    trainer.accelerator.wait_for_everyone()
    saved = transformers.AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(saved.transformer.wpe.weight, expected, rtol=0, atol=0)


@pytest.mark.parametrize(("stage", "trainer_class"), [(2, None), (3, None), (1, OwnSave)])
def test_16_bits_do_not_round_what_is_saved(ranks, tmp_path, stage, trainer_class):
    ranks(2).run(export_frozen_in_bf16, stage, trainer_class, tmp_path)


def test_tools_read_the_folders_that_are_kept(ranks, tmp_path):
    run = tmp_path / "run"
    result = ranks(2).run(train, 3, output_dir=str(run), save_total_limit=2, **SAVING)[0]
    assert sorted(path.name for path in run.iterdir()) == ["checkpoint-5", "checkpoint-6"]
    last = run / "checkpoint-6"
    assert (last / "latest").read_text().strip() == "global_step6"
    subprocess.run([program_path("zero_ckpt"), "verify", last], check=True)
    subprocess.run([program_path("zero_to_fp32"), run, tmp_path / "whole"], check=True)
    for folder in (last, tmp_path / "whole"):
        ranks(1).run(assert_loads_as, folder, "gpt2", result)


@pytest.mark.parametrize(
    ("stage", "kind", "step", "changes"),
    [
        (0, "gpt2", 3, {}),
        (1, "gpt2", 2, {"config": OPTIMIZER | SCHEDULER}),
        (2, "gpt2", 4, {"fp16": True, "config": {"fp16": {"initial_scale_power": 19}}}),
        (3, "llama", 4, {"bf16": True, "neftune_noise_alpha": 5}),
        (3, "lora", 2, {}),
    ],
)
def test_resumed_run_equals_unbroken_one(ranks, tmp_path, stage, kind, step, changes):
    whole = ranks(2).run(train, stage, kind, output_dir=str(tmp_path), **SAVING, **changes)[0]
    folder = str(tmp_path / f"checkpoint-{step}")
    resumed = ranks(2).run(train, stage, kind, resume=folder, **changes)[0]
    assert json.dumps(resumed) == json.dumps(whole)


def test_resume_in_another_stage_on_other_ranks(ranks, tmp_path):
    saving = {"output_dir": str(tmp_path), "save_strategy": "steps", "save_steps": 4}
    whole = ranks(2).run(train, 1, **saving)[0]
    assert_same(ranks(3).run(train, 3, resume=str(tmp_path / "checkpoint-4"))[0], whole)


class ShardedInOrder(InOrder, czero.hf.Trainer):
    pass


def resume_from_deepspeed():
    model, parts, changes = recorded_job()
    return train(3, model, parts, ShardedInOrder, resume=str(RECORDED_CHECKPOINT), **changes)


def test_resume_from_deepspeeds_folder(ranks):
    result = ranks(2).run(resume_from_deepspeed)[0]
    assert_as_recorded(result, ("loss", "grad_norm", "learning_rate"))


def train_for_best(stage, kind, folder, **changes):
    scores = iter([1, 2, 5, 3, 2, 1])
    parts = {"compute_metrics": lambda _: {"score": next(scores)}}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "score"}
    best |= {"eval_strategy": "steps", "eval_steps": 1, "save_total_limit": 1}
    return train(stage, kind, parts, output_dir=str(folder), **SAVING, **best, **changes)


@pytest.mark.parametrize(
    ("stage", "kind", "only_model"),
    [
        (2, "gpt2", False),
        (3, "lora", False),
        (1, "gpt2", True),
        (3, "gpt2", True),
        (3, "lora", True),
    ],
)
def test_load_best_model_at_end(ranks, tmp_path, stage, kind, only_model):
    (expected,) = ranks(1).run(train_for_best, None, kind, tmp_path / "plain")
    folder = tmp_path / "ours"
    for result in ranks(2).run(train_for_best, stage, kind, folder, save_only_model=only_model):
        assert_same(result, expected)
    assert [path.name for path in folder.iterdir()] == ["checkpoint-3"]


def train_for_best_in_bf16(kind, folder, **changes):
    scores = iter([1, 2, 5, 3])
    parts = {"compute_metrics": lambda _: {"score": next(scores)}}
    changes |= {"load_best_model_at_end": True, "metric_for_best_model": "score", "max_steps": 4}
    changes |= {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 2, "bf16": True}
    trainer = make_trainer(2, kind, parts, output_dir=str(folder), save_strategy="steps", **changes)
    trainer.train()
    trainer.save_model()
    trainer.compute_metrics = None
    trainer.accelerator.wait_for_everyone()
    file = "adapter_model.safetensors" if kind == "lora" else "model.safetensors"
    best, final = (load_file(place / file) for place in (folder / "checkpoint-3", folder))
    torch.testing.assert_close(final, best, rtol=0, atol=0)
    losses = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
    assert trainer.evaluate()["eval_loss"] == losses[2]


@pytest.mark.parametrize(
    ("kind", "only_model"), [("gpt2", False), ("gpt2", True), ("lora", True), ("neox", True)]
)
def test_the_best_model_is_the_one_saved_and_evaluated(ranks, tmp_path, kind, only_model):
    ranks(2).run(train_for_best_in_bf16, kind, tmp_path, save_only_model=only_model)


def train_from_files(folder):
    if torch.distributed.get_rank() == 0:
        make_model("llama").save_pretrained(folder)
    torch.distributed.barrier()
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_config(config)
    return train(3, model)


def test_meta_model_is_filled_from_its_folder(ranks, tmp_path):
    (expected,) = ranks(1).run(train, None, "llama")
    assert_same(ranks(2).run(train_from_files, str(tmp_path))[0], expected)
