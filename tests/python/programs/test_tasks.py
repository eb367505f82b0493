"""What zero_train writes for each task, loaded as users load it, gives the run's own numbers."""

import json
import shutil
import string
import subprocess
from pathlib import Path

import peft
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer

from czero._ffi._load import program_path

BYTE_TOKENIZER = Path(__file__).parents[3] / "tools/demo/small-model"
SIZES = {
    "vocab_size": 257,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.2,
}
ENDS = {"bos_token_id": 256, "eos_token_id": 256}
CONFIGS = {
    "gpt2": lambda: transformers.GPT2Config(**SIZES, **ENDS),
    "llama": lambda: transformers.LlamaConfig(**SIZES, **ENDS, intermediate_size=48),
    "bert": lambda: transformers.BertConfig(**SIZES, intermediate_size=48),
}
TEXTS = ["High tide", "Ebb", "The Moon pulls", "A calm sea at dawn", "Storm", "Low water"]
LABELS = ["yes", "no", 'say "when"']
LORA = ["--lora_r", 4, "--lora_alpha", 12, "--lora_target_modules", "all-linear"]
with_and_without_lora = pytest.mark.parametrize("lora", [[], LORA], ids=["whole", "lora"])


def run(program, *words):
    command = [program_path(program), *map(str, words)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


def make_base(family, folder):
    torch.manual_seed(0)
    if family == "bert":
        transformers.BertForPreTraining(CONFIGS[family]()).save_pretrained(folder)
        letters = [mark + letter for mark in ("", "##") for letter in string.ascii_letters]
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters]
        (folder / "vocab.txt").write_text("\n".join(words))
        (folder / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    else:
        transformers.AutoModelForCausalLM.from_config(CONFIGS[family]()).save_pretrained(folder)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(BYTE_TOKENIZER / name, folder)
    return folder


def train(base, rows, flags):
    """Gives the output folder, and zero_to_fp32's whole model from its checkpoint."""
    data, out, whole = (base.with_name(name) for name in ("rows.jsonl", "out", "whole"))
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    files = [word for use in ("train", "validation", "test") for word in (f"--{use}_file", data)]
    steps = ["--max_steps", 4, "--learning_rate", 1e-2, "--device", "cpu"]
    run("zero_train", "--model_name_or_path", base, *files, *steps, "--output_dir", out, *flags)
    merging = ["--merge_lora", "--base", base] if "--lora_r" in flags else []
    run("zero_to_fp32", out, whole, "--safe_serialization", *merging)
    return out, whole


def predictions(out):
    return [json.loads(line) for line in (out / "predictions.jsonl").read_text().splitlines()]


def load(folder, auto_class):
    """Under LoRA, as docs/tasks.md says."""
    if not (folder / "adapter_config.json").exists():
        model, info = auto_class.from_pretrained(folder, output_loading_info=True)
        assert not info["missing_keys"]
        assert model.config.architectures == [type(model).__name__]
        return model
    config = transformers.AutoConfig.from_pretrained(folder / "base_config.json")
    base = peft.PeftConfig.from_pretrained(folder).base_model_name_or_path
    return peft.PeftModel.from_pretrained(auto_class.from_pretrained(base, config=config), folder)


@with_and_without_lora
@pytest.mark.parametrize("family", CONFIGS)
def test_a_language_model_has_the_runs_loss(tmp_path, family, lora):
    ids = torch.randint(5, 100, (6, 12), generator=torch.Generator().manual_seed(1))
    labels = ids.where(ids % 2 == 0, -100)
    rows = [
        {"input_ids": i, "labels": j} for i, j in zip(ids.tolist(), labels.tolist(), strict=True)
    ]
    out, whole = train(make_base(family, tmp_path / "base"), rows, lora)
    expected = json.loads((out / "eval_results.json").read_text())["eval_loss"]
    masks = family == "bert"
    auto_class = transformers.AutoModelForMaskedLM if masks else transformers.AutoModelForCausalLM
    for folder in (out, whole):
        loss = load(folder, auto_class)(input_ids=ids, labels=labels).loss.item()
        assert loss == pytest.approx(expected, rel=1e-5)


@with_and_without_lora
@pytest.mark.parametrize("family", CONFIGS)
def test_a_classifier_gives_the_runs_predictions_in_batches(tmp_path, family, lora):
    rows = [{"text": text, "label": LABELS[i % 3]} for i, text in enumerate(TEXTS)]
    out, whole = train(make_base(family, tmp_path / "base"), rows, lora)
    for folder in (out, whole):
        classify = transformers.pipeline(
            "text-classification",
            load(folder, transformers.AutoModelForSequenceClassification),
            tokenizer=transformers.AutoTokenizer.from_pretrained(folder),
            device="cpu",
        )
        for theirs, ours in zip(classify(TEXTS, batch_size=4), predictions(out), strict=True):
            assert theirs == {
                "label": ours["label"],
                "score": pytest.approx(ours["score"], abs=1e-5),
            }


def assert_same_cosines(base, flags):
    rows = [
        {"sentence1": text, "sentence2": TEXTS[i - 1], "score": i / 5}
        for i, text in enumerate(TEXTS)
    ]
    out, whole = train(base, rows, flags)
    for folder in (out, whole):
        model = SentenceTransformer(str(folder), device="cpu")
        first, second = (model.encode([row[f"sentence{i}"] for row in rows]) for i in (1, 2))
        cosines = model.similarity_pairwise(first, second).tolist()
        assert cosines == pytest.approx([row["score"] for row in predictions(out)], abs=1e-5)


@with_and_without_lora
@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_a_plain_model_becomes_a_sentence_encoder(tmp_path, family, lora):
    assert_same_cosines(make_base(family, tmp_path / "base"), [*lora, "--max_seq_length", 12])


def test_a_sentence_encoder_keeps_its_pooling_length_and_case(tmp_path):
    model = SentenceTransformer(str(make_base("bert", tmp_path / "plain")), device="cpu")
    model[1].pooling_mode = "cls"
    model.max_seq_length = 9
    model.save(str(tmp_path / "base"), create_model_card=False)
    settings = tmp_path / "base/sentence_bert_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"do_lower_case": True}))
    assert_same_cosines(tmp_path / "base", [])
    model = SentenceTransformer(str(tmp_path / "out"), device="cpu")
    assert (model[1].pooling_mode, model.max_seq_length) == ("cls", 9)
    assert model.encode("EBB").tolist() == model.encode("ebb").tolist()
