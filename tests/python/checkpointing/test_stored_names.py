"""Models that transformers renames, fuses or splits are exported as it would save them."""

import subprocess
from unittest import mock

import peft
import pretrained
import pytest
import torch
from safetensors.torch import load_file
from transformers import conversion_mapping, core_model_loading

import czero
import training
from czero._checkpointing import _saving
from czero._ffi._load import program_path
from training import assert_close, assert_equal

KINDS = ["neox", "qwen_moe", "mixtral", "llava", "nomic"]


def export(run, output, *flags):
    """The message of its failure, or None."""
    command = [program_path("zero_to_fp32"), run, output, "--safe_serialization", *flags]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    return f"{result.returncode}: {result.stderr}" if result.returncode else None


def fit(model, folder):
    """Saves with and without the frozen tensors."""
    engine = training.start(model, 3)
    training.train(engine, training.token_loss, 2)
    engine.save_checkpoint(folder / "whole")
    engine.save_checkpoint(folder / "lean", exclude_frozen_parameters=True)
    engine.destroy(keep_weights=True)


def load(kind, folder):
    return type(pretrained.build(kind)).from_pretrained(folder / "base")


def train_a_part(kind, folder):
    model = load(kind, folder)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(".layers.1." in name)
    fit(model, folder)
    if torch.distributed.get_rank() == 0:
        model.save_pretrained(folder / "expected")
        torch.save(model.state_dict(), folder / "state.pt")


@pytest.mark.parametrize("kind", KINDS)
def test_a_folder_has_the_stored_names_and_a_file_the_models(ranks, tmp_path, kind):
    pretrained.build(kind).save_pretrained(tmp_path / "base")
    ranks(2).run(train_a_part, kind, tmp_path)
    base = f"--base={tmp_path / 'base'}"
    assert not export(tmp_path / "whole", tmp_path / "a")
    assert not export(tmp_path / "lean", tmp_path / "b", base)
    assert not export(tmp_path / "lean", tmp_path / "c.safetensors", base)
    expected = load_file(tmp_path / "expected/model.safetensors")
    for output in ("a", "b"):
        exported = load_file(tmp_path / output / "model.safetensors")
        tied = {"cls.predictions.decoder.weight", "cls.predictions.decoder.bias"}
        assert_equal({name: exported[name] for name in exported.keys() - tied}, expected)
    assert_equal(load_file(tmp_path / "c.safetensors"), torch.load(tmp_path / "state.pt"))


def train_adapter(kind, folder):
    targets = ["query_key_value", "q_proj", "v_proj"]
    model = peft.get_peft_model(load(kind, folder), peft.LoraConfig(r=2, target_modules=targets))
    fit(model, folder)
    return pretrained.logits(model).cpu()


@pytest.mark.parametrize("kind", KINDS)
def test_a_merged_model_has_the_names_of_its_base(ranks, tmp_path, kind):
    model = pretrained.build(kind)
    model.save_pretrained(tmp_path / "base")
    expected = ranks(2).run(train_adapter, kind, tmp_path)[0]
    base = load_file(tmp_path / "base/model.safetensors")
    for run, flags in [("whole", []), ("lean", [f"--base={tmp_path / 'base'}"])]:
        assert not export(tmp_path / run, tmp_path / f"{run}.out", "--merge_lora", *flags)
        assert load_file(tmp_path / f"{run}.out/model.safetensors").keys() >= base.keys()
        merged = type(model).from_pretrained(tmp_path / f"{run}.out").to(training.device())
        assert_close(pretrained.logits(merged).cpu(), expected)


def train_adapter_on_experts(kind, options, folder):
    adapter = peft.LoraConfig(init_lora_weights=False, **{"r": 2} | options)
    model = peft.get_peft_model(load(kind, folder), adapter)
    fit(model, folder)
    if torch.distributed.get_rank() == 0:
        model.merge_and_unload().save_pretrained(folder / "expected")


