"""The peers' side of step.py. A step is a forward and backward pass, clipping and AdamW."""

import argparse
import itertools
import json
from collections.abc import Callable
from pathlib import Path

import torch
import transformers

from peer import join_ranks, serve

LEARNING_RATE = 5e-5
FROZEN_PREFIXES = ("roberta.embeddings.", *(f"roberta.encoder.layer.{i}." for i in range(8)))

Batch = dict[str, torch.Tensor]


def pytorch_step(model: torch.nn.Module, bf16: bool) -> Callable[[Batch], None]:
    """Under autocast, frozen matrices are kept in bf16, so that no step casts them."""
    for parameter in model.parameters():
        if bf16 and not parameter.requires_grad and parameter.dim() == 2:
            parameter.data = parameter.data.bfloat16()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, LEARNING_RATE, weight_decay=0, fused=True)

    def step(batch: Batch) -> None:
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return step


def deepspeed_step(model: torch.nn.Module, rows: int) -> Callable[[Batch], None]:
    import deepspeed  # It reads the environment as it loads.

    config = {
        "train_micro_batch_size_per_gpu": rows,
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": {"lr": LEARNING_RATE}},
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": 3},
    }
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=config
    )

    def step(batch: Batch) -> None:
        engine.backward(engine(**batch).loss)
        engine.step()

    return step


def load_model(options: argparse.Namespace) -> torch.nn.Module:
    if options.frozen_roberta:
        model = transformers.AutoModelForMaskedLM.from_pretrained(options.model)
        for name, parameter in model.named_parameters():
            parameter.requires_grad = not name.startswith(FROZEN_PREFIXES)
        return model
    model = transformers.AutoModelForCausalLM.from_pretrained(
        options.model, dtype=torch.float32, use_cache=False
    )
    if options.lora_r:
        import peft

        return peft.get_peft_model(
            model, peft.LoraConfig(r=options.lora_r, target_modules="all-linear")
        )
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("rows_file", type=Path)
    parser.add_argument("rows", type=int)
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--lora_r", type=int, default=0)
    parser.add_argument("--frozen-roberta", action="store_true")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--deepspeed-ranks", type=int, default=0, help="in stage 3 and bf16")
    options = parser.parse_args()
    if options.deepspeed_ranks:
        join_ranks(options.deepspeed_ranks)

    rows = [json.loads(line) for line in options.rows_file.read_text().splitlines()]
    ids = torch.tensor([row["input_ids"] for row in rows]).split(options.rows)
    labels = torch.tensor([row.get("labels", row["input_ids"]) for row in rows]).split(options.rows)
    batches = itertools.cycle(
        {"input_ids": i, "labels": j} for i, j in zip(ids, labels, strict=True)
    )
    transformers.utils.logging.disable_progress_bar()
    transformers.utils.logging.set_verbosity_error()
    model = load_model(options).train()
    if options.compile:
        model.compile()
    step = (
        deepspeed_step(model, options.rows)
        if options.deepspeed_ranks
        else pytorch_step(model, options.bf16)
    )
    serve({"step": lambda: step(next(batches))})


if __name__ == "__main__":
    main()
