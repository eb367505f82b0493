"""zero_train's steps beside transformers' and PEFT's in float64, for each family and task."""

import copy
import json
import shutil
import subprocess
from pathlib import Path

import peft
import pytest
import tokenizers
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


def make_case(folder, family, task, **changes):
    """Writes a base model and rows into the folder, and returns both."""
    auto_class = {
        "causal-lm": transformers.AutoModelForCausalLM,
        "masked-lm": transformers.AutoModelForMaskedLM,
        "sequence-classification": transformers.AutoModelForSequenceClassification,
        "sentence-similarity": transformers.AutoModel,
    }[task]
    torch.manual_seed(0)
    settings = copy.deepcopy(SIZES | FAMILIES[family] | changes)
    config = transformers.AutoConfig.for_model(family, **settings)
    model = auto_class.from_config(config)
    model.save_pretrained(folder / "base")
    rows = make_rows(task)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return model, rows


def assert_same_steps(lines, model, task, rows):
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


@pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora"])
@pytest.mark.parametrize("task", ["lm", "sequence-classification", "sentence-similarity"])
@pytest.mark.parametrize("family", FAMILIES)
def test_steps_have_the_losses_and_norms_of_transformers(tmp_path, family, task, lora):
    if task == "lm":
        task = "masked-lm" if "bert" in family else "causal-lm"
    model, rows = make_case(tmp_path, family, task)

    flags = ["--task", task]
    if lora:
        flags += ["--lora_r", 3, "--lora_alpha", 7, "--lora_target_modules", "all-linear"]
        zero_train(tmp_path, "start", *flags, "--max_steps", 1, "--learning_rate", 0)
        model = peft.PeftModel.from_pretrained(model, tmp_path / "start", is_trainable=True)
    lines = zero_train(tmp_path, "out", *flags, "--max_steps", STEPS, "--learning_rate", RATE)
    assert_same_steps(lines, model, task, rows)


TIED = {"tie_word_embeddings": True}
# The family, changes to its config, the task, the targets and the modules to save.
SAVING = [
    ("llama", TIED, "causal-lm", ["q_proj", "down_proj"], ["lm_head"]),
    ("gemma3_text", TIED, "causal-lm", ["v_proj"], ["embed_tokens", "q_norm"]),
    ("gpt2", TIED, "causal-lm", ["c_proj"], ["wte", "lm_head", "h.0.mlp"]),
    ("qwen2", {}, "causal-lm", ["q_proj", "up_proj"], ["lm_head", "k_proj", "norm"]),
    ("qwen3", TIED, "sequence-classification", ["o_proj"], ["embed_tokens"]),
    ("bert", {}, "sequence-classification", ["query"], ["pooler", "LayerNorm"]),
    ("roberta", {}, "masked-lm", ["value"], ["intermediate"]),
]
each_case = pytest.mark.parametrize(
    ("family", "changes", "task", "targets", "saved"), SAVING, ids=[case[0] for case in SAVING]
)


def wrap(model, task, **settings):
    task_type = {"causal-lm": "CAUSAL_LM", "sequence-classification": "SEQ_CLS"}.get(task)
    config = peft.LoraConfig(task_type=task_type, r=3, lora_alpha=7, use_rslora=True, **settings)
    return peft.get_peft_model(model, config)


def assert_outputs_match(folder, trained, task, rows):
    """The adapter under PEFT, and its merges, give the loss of the model that PEFT trained."""
    load = type(trained.get_base_model()).from_pretrained
    models = [peft.PeftModel.from_pretrained(load(folder / "base"), folder / "out")]
    for name, flags in {"own": [], "given": ["--base", folder / "base"]}.items():
        program = program_path("zero_to_fp32")
        subprocess.run([program, folder / "out", folder / name, "--merge_lora", *flags], check=True)
        models.append(load(folder / name))
        assert task != "causal-lm" or not models[-1].config.tie_word_embeddings
    expected = loss_of(trained, task, rows).item()
    for model in models:
        assert loss_of(model, task, rows).item() == pytest.approx(expected, rel=1e-4)


@each_case
def test_flags_train_what_peft_trains(tmp_path, family, changes, task, targets, saved):
    base, rows = make_case(tmp_path, family, task, **changes)
    flags = [
        *("--task", task, "--use_peft", "--lora_r", 3, "--lora_alpha", 7, "--lora_dropout", 0),
        *("--use_rslora", "--lora_target_modules", *targets, "--lora_modules_to_save", *saved),
    ]
    zero_train(tmp_path, "start", *flags, "--max_steps", 1, "--learning_rate", 0)
    model = wrap(base, task, target_modules=targets, modules_to_save=list(saved))
    start = peft.load_peft_weights(tmp_path / "start", device="cpu")
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if ".lora_A." in name:
                parameter.copy_(start[name.replace(".default.", ".")])

    flags += ["--max_steps", STEPS, "--learning_rate", RATE, "--save_strategy", "steps"]
    assert_same_steps(zero_train(tmp_path, "out", *flags), model, task, rows)
    assert_outputs_match(tmp_path, model, task, rows)


@each_case
def test_an_adapter_of_pefts_goes_on_training(tmp_path, family, changes, task, targets, saved):
    base, rows = make_case(tmp_path, family, task, **changes)
    model = wrap(
        type(base).from_pretrained(tmp_path / "base"),
        task,
        target_modules=rf".*\.1\..*({'|'.join(targets)})",
        modules_to_save=[*saved, "absent"],
    )
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * parameter.requires_grad * torch.randn_like(parameter))
    model.save_pretrained(tmp_path / "adapter")
    given = ["--model_name_or_path", tmp_path / "adapter"]

    scoring = [*given, "--validation_file", tmp_path / "rows.jsonl", "--output_dir", tmp_path / "s"]
    subprocess.run([program_path("zero_train"), *scoring, "--device", "cpu"], check=True)
    scores = json.loads((tmp_path / "s" / "eval_results.json").read_text())
    assert scores["eval_loss"] == pytest.approx(loss_of(model, task, rows).item(), rel=1e-4)

    flags = ["--max_steps", STEPS, "--learning_rate", RATE, "--save_strategy", "steps"]
    assert_same_steps(zero_train(tmp_path, "out", *given, *flags), model, task, rows)
    assert_outputs_match(tmp_path, model, task, rows)


@pytest.mark.parametrize(
    ("shape", "named"), [("phi4-mini", "GPT2Tokenizer"), ("llama2", "LlamaTokenizer")]
)
def test_the_tokenizer_beside_an_adapter_of_phi_gives_the_ids_of_its_file(tmp_path, shape, named):
    """Phi's files name a class that splits otherwise, which only config.json overrules."""
    make_case(tmp_path, "phi3", "causal-lm")
    shapes = Path(__file__).parents[2] / "train/tokenizer/shapes"
    shutil.copy(shapes / shape / "tokenizer.json", tmp_path / "base")
    (tmp_path / "base/tokenizer_config.json").write_text(json.dumps({"tokenizer_class": named}))
    zero_train(tmp_path, "out", "--use_peft", "--max_steps", 1)

    text = "In 2024 it cost 1234567,  we'll   say\n\n  HelloWorld <s> ok"
    expected = tokenizers.Tokenizer.from_file(str(tmp_path / "base/tokenizer.json")).encode(text)
    out = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert out(text).input_ids == expected.ids
