"""What the PyTorch front end costs for each parameter, on two models of about 200 small tensors.

One rank runs beside plain PyTorch's fused AdamW, and two ranks in stage 3 beside DeepSpeed.
"""

import argparse
import importlib
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from torch import nn

from front_end import RANKS, free_port
from harness import describe_machine, markdown_table, run_child

WIDTH = 64
N_WARM_UP_STEPS = 3
MODELS = ("100 linear layers", "RoBERTa, 12 layers")

Loss = Callable[[nn.Module], torch.Tensor]
Step = Callable[[], None]


def build(name: str) -> tuple[nn.Module, Loss]:
    torch.manual_seed(0)
    if name == MODELS[0]:
        inputs = torch.randn(8, WIDTH)
        layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(100)))
        return layers, lambda model: model(inputs).square().mean()
    sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_attention_heads": 4}
    config = transformers.RobertaConfig(vocab_size=500, max_position_embeddings=40, **sizes)
    ids, labels = torch.randint(3, 500, (2, 16)), torch.tensor([0, 1])
    roberta = transformers.RobertaForSequenceClassification(config)
    return roberta, lambda model: model(ids, labels=labels).loss


def pytorch_step(name: str, clips: bool) -> Step:
    model, loss = build(name)
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, lr=1e-4, fused=True)

    def step() -> None:
        loss(model).backward()
        if clips:
            nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def engine_step(name: str, library: str, stage: int) -> Step:
    model, loss = build(name)
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4}},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 2_000_000},
    }
    initialize = importlib.import_module(library).initialize
    engine, *_ = initialize(model=model, model_parameters=model.parameters(), config=config)

    def step() -> None:
        engine.backward(loss(engine))
        engine.step()

    return step


def median_seconds(steps: list[Step], count: int) -> list[float]:
    """The contenders take turns."""
    seconds: list[list[float]] = [[] for _ in steps]
    for _ in range(N_WARM_UP_STEPS + count):
        for step, times in zip(steps, seconds, strict=True):
            start = time.perf_counter()
            step()
            times.append(time.perf_counter() - start)
    return [statistics.median(times[N_WARM_UP_STEPS:]) for times in seconds]


def row(work: str, ours: float, peer: str, theirs: float) -> list[str]:
    return [work, f"{ours * 1e3:.1f} ms", f"{peer} {theirs * 1e3:.1f} ms", f"{theirs / ours:.2f}"]


def on_one_rank(name: str) -> list[list[str]]:
    steps = [engine_step(name, "czero", 2), pytorch_step(name, True), pytorch_step(name, False)]
    ours, clipped, unclipped = median_seconds(steps, 300)
    work = f"{name}, one rank"
    return [row(work, ours, "PyTorch", clipped), row(work, ours, "Without clipping", unclipped)]


def as_a_rank(library: str, path: str) -> None:
    seconds = [median_seconds([engine_step(name, library, 3)], 30)[0] for name in MODELS]
    if torch.distributed.get_rank() == 0:
        Path(path).write_text(json.dumps(seconds))


def stage_3_seconds(library: str) -> list[float]:
    """In processes of its own, because DeepSpeed replaces functions of PyTorch."""
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={RANKS}"]
    address = ["--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "seconds.json")
        run_child([*launcher, *address, __file__, "--as_a_rank", library, path], threads=1)
        seconds: list[float] = json.loads(path.read_text())
    return seconds


def on_two_ranks() -> list[list[str]]:
    times = zip(MODELS, stage_3_seconds("czero"), stage_3_seconds("deepspeed"), strict=True)
    return [row(f"{name}, stage 3", ours, "DeepSpeed", theirs) for name, ours, theirs in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--as_a_rank", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    os.environ.update(DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="")
    torch.set_num_threads(1)
    if options.as_a_rank:
        as_a_rank(*options.as_a_rank)
        return
    lines = on_two_ranks() + [line for name in MODELS for line in on_one_rank(name)]
    print(f"On {describe_machine()}\n\n{markdown_table(['', 'czero', 'Peer', 'Speed-up'], lines)}")


if __name__ == "__main__":
    main()