EXPERTS = {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("mixtral", {"target_modules": "all-linear"}),  # PEFT adds the router and the experts.
        ("gpt_oss", EXPERTS | {"use_rslora": True}),
        # So high a rank takes several slices of each factor.
        ("qwen_moe", EXPERTS | {"rank_pattern": {"gate_up_proj": 3000}}),
    ],
)
def test_adapters_on_experts_merge_as_in_peft(ranks, tmp_path, kind, options):
    pretrained.build(kind, hidden_size=24).save_pretrained(tmp_path / "base")
    ranks(2).run(train_adapter_on_experts, kind, options, tmp_path)
    expected = load_file(tmp_path / "expected/model.safetensors")
    for run, flags in [("whole", []), ("lean", [f"--base={tmp_path / 'base'}"])]:
        assert not export(tmp_path / run, tmp_path / f"{run}.out", "--merge_lora", *flags)
        assert_close(load_file(tmp_path / f"{run}.out/model.safetensors"), expected)


def save_with_record(folder, file, changes):
    adapter = peft.LoraConfig(target_modules="all-linear")
    engine = training.start(peft.get_peft_model(pretrained.build("mixtral"), adapter), 2)
    files = _saving._model_files(engine._weights.registry)
    files = files | _saving._pretrained_files(engine._weights.registry)
    for index, (old, new) in enumerate(changes):
        assert old in files[file]
        changed = files | {file: files[file].replace(old, new)}
        with mock.patch.object(_saving, "_pretrained_files", return_value=changed):
            engine.save_checkpoint(folder / str(index))


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        (
            "conversions.json",
            [(b"{", b"["), (b'"groups"', b'"g"'), (b'"stored"', b'"s"'), (b"[24, 16]", b"[-1]")],
        ),
        (
            "lora_parameters.json",
            [(b": 3", b": 7"), (b"false", b"0"), (b"layers.1", b"layers.9")],
        ),
    ],
)
def test_a_malformed_record_is_named(ranks, tmp_path, file, changes):
    ranks(1).run(save_with_record, tmp_path, file, changes)
    for index in range(len(changes)):
        assert file in export(tmp_path / str(index), tmp_path / "out", "--merge_lora")
        assert not (tmp_path / "out").exists()


def train_the_bare_model(folder):
    model = type(pretrained.build("mixtral").model).from_pretrained(folder / "base")
    model.layers.requires_grad_(False)
    training.start(model, 2).save_checkpoint(folder / "lean", exclude_frozen_parameters=True)


def test_experts_are_found_under_a_prefix_and_compared(ranks, tmp_path):
    model = pretrained.build("mixtral")
    model.save_pretrained(tmp_path / "base")
    ranks(2).run(train_the_bare_model, tmp_path)
    output = tmp_path / "out.safetensors"
    assert not export(tmp_path / "lean", output, f"--base={tmp_path / 'base'}")
    assert_equal(load_file(output), model.model.state_dict())

    model.model.layers[1].mlp.experts.gate_up_proj.data[-1, -1, -1] += 1
    model.save_pretrained(tmp_path / "other")
    failure = export(tmp_path / "lean", output, f"--base={tmp_path / 'other'}")
    assert "other values in" in failure
    assert "layers.1.mlp.experts.gate_up_proj" in failure


def transposed_in_its_files(folder):
    rule = core_model_loading.WeightConverter(
        "o_proj.weight", "o_proj.weight", [core_model_loading.Transpose(0, 1)]
    )
    model = pretrained.build("llama")
    with mock.patch.object(
        conversion_mapping, "get_model_conversion_mapping", lambda *_, **__: [rule]
    ):
        engine = czero.initialize(model=model, config=training.config(3), weights=folder / "base")[
            0
        ]
        engine.save_checkpoint(folder / "run")
    name = "model.layers.1.self_attn.o_proj.weight"
    assert_equal(model.state_dict()[name], load_file(folder / "base/model.safetensors")[name].T)


def test_a_layout_that_czero_can_read_but_not_write_is_refused(ranks, tmp_path):
    pretrained.build("llama").save_pretrained(tmp_path / "base")
    ranks(2).run(transposed_in_its_files, tmp_path)
    assert "older layout" in export(tmp_path / "run", tmp_path / "out")
    assert not (tmp_path / "out").exists()
