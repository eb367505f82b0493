"""What zero_to_fp32 writes loads as the model that trained, or it writes nothing."""

import contextlib
import json
import subprocess
from unittest import mock

import huggingface_hub
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from test_tasks import make_base, run
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations, prune
from trainers import make_trainer

import czero
import czero.hf
from czero._ffi._load import program_path

SIZES = {
    "vocab_size": 64,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "initializer_range": 0.2,
}
IDS = torch.arange(3, 19)[None]
TEXTS = ["fog at sea", "stars and a breeze"]


def make_model(family):
    torch.manual_seed(0)
    if family == "neox":
        return transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(**SIZES))
    if family == "moe":
        config = transformers.MixtralConfig(**SIZES, num_key_value_heads=2, num_local_experts=2)
        return transformers.MixtralForCausalLM(config)
    text = transformers.LlamaConfig(**SIZES, tie_word_embeddings=family == "tied")
    if family != "llava":
        return transformers.LlamaForCausalLM(text)
    vision = transformers.CLIPVisionConfig(**SIZES, image_size=8, patch_size=4)
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=63)
    return transformers.LlavaForConditionalGeneration(config)


def fit(model, folder, loss_of, **saving):
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "optimizer": {"type": "AdamW", "params": {"lr": 0.05}},
        "zero_optimization": {"stage": 2},
    }
    trainable = [p for p in model.parameters() if p.requires_grad]
    engine, *_ = czero.initialize(
        model=model, model_parameters=trainable, config=config, device="cpu"
    )
    for _ in range(2):
        engine.backward(loss_of(engine))
        engine.step()
    engine.save_checkpoint(folder / "run", **saving)
    engine.destroy(keep_weights=True)


@torch.no_grad()
def logits_of(model):
    return model.eval()(input_ids=IDS).logits


def train(folder, family, lora=None, vocabulary=None, frozen=(), **saving):
    """Saves the base, the run, and what the trained model computes."""
    model = make_model(family)
    model.save_pretrained(folder / "base")
    model = type(model).from_pretrained(folder / "base")
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM", **lora))
    for name, parameter in model.named_parameters():
        if "lm_head.lora" in name:  # With ensure_weight_tying it is a view, which czero refuses.
            parameter.data = parameter.data.clone()
        if any(word in name for word in frozen):
            parameter.requires_grad_(False)
    fit(model, folder, lambda engine: engine(input_ids=IDS, labels=IDS).loss, **saving)
    torch.save(logits_of(model), folder / "logits.pt")


def export(folder, *flags, status=0):
    command = [program_path("zero_to_fp32"), folder / "run", folder / "out", "--safe_serialization"]
    result = subprocess.run([*command, *flags], capture_output=True, text=True, check=False)
    assert result.returncode == status, result.stderr
    return result.stderr


def assert_trained(folder, model):
    torch.testing.assert_close(logits_of(model), torch.load(folder / "logits.pt"))


def assert_loads(folder, family):
    kind = type(make_model(family))
    model, info = kind.from_pretrained(folder / "out", output_loading_info=True)
    assert not info["missing_keys"]
    assert not info["unexpected_keys"]
    assert_trained(folder, model)


@pytest.mark.parametrize("family", ["neox", "llava", "moe"])
@pytest.mark.parametrize("exclude", [False, True])
def test_renamed_tensors_load_as_trained(ranks, tmp_path, family, exclude):
    frozen = ["embed_in", "embed_tokens", "mlp.gate.", "vision_tower"]
    ranks(1).run(train, tmp_path, family, frozen=frozen, exclude_frozen_parameters=exclude)
    export(tmp_path, "--base", tmp_path / "base")
    assert_loads(tmp_path, family)


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("neox", {"modules_to_save": ["lm_head"]}),
        ("llava", {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}),
        ("moe", {"target_modules": ["q_proj"]}),
        ("tied", {"target_modules": ["embed_tokens"]}),
        ("tied", {"target_modules": ["lm_head"]}),
        ("tied", {"modules_to_save": ["embed_tokens"]}),
        ("tied", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    ],
)
@pytest.mark.parametrize("exclude", [False, True])
def test_a_merge_computes_what_trained(ranks, tmp_path, family, lora, exclude):
    ranks(1).run(train, tmp_path, family, lora, exclude_frozen_parameters=exclude)
    export(tmp_path, "--merge_lora", *(["--base", tmp_path / "base"] if exclude else []))
    assert_loads(tmp_path, family)


