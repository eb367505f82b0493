"""The race's contenders in Python. After each step they print a line like zero_train's."""

import argparse
import importlib
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import transformers

from race_jobs import JOBS, LEARNING_RATE, MAX_GRAD_NORM, Job, Json

ENGINES = {"deepspeed": "deepspeed", "front-end": "czero"}
PAD_ID = 1

Batch = dict[str, torch.Tensor]
Step = Callable[[Sequence[Batch]], torch.Tensor]
"""Takes a step's micro-batches, and returns the last one's loss."""


def dtype_of(job: Job) -> torch.dtype:
    return torch.bfloat16 if job.dtype == "bf16" else torch.float16


def is_mostly_frozen(job: Job) -> bool:
    return bool(job.only or job.lora)


def trainable(model: torch.nn.Module) -> list[torch.nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def build_model(job: Job, contender: str, folder: Path, device: str) -> torch.nn.Module:
    """In fp32 only where autocast needs the weights to be their own masters."""
    kind = transformers.AutoModelForCausalLM
    if job.ragged:
        kind = transformers.AutoModelForSequenceClassification
    config = transformers.AutoConfig.from_pretrained(folder, use_cache=False)
    is_narrow = is_mostly_frozen(job) or contender in ENGINES
    with torch.device(device):
        model = kind.from_config(config, dtype=dtype_of(job) if is_narrow else torch.float32)
    if job.lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=job.lora, target_modules="all-linear"))
    if job.only:
        for name, parameter in model.named_parameters():
            parameter.requires_grad = job.only in name
    return model.train()


def engine_step(job: Job, model: torch.nn.Module, library: str, folder: Path) -> Step:
    engine, *_ = importlib.import_module(library).initialize(
        model=model, model_parameters=trainable(model), config=job.zero_config(folder, library)
    )

    def step(batches: Sequence[Batch]) -> torch.Tensor:
        for batch in batches:
            loss = engine(**batch).loss
            engine.backward(loss)
            engine.step()
        return loss

    return step


def compiled(job: Job, model: torch.nn.Module) -> torch.nn.Module:
    if not is_mostly_frozen(job):
        return torch.compile(model, dynamic=job.ragged or None)
    # These are the deep models. A layer at a time, 32 like layers compile once.
    for module in model.modules():
        if type(module).__name__.endswith("DecoderLayer"):
            module.compile()
    return model


def pytorch_step(job: Job, model: torch.nn.Module, device: str) -> Step:
    parameters = trainable(model)
    if job.has_8bit_state:
        bitsandbytes = importlib.import_module("bitsandbytes")
        optimizer = bitsandbytes.optim.AdamW8bit(parameters, lr=LEARNING_RATE)
    else:
        optimizer = torch.optim.AdamW(parameters, lr=LEARNING_RATE, fused=True)

    def step(batches: Sequence[Batch]) -> torch.Tensor:
        for batch in batches:
            with torch.autocast(device, dtype_of(job)):
                loss = model(**batch).loss
            loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def collate(job: Job, rows: Sequence[Json], device: str) -> Batch:
    tensors = [torch.tensor(row["input_ids"]) for row in rows]
    ids = torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=PAD_ID)
    ids = ids.to(device)
    if not job.ragged:
        return {"input_ids": ids, "labels": ids}
    labels = torch.tensor([row["label"] for row in rows]).to(device)
    return {"input_ids": ids, "attention_mask": ids != PAD_ID, "labels": labels}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("contender", choices=["torch", "compile", *ENGINES])
    parser.add_argument("device")
    parser.add_argument("folder", type=Path, help="has the model's config.json")
    options = parser.parse_args()

    job = JOBS[options.job]
    model = build_model(job, options.contender, options.folder, options.device)
    if options.contender in ENGINES:
        step = engine_step(job, model, ENGINES[options.contender], options.folder)
    else:
        model = compiled(job, model) if options.contender == "compile" else model
        step = pytorch_step(job, model, options.device)

    rows = list(job.make_rows())
    starts = range(0, len(rows), job.rows)
    batches = [collate(job, rows[i : i + job.rows], options.device) for i in starts]
    for i in range(job.steps):
        loss = step(batches[i * job.accumulation : (i + 1) * job.accumulation]).item()
        print(f"step {i + 1}: loss {loss:.4f}", flush=True)


if __name__ == "__main__":
    main()
