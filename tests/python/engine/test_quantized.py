"""QLoRA: an adapter trains on weights that bitsandbytes has quantized."""

import subprocess

import peft
import pytest
import torch
import torch.distributed as dist
import transformers

import czero
from czero._ffi._load import program_path
from training import (
    Pair,
    assert_close,
    assert_equal,
    build,
    device,
    row_loss,
    rows,
    start,
    token_loss,
    train,
    whole_state,
)


def quantized(kind, seed=0):
    import bitsandbytes as bnb

    torch.manual_seed(seed)
    model = build("mlp", seed)
    model[0], model[4] = torch.nn.Linear(5, 64), torch.nn.Linear(64, 3)
    if kind == "int8":
        model[2] = bnb.nn.Linear8bitLt(64, 64, has_fp16_weights=False)
        model.is_loaded_in_8bit = True
    else:
        storage = torch.bfloat16 if kind == "nf4 in floats" else torch.uint8
        model[2] = bnb.nn.Linear4bit(64, 64, True, torch.bfloat16, True, "nf4", storage)
        model.is_loaded_in_4bit = True
    adapter = peft.LoraConfig(target_modules=["0", "2"], init_lora_weights=False)
    return peft.get_peft_model(model.to(device()), adapter)


def codes(state):
    """Bytes, since codes that are stored as floats may read as NaN."""
    return {
        name: tensor.flatten().view(torch.uint8)
        for name, tensor in state.items()
        if ".2.base_layer." in name and not name.endswith("bias")
    }


def qlora(stage, kind, folder):
    pair = Pair(quantized(kind), row_loss, stage)
    pair.twin = quantized(kind)
    pair.twin_optimizer.param_groups[0]["params"] = list(pair.twin.parameters())
    engine, before = pair.engine, codes(pair.twin.state_dict())
    for _ in range(2):
        pair.step_twin()
        train(engine, row_loss, 1)
    state = whole_state(pair.model)
    adapter = {name: tensor for name, tensor in state.items() if "lora" in name}
    assert_close(adapter, {name: pair.twin.state_dict()[name] for name in adapter})
    assert_equal(codes(state), before)

    exported = engine.consolidated_state_dict()
    engine.save_16bit_model(folder)
    if dist.get_rank() == 0:
        for each in (exported, torch.load(folder / "pytorch_model.bin")):
            assert each.keys() == state.keys()
            assert_equal(codes(each), before)

    engine.save_checkpoint(folder / "run")
    resumed = start(quantized(kind), stage)
    resumed.load_checkpoint(folder / "run")
    for each in (engine, resumed):
        train(each, row_loss, 1)
    assert_equal(resumed(rows(0)), engine(rows(0)))
    with pytest.raises(czero.Error, match="other quantized weights"):
        start(quantized(kind, seed=1), stage).load_checkpoint(folder / "run")


@pytest.mark.parametrize(("stage", "kind"), [(2, "nf4"), (3, "nf4 in floats"), (3, "int8")])
def test_an_adapter_trains_and_resumes(ranks, tmp_path, stage, kind):
    ranks(2).run(qlora, stage, kind, tmp_path)


def load_quantized(folder):
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder / "base", quantization_config=nf4, device_map={"": device()}
    )


def train_llama(folder, target):
    model = peft.get_peft_model(load_quantized(folder), peft.LoraConfig(target_modules=[target]))
    engine = start(model.train(), 3)
    train(engine, token_loss, 1)
    engine.save_checkpoint(folder / "run")
    model.save_pretrained(folder / f"adapter{dist.get_rank()}")


@pytest.mark.parametrize("target", ["q_proj", "embed_tokens"])  # Only the first is quantized.
def test_a_checkpoint_merges_into_the_base_before_its_quantization(ranks, tmp_path, target):
    base = build("llama")
    base.save_pretrained(tmp_path / "base")
    ranks(2).run(train_llama, tmp_path, target)
    paths = [program_path("zero_to_fp32"), tmp_path / "run", tmp_path / "merged"]
    alone = subprocess.run([*paths, "--merge_lora"], capture_output=True, text=True, check=False)
    assert "add --base" in alone.stderr
    subprocess.run([*paths, "--merge_lora", "--base", tmp_path / "base"], check=True)
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    expected = peft.PeftModel.from_pretrained(base, tmp_path / "adapter0").merge_and_unload()
    assert_close(merged.state_dict(), expected.state_dict())


def train_head(folder):
    model = load_quantized(folder).requires_grad_(False)
    model.lm_head.requires_grad_(True)
    engine = start(model.train(), 2)
    train(engine, token_loss, 1)
    engine.save_checkpoint(folder / "run")
    return model.lm_head.weight.tolist()


def test_an_export_takes_the_quantized_layers_from_the_base(ranks, tmp_path):
    base = build("llama")
    base.save_pretrained(tmp_path / "base")
    head = torch.tensor(ranks(2).run(train_head, tmp_path)[0])
    program = [program_path("zero_to_fp32"), tmp_path / "run"]
    alone = subprocess.run([*program, tmp_path / "a.pt"], capture_output=True, check=False)
    assert b"quantized layers" in alone.stderr
    assert not (tmp_path / "a.pt").exists()
    subprocess.run([*program, tmp_path / "out", "--base", tmp_path / "base"], check=True)
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_equal(exported.state_dict(), base.state_dict() | {"lm_head.weight": head})


def refusals():
    with pytest.raises(czero.Error, match="different quantized weights"):
        start(quantized("nf4", seed=dist.get_rank()), 2)
    with pytest.raises(czero.Error, match="keep it frozen"):
        model = quantized("nf4 in floats")
        start(model.requires_grad_(True), 2)


def test_they_are_frozen_and_alike_on_all_ranks(ranks):
    ranks(2).run(refusals)
