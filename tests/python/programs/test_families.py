"""zero_train's steps beside transformers' and PEFT's in float64, for each family and task."""

import copy
import json
import subprocess

import peft
import pytest
import torch
import transformers

from czero._ffi._load import program_path

SIZES = {
    "vocab_size": 50,
    "hidden_size": 24,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "max_position_embeddings": 32,
    "initializer_range": 0.2,
    "num_labels": 3,
    "bos_token_id": 2,
    "eos_token_id": 2,
    "pad_token_id": 1,
}
DECODER = {"intermediate_size": 40, "num_key_value_heads": 2}
ENCODER = {"intermediate_size": 40, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
LINEAR_ROPE = {"rope_type": "linear", "factor": 3.0, "rope_theta": 100.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.5, 2.0],
    "long_factor": [2.0, 5.0, 30.0],
}
GEMMA_ROPE = {"full_attention": LINEAR_ROPE, "sliding_attention": {"rope_theta": 10.0}}
FAMILIES = {
    "gpt2": {"embd_pdrop": 0, "attn_pdrop": 0, "resid_pdrop": 0},
    "llama": DECODER | {"rope_parameters": LINEAR_ROPE, "head_dim": 8, "mlp_bias": True},
    "qwen2": DECODER | {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1},
    "mistral": DECODER | {"sliding_window": 4, "head_dim": 6},
    "qwen3": DECODER
    | {
        "rope_parameters": YARN | {"rope_theta": 2.0, "beta_fast": 1.1, "beta_slow": 0.7},
        "head_dim": 12,
    },
    "gemma3_text": DECODER
    | {
        "rope_parameters": GEMMA_ROPE,
        "head_dim": 8,
        "query_pre_attn_scalar": 5,
        "sliding_window": 4,
        "sliding_window_pattern": 2,
    },
    "phi3": DECODER
    | {
        "rope_parameters": LONGROPE,
        "original_max_position_embeddings": 9,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "sliding_window": 7,
    },
    "roberta": ENCODER,
    "bert": ENCODER | {"hidden_act": "relu"},
}
STEPS = 3
RATE = 1e-2
EPSILON = 1e-4


def make_rows(task):
    draw = torch.Generator().manual_seed(0)

    def ids(length):
        return torch.randint(3, 50, (length,), generator=draw).tolist()

    if task == "sequence-classification":
        return [{"input_ids": ids(length), "label": length % 3} for length in (3, 7, 11, 4)]
    if task == "sentence-similarity":
        return [{"input_ids_a": ids(n), "input_ids_b": ids(12 - n), "score": n / 9} for n in (2, 9)]
    rows = [ids(length) for length in (6, 12, 9)]
    return [{"input_ids": row, "labels": [i if i % 3 else -100 for i in row]} for row in rows]


def loss_of(model, task, rows):
    """A row at a time, so that no padding is involved."""

    def run(ids):
        return model(input_ids=torch.tensor([ids]))[0][0]

    if task == "sentence-similarity":
        pairs = [[run(row[f"input_ids_{side}"]).mean(0) for side in "ab"] for row in rows]
        cosines = torch.stack([torch.cosine_similarity(a, b, dim=0) for a, b in pairs])
        return (cosines - torch.tensor([row["score"] for row in rows])).square().mean()
    logits = [run(row["input_ids"]) for row in rows]
    if task == "sequence-classification":
        labels = torch.tensor([row["label"] for row in rows])
        return torch.nn.functional.cross_entropy(torch.stack(logits), labels)
    shift = int(task == "causal-lm")
    labels = torch.tensor([label for row in rows for label in row["labels"][shift:]])
    predictions = torch.cat([row[: len(row) - shift] for row in logits])
    return torch.nn.functional.cross_entropy(predictions, labels)


def zero_train(folder, name, *flags):
    words = [
        *("--model_name_or_path", folder / "base", "--train_file", folder / "rows.jsonl"),
        *("--output_dir", folder / name, "--logging_steps", 1, "--save_strategy", "no"),
        *("--lr_scheduler_type", "constant", "--adam_epsilon", EPSILON, "--device", "cpu", *flags),
    ]
    command = [program_path("zero_train"), *map(str, words)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in (folder / name / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora"])
@pytest.mark.parametrize("task", ["lm", "sequence-classification", "sentence-similarity"])
@pytest.mark.parametrize("family", FAMILIES)
def test_steps_have_the_losses_and_norms_of_transformers(tmp_path, family, task, lora):
    if task == "lm":
        task = "masked-lm" if "bert" in family else "causal-lm"
    auto_class = {
        "causal-lm": transformers.AutoModelForCausalLM,
        "masked-lm": transformers.AutoModelForMaskedLM,
        "sequence-classification": transformers.AutoModelForSequenceClassification,
        "sentence-similarity": transformers.AutoModel,
    }[task]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(SIZES | FAMILIES[family]))
    model = auto_class.from_config(config)
    model.save_pretrained(tmp_path / "base")
    rows = make_rows(task)
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    flags = ["--task", task]
    if lora:
        flags += ["--lora_r", 3, "--lora_alpha", 7, "--lora_target_modules", "all-linear"]
        zero_train(tmp_path, "start", *flags, "--max_steps", 1, "--learning_rate", 0)
        model = peft.PeftModel.from_pretrained(model, tmp_path / "start", is_trainable=True)
    lines = zero_train(tmp_path, "out", *flags, "--max_steps", STEPS, "--learning_rate", RATE)

    model.double()
    optimizer = torch.optim.AdamW(model.parameters(), RATE, eps=EPSILON, weight_decay=0)
    assert len(lines) == STEPS
    for line in lines:
        optimizer.zero_grad()
        loss = loss_of(model, task, rows)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        assert line["loss"] == pytest.approx(loss.item(), rel=1e-4)
        assert line["grad_norm"] == pytest.approx(norm.item(), rel=2e-4)
