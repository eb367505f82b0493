"""Checkpoints, exports, state dicts, and models that start from files."""

import argparse
import os
import pickle
import subprocess
from pathlib import Path

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from torch import nn

import czero
import training
from czero import _hooks, _state
from training import assert_close, assert_equal, build, start, token_loss, train, whole_state

BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 20, "hysteresis": 1}}
WARMUP = {"type": "WarmupLR", "params": {"warmup_num_steps": 6, "warmup_max_lr": 0.01}}


def start_run(stage, seed, settings):
    model = build("gpt2", seed)
    model.register_buffer("count", torch.tensor(seed))
    config = training.config(stage, accumulation=2, **settings)
    if "scheduler" in settings:
        return czero.initialize(model=model, config=config)[0]
    optimizer = torch.optim.AdamW(model.parameters(), **training.ADAM)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
    return czero.initialize(None, model, optimizer, lr_scheduler=scheduler, config=config)[0]


def resume(stage, settings, folder):
    first, second = start_run(stage, 0, settings), start_run(stage, 1, settings)
    with pytest.warns(match="nothing was loaded"):
        assert second.load_checkpoint(folder) == (None, None)
    train(first, token_loss, 5 if "fp16" in settings else 2)
    client_state = {"epoch": 3, "args": argparse.Namespace(seed=1)}
    for engine in (first, second):
        engine.transformer.h[0].requires_grad_(False)  # Its moments must survive.
    first.save_checkpoint(folder, client_state=client_state)
    path, loaded = second.load_checkpoint(folder)
    assert (Path(path).name, loaded) == (f"global_step{first.global_steps}", client_state)
    for engine in (first, second):
        train(engine, token_loss, 1)
        engine.transformer.h[0].requires_grad_(True)
        train(engine, token_loss, 1)
        assert engine.was_step_applied()
    assert_equal(*(engine.consolidated_state_dict(torch.float32) for engine in (first, second)))
    assert first.get_lr() == second.get_lr()
    assert (first.skipped_steps > 0) == ("fp16" in settings)


@pytest.mark.parametrize(
    ("stage", "settings"), [(0, FP16), (1, {"scheduler": WARMUP}), (2, BF16), (3, {}), (3, FP16)]
)
def test_a_resumed_run_gives_the_same_bits(ranks, tmp_path, stage, settings):
    ranks(2).run(resume, stage, settings, tmp_path / "run")


def resume_without_frozen(folder):
    def start_frozen(seed):
        model = build("gpt2", seed)
        model.transformer.wte.requires_grad_(False)
        return czero.initialize(model=model, config=training.config(3, **BF16))[0]

    first, second, other = start_frozen(0), start_frozen(0), start_frozen(1)
    train(first, token_loss, 2)
    first.save_checkpoint(folder, exclude_frozen_parameters=True)
    assert not list(folder.glob("*/frozen-*"))
    with pytest.raises(czero.errors.FormatError, match=r"other values in .*wte"):
        other.load_checkpoint(folder)
    second.load_checkpoint(folder)
    for engine in (first, second):
        train(engine, token_loss, 1)
    assert_equal(*(engine.consolidated_state_dict(torch.float32) for engine in (first, second)))


def test_a_tag_without_frozen_weights_resumes_on_their_model_alone(ranks, tmp_path):
    ranks(2).run(resume_without_frozen, tmp_path / "run")


def save_in_the_background(stage, folder):
    engine = start(build("gpt2"), stage, **BF16)
    engine.transformer.wpe.requires_grad_(False)
    train(engine, token_loss, 1)
    expected = engine.consolidated_state_dict(torch.float32)
    engine.save_checkpoint(folder, background=True)
    train(engine, token_loss, 2)
    engine.load_checkpoint(folder)
    assert_equal(engine.consolidated_state_dict(torch.float32), expected)
    engine.save_checkpoint(folder, tag="last", background=True)
    engine.destroy()
    assert (folder / "latest").read_text() == "last"


@pytest.mark.parametrize("stage", [1, 3])
def test_a_background_save_holds_its_own_step(ranks, tmp_path, stage):
    ranks(2).run(save_in_the_background, stage, tmp_path)


class Counting(nn.Linear):
    count = 0

    def get_extra_state(self):
        return self.count

    def set_extra_state(self, state):
        self.count = state


def resume_python_objects(folder):
    def cosine(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step / 9))

    first, second = (
        czero.initialize(model=Counting(5, 2), lr_scheduler=cosine, config=training.config(2))[0]
        for _ in range(2)
    )
    train(first, training.row_loss, 2)
    first.module.count = 3
    saved = {"best": np.float32(0.5), "order": np.arange(6, dtype=np.uint32)[::-2], "data": folder}
    first.save_checkpoint(folder, client_state=saved)
    _, loaded = second.load_checkpoint(folder)
    assert repr(loaded) == repr(saved)
    assert (second.get_lr(), second.module.count) == (first.get_lr(), 3)


def test_numpys_values_and_extra_state_survive_a_resume(ranks, tmp_path):
    ranks(2).run(resume_python_objects, tmp_path)


def test_pickles_name_what_those_of_earlier_releases_name():
    assert b"czero._state\n_numpy_value\n" in _state.dumps({"best": np.float32(0.5)})
    assert b"czero._hooks\nHook\n" in pickle.dumps(_hooks.Hook(), protocol=2)


