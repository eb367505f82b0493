"""One small job, for czero's Trainer on any ranks and for the plain Trainer on one."""

import gc
import json
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import transformers

import czero.hf
from training import VOCABULARY, build

E2E = Path(__file__).parents[1] / "e2e"
RECORDED_CHECKPOINT = E2E / "trainer" / "run" / "checkpoint-7"
MICRO_BATCH_ROWS = 6  # Over all ranks.
# 30 rows make an epoch of two whole steps and a half one.
ARGUMENTS = {
    "gradient_accumulation_steps": 2,
    "num_train_epochs": 2,
    "learning_rate": 1e-2,
    "adam_epsilon": 1e-4,
    "weight_decay": 0.1,
    "max_grad_norm": 0.5,
    "warmup_steps": 2,
    "lr_scheduler_type": "cosine",
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
    "per_device_eval_batch_size": 2,
}


def make_rows(count=30, seed=0):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, 13, (count,), generator=generator).tolist()
    return [{"input_ids": torch.randint(3, VOCABULARY, (n,), generator=generator)} for n in lengths]


def pad(rows):
    ids = [torch.as_tensor(row["input_ids"]) for row in rows]
    labels = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}


def make_model(kind):
    if kind != "lora":
        return build(kind)
    import peft

    return peft.get_peft_model(build("llama"), peft.LoraConfig(r=2, task_type="CAUSAL_LM"))


def make_arguments(stage, config=(), seq2seq=False, **changes):
    """A stage of None gives transformers' own."""
    sys.modules["deepspeed"] = None  # Importing it now fails, even where it is installed.
    gc.freeze()  # Or else most of a run goes to the Trainer's gc.collect().
    n_ranks = torch.distributed.get_world_size()
    options = {"per_device_train_batch_size": MICRO_BATCH_ROWS // n_ranks, **ARGUMENTS}
    options["output_dir"] = tempfile.gettempdir()
    if stage is None:
        options["use_cpu"] = not torch.cuda.is_available()
    else:
        options["deepspeed"] = {"zero_optimization": {"stage": stage}, **dict(config)}
    home = transformers if stage is None else czero.hf
    kind = home.Seq2SeqTrainingArguments if seq2seq else home.TrainingArguments
    return kind(**options | changes)


def make_trainer(stage, model="gpt2", parts=(), trainer_class=None, **changes):
    arguments = make_arguments(stage, **changes)
    kind = trainer_class or (transformers if stage is None else czero.hf).Trainer
    data = {"train_dataset": make_rows(), "eval_dataset": make_rows(7, 1), "data_collator": pad}
    model = make_model(model) if isinstance(model, str) else model
    return kind(model, arguments, **data | dict(parts))


def outcome(trainer):
    """What the run logged, and its weights."""
    history = trainer.state.log_history
    keys = ("loss", "grad_norm", "learning_rate")
    with czero.zero.GatheredParameters(trainer.model.parameters()):
        weights = {
            name: p.detach().float().tolist() for name, p in trainer.model.named_parameters()
        }
    logs = {key: [entry[key] for entry in history if key in entry] for key in keys}
    return {**logs, **weights}


def train(stage, *arguments, resume=None, **changes):
    trainer = make_trainer(stage, *arguments, **changes)
    trainer.train(resume)
    return outcome(trainer)


def assert_same(ours, theirs, tolerance=2e-5):
    def tensors(result):
        return {key: torch.tensor(value) for key, value in result.items()}

    torch.testing.assert_close(tensors(ours), tensors(theirs), rtol=tolerance, atol=tolerance)


class InOrder:
    """Goes before a Trainer among a class's bases."""

    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def pad_as_recorded(rows):
    batch = pad(rows)
    batch["labels"][:, 0] = -100
    return batch


def recorded_job():
    """The model, the data and the arguments of e2e/trainer/make.py, which DeepSpeed ran."""
    case = E2E / "reference" / "gpt2-frozen-embedding"
    model = transformers.AutoModelForCausalLM.from_pretrained(case / "model")
    model.transformer.wte.weight.requires_grad = False
    rows = [json.loads(line) for line in (case / "train.jsonl").read_text().splitlines()]
    parts = {"train_dataset": rows, "data_collator": pad_as_recorded}
    changes = {"num_train_epochs": 3, "learning_rate": 3e-3, "warmup_steps": 0.2}
    return model, parts, changes | {"adam_beta2": 0.95, "adam_epsilon": 1e-8}


def assert_as_recorded(result, keys):
    """After RECORDED_CHECKPOINT."""
    lines = (E2E / "trainer" / "metrics.jsonl").read_text().splitlines()
    for key in keys:
        assert result[key][7:] == pytest.approx([json.loads(line)[key] for line in lines], rel=1e-4)