def test_one_other_value_makes_another_base(ranks, tmp_path):
    ranks(1).run(train, tmp_path, "llama", {"target_modules": ["q_proj"]})
    other = make_model("llama")
    other.lm_head.weight.data[-1, -1] += 0.01
    other.save_pretrained(tmp_path / "other")
    for flags in ([], ["--merge_lora"]):
        assert "lm_head" in export(tmp_path, *flags, "--base", tmp_path / "other", status=1)
    assert not (tmp_path / "out").exists()
    make_model("llama").bfloat16().save_pretrained(tmp_path / "rounded")
    export(tmp_path, "--merge_lora", "--base", tmp_path / "rounded")
    assert_loads(tmp_path, "llama")


@pytest.mark.parametrize("copies", [None, ["embed_tokens"], ["embed_tokens", "lm_head"]])
def test_a_resized_embedding_keeps_its_rows(ranks, tmp_path, copies):
    ranks(1).run(train, tmp_path, "llama", {"modules_to_save": copies}, vocabulary=70)
    (tmp_path / "base/tokenizer.json").write_text("{}")
    assert "resized" in export(tmp_path, "--merge_lora", "--base", tmp_path / "base")
    assert not (tmp_path / "out/tokenizer.json").exists()
    assert_loads(tmp_path, "llama")

    (tmp_path / "out").rename(tmp_path / "merged")
    export(tmp_path)
    base = make_model("llama")
    base.resize_token_embeddings(70, mean_resizing=False)
    base.lm_head.weight.data[64:] = 1
    assert_trained(tmp_path, peft.PeftModel.from_pretrained(base, tmp_path / "out"))


@pytest.mark.parametrize("family", ["llama", "llava"])
def test_the_bases_config_gets_the_new_vocabulary(ranks, tmp_path, family):
    ranks(1).run(train_in_wrapper, tmp_path, family)
    export(tmp_path, "--base", tmp_path / "base", "--strip_prefix", "inner")
    assert_loads(tmp_path, family)


def train_in_wrapper(folder, family):
    """The wrapper has no config for the checkpoint to keep."""
    model = make_model(family)
    model.save_pretrained(folder / "base")
    model.resize_token_embeddings(70, mean_resizing=False)
    fit(torch.nn.ModuleDict({"inner": model}), folder, lambda _: model(IDS, labels=IDS).loss)
    torch.save(logits_of(model), folder / "logits.pt")


def train_from_the_hub(folder):
    model = make_model("llama")
    repository = folder / "models--org--llama"
    model.config.save_pretrained(repository / "snapshots/main")
    model.name_or_path = "org/llama"
    model.resize_token_embeddings(70, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2))
    with mock.patch.object(huggingface_hub.constants, "HF_HUB_CACHE", str(folder)):
        fit(model, folder, lambda engine: engine(input_ids=IDS, labels=IDS).loss)


def test_an_adapter_has_the_resized_embedding_of_a_hubs_model(ranks, tmp_path):
    ranks(1).run(train_from_the_hub, tmp_path)
    export(tmp_path)
    adapter = load_file(tmp_path / "out/adapter_model.safetensors")
    assert len(adapter["base_model.model.model.embed_tokens.weight"]) == 70


def train_two_adapters(folder):
    model = peft.get_peft_model(make_model("llama"), peft.LoraConfig(r=2))
    model.add_adapter("second", peft.LoraConfig(r=2))
    fit(model, folder, lambda engine: engine(input_ids=IDS, labels=IDS).loss)


def test_no_folder_is_written_whose_names_would_not_load(ranks, tmp_path):
    ranks(1).run(train_two_adapters, tmp_path)
    assert "is of a PEFT model" in export(tmp_path, status=1)
    assert not (tmp_path / "out").exists()


