"""Makes the files beside this one, with the Hugging Face Trainer and DeepSpeed on the CPU.

Usage: DS_ACCELERATOR=cpu torchrun --nproc_per_node 2 make.py
"""

import json
import shutil
import tempfile
from pathlib import Path

import torch
from accelerate import DistributedType, PartialState
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

HERE = Path(__file__).resolve().parent
CASE = HERE.parent / "reference" / "gpt2-frozen-embedding"
SAVED_STEP = 7


class TrainerInOrder(Trainer):
    def _get_train_sampler(self, *_: object) -> torch.utils.data.Sampler[int]:
        return torch.utils.data.SequentialSampler(self.train_dataset)


def pad(rows: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
    ids = [torch.tensor(row["input_ids"]) for row in rows]
    labels = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True, padding_value=-100)
    input_ids = labels.clamp(min=0)
    labels[:, 0] = -100  # Nothing predicts it, yet the Trainer would count it in the mean.
    return {"input_ids": input_ids, "labels": labels}


def write_sharded(model: torch.nn.Module) -> None:
    """The starting model as transformers 4 saved it: in two shards with an index."""
    state = model.state_dict()
    names = list(state)
    shard_of = {
        name: f"pytorch_model-0000{1 + (i > 9)}-of-00002.bin" for i, name in enumerate(names)
    }
    folder = HERE / "sharded"
    folder.mkdir(exist_ok=True)
    shutil.copyfile(CASE / "model" / "config.json", folder / "config.json")
    for shard in set(shard_of.values()):
        torch.save({name: state[name] for name in names if shard_of[name] == shard}, folder / shard)
    index = {"metadata": {}, "weight_map": shard_of}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index, indent=2))


def write_swaps() -> None:
    """Small stand-ins for the checkpoint's files, with only the fields that a test is about."""
    config = {"scheduler": {"type": "WarmupLR"}}
    swaps = {
        "deepspeed-scheduler.bin": {"hf_deepspeed_config": {"config": config}},
        "two-cycles.bin": {"lr_scheduler_type": "cosine", "lr_scheduler_kwargs": {"num_cycles": 2}},
        "scheduler-at-9.pt": {"last_epoch": 9},
    }
    (HERE / "swaps").mkdir(exist_ok=True)
    for name, value in swaps.items():
        torch.save(value, HERE / "swaps" / name)


def train(work: Path) -> None:
    arguments = TrainingArguments(
        output_dir=str(work),
        deepspeed={
            "train_micro_batch_size_per_gpu": "auto",
            "gradient_accumulation_steps": "auto",
            "gradient_clipping": "auto",
            "zero_optimization": {"stage": 2},
        },
        per_device_train_batch_size=3,
        gradient_accumulation_steps=2,
        num_train_epochs=3,
        learning_rate=3e-3,
        lr_scheduler_type="cosine",
        warmup_steps=0.2,
        weight_decay=0.1,
        adam_beta2=0.95,
        max_grad_norm=0.5,
        optim="adamw_torch",
        logging_steps=1,
        save_steps=SAVED_STEP,
        ddp_backend="gloo",
        report_to=[],
    )
    model = AutoModelForCausalLM.from_pretrained(CASE / "model")
    if arguments.process_index == 0:
        write_sharded(model)
        write_swaps()
    model.transformer.wte.weight.requires_grad = False
    lines = (CASE / "train.jsonl").read_text().splitlines()
    rows = [json.loads(line) for line in lines]
    trainer = TrainerInOrder(model=model, args=arguments, train_dataset=rows, data_collator=pad)
    trainer.train()
    if arguments.process_index == 0:
        keep(work, [entry for entry in trainer.state.log_history if "loss" in entry])


def keep(work: Path, log: list[dict[str, float]]) -> None:
    name = f"checkpoint-{SAVED_STEP}"
    unused = shutil.ignore_patterns("*.py", "rng_state*", "*.safetensors")
    shutil.rmtree(HERE / "run", ignore_errors=True)
    shutil.copytree(work / name, HERE / "run" / name, ignore=unused)
    later = [json.dumps(entry) + "\n" for entry in log if entry["step"] > SAVED_STEP]
    (HERE / "metrics.jsonl").write_text("".join(later))


if __name__ == "__main__":
    # accelerate starts DeepSpeed only where it has found a back end, and looks only for GPUs.
    PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_CPU)
    train(Path(tempfile.gettempdir()) / "trainer-run")