def save(stage, folder):
    engine = start(build("roberta"), stage, **BF16)
    engine.roberta.embeddings.LayerNorm.requires_grad_(False)
    train(engine, token_loss, 2)
    engine.save_checkpoint(folder, tag=7)
    engine.save_16bit_model(folder)
    masters = engine.consolidated_state_dict(torch.float32)
    return masters and {name: tensor.numpy() for name, tensor in masters.items()}


def load(folder, **options):
    engine = start(build("roberta", seed=1), 2, **BF16)
    engine.load_checkpoint(folder, tag=7, **options)
    assert_equal(whole_state(engine.module), torch.load(folder / "pytorch_model.bin"))
    return engine.global_steps


def test_the_tools_and_other_ranks_read_a_checkpoint(ranks, tmp_path):
    masters = {n: torch.from_numpy(a) for n, a in ranks(3).run(save, 3, tmp_path)[0].items()}
    tools = Path(os.environ["CZERO_LIBRARY"]).parents[1] / "bin"
    subprocess.run([tools / "zero_ckpt", "verify", tmp_path], check=True, timeout=60)
    subprocess.run([tools / "zero_to_fp32", tmp_path, tmp_path / "out"], check=True, timeout=60)
    exported = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "out")
    assert_equal(exported.state_dict(), masters)
    assert ranks(2).run(load, tmp_path) == [2, 2]
    assert ranks(1).run(load, tmp_path, load_module_only=True) == [0]


def low_precision(stage, settings):
    exact, rough = start(build("llama"), stage), start(build("llama"), stage, **settings)
    for engine in (exact, rough):
        train(engine, token_loss, 3)
    assert rough.lm_head.weight.dtype == (torch.bfloat16 if "bf16" in settings else torch.float16)
    assert rough.get_global_grad_norm() == pytest.approx(exact.get_global_grad_norm(), rel=0.03)

    # The masters must take a write, also one that PyTorch does not count as the parameter's.
    rough.optimizer.param_groups[0]["lr"] = 0
    rough.lm_head.weight.data.fill_(0.25)
    train(rough, token_loss, 1)
    assert rough.was_step_applied()
    assert (rough.lm_head.weight == 0.25).all()


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("settings", [BF16, {"fp16": {"enabled": True, "loss_scale": 512}}])
def test_16_bit_training(ranks, stage, settings):
    ranks(2).run(low_precision, stage, settings)


def save_on_rank_0_alone(stage, folder):
    pair = training.Pair(build("gpt2"), token_loss, stage).train(1)
    if dist.get_rank() == 0:
        pair.model.save_pretrained(folder)
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
        assert_close(loaded.state_dict(), pair.twin.state_dict())
        assert "lm_head.weight" not in safetensors.torch.load_file(folder / "model.safetensors")
        safetensors.torch.save_file(pair.model.transformer.state_dict(), folder / "body")
    dist.barrier()
    pair.train(1)


@pytest.mark.parametrize("stage", [2, 3])
def test_save_pretrained_on_one_rank_is_whole(ranks, tmp_path, stage):
    ranks(3).run(save_on_rank_0_alone, stage, tmp_path)


def save_adapter(folder):
    adapter = peft.LoraConfig(r=2, target_modules=["q_proj"])
    pair = training.Pair(peft.get_peft_model(build("llama"), adapter), token_loss, 3).train()
    expected = peft.get_peft_model_state_dict(pair.twin)
    folder /= str(dist.get_rank())
    pair.model.save_pretrained(folder / "plain")
    with czero.zero.GatheredParameters(p for p in pair.model.parameters() if p.requires_grad):
        pair.model.save_pretrained(folder / "gathered")
        with pytest.raises(czero.Error, match=r"lacks .*embed_tokens"):
            torch.save(pair.model.state_dict(), folder / "partial.pt")
    for name in ("plain", "gathered"):
        saved = safetensors.torch.load_file(folder / name / "adapter_model.safetensors")
        assert_close(saved, expected)


def test_peft_saves_whole_adapters(ranks, tmp_path):
    ranks(2).run(save_adapter, tmp_path)


def from_meta(kind, folder):
    with torch.device("meta"):
        model = build(kind)
    with pytest.raises(czero.Error, match="meta device"):
        start(model, 3)
    engine = czero.initialize(model=model, config=training.config(3), weights=folder)[0]
    expected = start(build(kind), 3)
    for each in (engine, expected):
        train(each, token_loss, 2)
    assert_equal(whole_state(engine), whole_state(expected))


@pytest.mark.parametrize("kind", ["gpt2", "llama", "roberta", "t5"])
def test_a_model_on_the_meta_device_starts_from_its_files(ranks, tmp_path, kind):
    build(kind).save_pretrained(tmp_path)
    ranks(2).run(from_meta, kind, tmp_path)


def built_in_files(folder):
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(5, 600), nn.Linear(600, 600))

    with czero.zero.Init(folder=folder, config_dict_or_path={}):
        model = make()
    assert str(folder) in Path("/proc/self/maps").read_text()
    training.Pair(model, training.row_loss, 3)
    assert str(folder) not in Path("/proc/self/maps").read_text()
    assert_equal(model.state_dict(), make().state_dict())


def test_zero_init_keeps_the_usual_values_out_of_ram(ranks, tmp_path):
    ranks(2).run(built_in_files, tmp_path)