def change_model(model, change):
    """Returns what is given to the engine."""
    layers = model.model.layers
    if change == "compiled":
        layers[0].mlp = torch.compile(layers[0].mlp, backend="eager")
    elif change == "recomputed":
        layers[0].mlp = checkpoint_wrapper(layers[0].mlp)
    elif change == "weight_norm":
        parametrizations.weight_norm(model.lm_head)
    elif change == "pruned":
        prune.l1_unstructured(model.lm_head, "weight", 0.3)
    elif change == "other_head":
        model.lm_head = torch.nn.Sequential(torch.nn.Linear(16, 8), torch.nn.Linear(8, 64))
    elif change == "fewer_layers":
        del layers[1]
    elif change == "generation":
        model.generation_config.eos_token_id = [2, 7]
    else:
        wrapper = torch.nn.ModuleDict({"lm": model})
        if change == "wrapper_with_config":
            wrapper.config = model.config
        if change == "wrapper_with_head":
            wrapper["value"] = torch.nn.Linear(16, 1).requires_grad_(False)
        return wrapper
    return model


def train_changed(folder, change, is_recorded=True, lora=False):
    """Without a record, the checkpoint says no more than one of DeepSpeed's."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SIZES | {"num_hidden_layers": 2}, use_cache=False)
    model = transformers.LlamaForCausalLM(config)
    model.save_pretrained(folder / "base")
    whole = change_model(model, change)
    if lora:
        whole = peft.get_peft_model(whole, peft.LoraConfig(r=2, target_modules=["up_proj"]))
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        if not is_recorded:
            stack.enter_context(
                mock.patch("czero._checkpointing._saving._pretrained_files", return_value={})
            )
        fit(whole, folder, lambda _: model(IDS, labels=IDS).loss)
        torch.save(logits_of(model), folder / "logits.pt")


@pytest.mark.parametrize("change", ["compiled", "recomputed", "wrapper", "wrapper_with_config"])
@pytest.mark.parametrize("is_recorded", [True, False])
def test_a_folder_loses_the_names_of_wrappers(ranks, tmp_path, change, is_recorded):
    ranks(1).run(train_changed, tmp_path, change, is_recorded)
    needs_base = change == "wrapper" or not is_recorded
    export(tmp_path, *(["--base", tmp_path / "base"] if needs_base else []))
    assert_loads(tmp_path, "llama")


def test_an_adapter_loses_the_names_of_wrappers(ranks, tmp_path):
    ranks(1).run(train_changed, tmp_path, "recomputed", lora=True)
    export(tmp_path)
    base = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base")
    assert_trained(tmp_path, peft.PeftModel.from_pretrained(base, tmp_path / "out"))
    (tmp_path / "out").rename(tmp_path / "adapter")
    export(tmp_path, "--merge_lora")
    assert_loads(tmp_path, "llama")


@pytest.mark.parametrize(
    "change", ["weight_norm", "pruned", "other_head", "fewer_layers", "wrapper_with_head"]
)
@pytest.mark.parametrize("is_recorded", [True, False])
def test_a_model_that_its_config_does_not_build_gets_only_a_file(
    ranks, tmp_path, change, is_recorded
):
    ranks(1).run(train_changed, tmp_path, change, is_recorded)
    needs_base = change == "wrapper_with_head" or (change == "other_head" and not is_recorded)
    flags = ["--base", tmp_path / "base"] if needs_base else []
    assert "write one file" in export(tmp_path, *flags, status=1)
    assert not (tmp_path / "out").exists()
    run("zero_to_fp32", tmp_path / "run", tmp_path / "model.safetensors", *flags)
    model = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base")
    change_model(model, change).load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert_trained(tmp_path, model)
    export(tmp_path, *flags, "--allow_mismatch")


def test_the_generation_config_is_the_models(ranks, tmp_path):
    ranks(1).run(train_changed, tmp_path, "generation")
    export(tmp_path, "--base", tmp_path / "base")
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == [2, 7]


def train_sentences(folder, with_lora, is_bare=False):
    """A bare model saves no files of its own, as with DeepSpeed."""
    first = modules.Transformer(str(make_base("bert", folder / "base")))
    width = first.get_embedding_dimension()
    parts = [first, modules.Pooling(width, "cls"), modules.Dense(width, 4), modules.Normalize()]
    model = SentenceTransformer(modules=parts, device="cpu")
    if with_lora:
        model.add_adapter(peft.LoraConfig(r=2, target_modules=["value"]))
    batch = model.preprocess(TEXTS)
    if is_bare:
        model.save(str(folder / "sentences"), create_model_card=False)
    trained = torch.nn.Sequential(*parts) if is_bare else model
    fit(trained, folder, lambda engine: engine(batch)["sentence_embedding"][:, 0].sum())
    (folder / "embeddings.json").write_text(json.dumps(model.encode(TEXTS).tolist()))


def assert_embeds(folder):
    model = SentenceTransformer(str(folder / "out"), device="cpu")
    expected = json.loads((folder / "embeddings.json").read_text())
    torch.testing.assert_close(torch.tensor(model.encode(TEXTS)), torch.tensor(expected))


@pytest.mark.parametrize(("lora", "flags"), [(False, []), (True, []), (True, ["--merge_lora"])])
def test_a_sentence_transformer_loads_with_all_its_modules(ranks, tmp_path, lora, flags):
    ranks(1).run(train_sentences, tmp_path, lora)
    export(tmp_path, *flags)
    assert_embeds(tmp_path)


def test_a_sentence_transformers_modules_may_come_from_the_base(ranks, tmp_path):
    ranks(1).run(train_sentences, tmp_path, False, is_bare=True)
    assert "has no modules.json" in export(tmp_path, "--base", tmp_path / "base", status=1)
    export(tmp_path, "--base", tmp_path / "sentences")
    assert_embeds(tmp_path)


def train_with_statistics(folder):
    model = torch.nn.ModuleDict({"dense": torch.nn.Linear(4, 4), "norm": torch.nn.BatchNorm1d(4)})
    save_file(model.state_dict(), folder / "base.safetensors")
    wrapped = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["dense"]))

    def loss_of(_):
        return model["norm"](model["dense"](torch.rand(8, 4))).pow(3).sum()

    fit(wrapped, folder, loss_of, exclude_frozen_parameters=True)
    save_file(wrapped.merge_and_unload().state_dict(), folder / "merged.safetensors")


def test_a_merge_keeps_the_runs_buffers(ranks, tmp_path):
    ranks(1).run(train_with_statistics, tmp_path)
    export(tmp_path, "--merge_lora", "--base", tmp_path / "base.safetensors")
    expected = load_file(tmp_path / "merged.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), expected)


def train_past_the_best(folder, loads_best):
    steps = {"max_steps": 2, "eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1}
    choice = {"metric_for_best_model": "epoch", "greater_is_better": False}

    class Scored(czero.hf.Trainer):
        def evaluate(self, *arguments, **named):
            return super().evaluate(*arguments, **named) | {"eval_epoch": self.state.epoch}

    trainer = make_trainer(
        2,
        trainer_class=Scored,
        output_dir=str(folder),
        load_best_model_at_end=loads_best,
        **steps | choice,
    )
    trainer.train()
    trainer.save_model()


def assert_only_own_tag_goes_in(folder, own, other):
    convert = czero.convert_zero_checkpoint_to_fp32_state_dict
    before = load_file(folder / "model.safetensors")
    with pytest.raises(czero.Error, match="another OUTPUT"):
        convert(folder, folder, safe_serialization=True, tag=other)
    convert(folder, folder, safe_serialization=True, tag=own)
    after = load_file(folder / "model.safetensors")
    torch.testing.assert_close({name: after[name] for name in before}, before, rtol=0, atol=0)


@pytest.mark.parametrize("loads_best", [False, True])
def test_the_trainers_folder_keeps_its_model(ranks, tmp_path, loads_best):
    ranks(1).run(train_past_the_best, tmp_path, loads_best)
    tags = ["checkpoint-1", None]
    assert_only_own_tag_goes_in(tmp_path, *(tags if loads_best else reversed(tags)))
    with pytest.warns(UserWarning, match="best is step 1, under the tag checkpoint-1"):
        czero.get_fp32_state_dict_from_zero_checkpoint(tmp_path)


def test_zero_trains_folder_keeps_its_best_model(tmp_path, capsys):
    data, out = tmp_path / "rows.txt", tmp_path / "out"
    data.write_text("fog at sea\n" * 20)
    flags = "--max_steps 3 --eval_steps 1 --max_seq_length 16 --learning_rate 1e-2 --device cpu"
    flags += " --load_best_model_at_end --greater_is_better true"
    files = ["--train_file", data, "--validation_file", data, "--output_dir", out]
    base = make_base("gpt2", tmp_path / "base")
    run("zero_train", "--model_name_or_path", base, *files, *flags.split())
    assert_only_own_tag_goes_in(out, "global_step1", None)
    assert "best is step 1: `tag` global_step1" in capsys.readouterr().out
