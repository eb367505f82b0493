"""Models on the meta device get what from_pretrained(), PEFT and a resizing would give them."""

import peft
import pretrained
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from pretrained import assert_alike_on_all_ranks, logits

import czero
import training
from training import VOCABULARY, assert_close, assert_equal


def on_meta(folder, model_class=None):
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        return (model_class or getattr(transformers, config.architectures[0]))(config)


def start(model, folder):
    torch.manual_seed(dist.get_rank())
    return czero.initialize(model=model, config=training.config(3), weights=folder)[0]


def converted(folder):
    model = on_meta(folder)
    expected = type(model).from_pretrained(folder)
    stored = safetensors.torch.load_file(folder / "model.safetensors")
    assert stored.keys() != expected.state_dict().keys()
    engine = start(model, folder)
    assert_equal(model.state_dict(), expected.state_dict())

    # czero's own files have the model's names and layouts.
    engine.save_checkpoint(folder / "run")
    again = on_meta(folder)
    start(again, folder / "run")
    assert_equal(again.state_dict(), expected.state_dict())


@pytest.mark.parametrize("kind", ["neox", "qwen_moe", "mixtral", "llava", "nomic"])
def test_renamed_fused_and_split_tensors_load(ranks, tmp_path, kind):
    model = pretrained.build(kind)
    if "embed_out.weight" in model.state_dict():
        pytest.skip("this transformers keeps the name that GPT-NeoX's head has in its files")
    model.save_pretrained(tmp_path)
    ranks(2).run(converted, tmp_path)


def adapted(folder):
    base = transformers.AutoModelForCausalLM.from_pretrained(folder).to(training.device())
    adapter = peft.LoraConfig(
        r=8,
        target_modules=["q_proj", "embed_tokens"],
        target_parameters=["mlp.experts.down_proj"],
        modules_to_save=["lm_head"],
    )
    model = peft.get_peft_model(on_meta(folder), adapter)
    engine = start(model, folder)
    assert_close(logits(engine), logits(base))
    real = peft.get_peft_model(base, adapter).state_dict()
    for name, values in model.state_dict().items():
        torch.testing.assert_close(values.std(), real[name].std(), rtol=0.3, atol=0)


def with_new_head(folder):
    adapter = peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="SEQ_CLS")
    model = on_meta(folder, transformers.MixtralForSequenceClassification)
    model = peft.get_peft_model(model, adapter)
    start(model, folder)
    assert_alike_on_all_ranks(model)
    head = model.score.modules_to_save.default.weight.detach().clone()
    assert 0.1 < head.std() < 0.3
    assert_equal(head, model.score.original_module.weight.detach().clone())


def resized(folder):
    stored = transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()
    for n_tokens in (VOCABULARY + 40, VOCABULARY - 3):
        model = on_meta(folder)
        model.resize_token_embeddings(n_tokens, mean_resizing=False)
        start(model, folder)
        assert_alike_on_all_ranks(model)
        state = model.state_dict()
        for name in ("model.embed_tokens.weight", "lm_head.weight"):
            assert_equal(state[name][:VOCABULARY], stored[name][:n_tokens])
            assert n_tokens < VOCABULARY or 0.17 < state[name][VOCABULARY:].std() < 0.23


def refused(folder):
    for options in ({"use_dora": True}, {"init_lora_weights": "orthogonal"}):
        adapter = peft.LoraConfig(r=2, target_modules=["q_proj"], **options)
        model = peft.get_peft_model(on_meta(folder), adapter)
        with pytest.raises(czero.Error, match="only plain"):
            start(model, folder)
    for lost, fault in [("2.w1", "cannot make"), ("2.w2", "in the shape"), ("q_proj", "not have")]:
        stored = safetensors.torch.load_file(folder / "model.safetensors")
        part = folder / f"part{dist.get_rank()}.safetensors"
        safetensors.torch.save_file({k: v for k, v in stored.items() if lost not in k}, part)
        with pytest.raises(czero.Error, match=fault):
            start(on_meta(folder), part)


@pytest.mark.parametrize("case", [adapted, with_new_head, resized, refused])
def test_what_the_files_lack(ranks, tmp_path, case):
    pretrained.build("mixtral").save_pretrained(tmp_path)
    ranks(2).run(case, tmp_path)
