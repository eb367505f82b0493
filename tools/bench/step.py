"""Whole training steps of real models, with their dropout, beside PyTorch and DeepSpeed."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import limits
from harness import Command, Variables, describe_machine, python, start_worker, usable_cores
from results import (
    FAST_ALLOCATOR,
    Contender,
    Row,
    Sample,
    Setting,
    asking,
    peer_peak_nbytes,
    share_of_memory,
    share_of_speed,
    share_of_time,
    speed_up,
    take_turns,
)
from training import ROWS, TOKENS, Trainer

STEPS = 4
PEER_STEPS = 2
BF16 = ["--bf16"] if limits.has_native_bf16() else []
DTYPE = "bf16" if BF16 else "fp32"
FROZEN_ROBERTA = ["--freeze", "*.embeddings.*", "--freeze", "*.layer.[0-7].*"]
AVX2_ONLY = {
    "CZ_ISA": "avx2",
    "DNNL_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}

# distilgpt2 has six blocks of 12 x 768^2 weights, and a head of 50,257 x 768. Each costs a token
# two operations in the forward, and four in the backward.
PARAMETERS = 81_912_576
STEP_FLOP = 6 * (6 * 12 * 768**2 + 50257 * 768) * ROWS * TOKENS


def distilgpt2(setting: Setting) -> Trainer:
    return Trainer(setting.build / "bin" / "zero_train", setting.folder)


def peer_command(trainer: Trainer, *flags: str) -> Command:
    return python("peers/step_peers.py", trainer.model, trainer.rows_file, trainer.rows, *flags)


def race(
    setting: Setting,
    ours: Mapping[str, Contender],
    peers: Mapping[str, Command],
    n_ranks: int = 1,
    variables: Variables | None = None,
) -> dict[str, Sample]:
    threads = max(usable_cores() // n_ranks, 1)
    environment = {**FAST_ALLOCATOR, **(variables or {})}
    contenders = dict(ours)
    with ExitStack() as workers:
        for name, command in peers.items():
            worker = workers.enter_context(start_worker(command, threads, environment))
            contenders[name] = asking(worker, "step", PEER_STEPS)
        return take_turns(contenders, setting.rounds)


def pytorch(trainer: Trainer, *flags: str) -> dict[str, Command]:
    return {
        "PyTorch": peer_command(trainer, *flags),
        "torch.compile": peer_command(trainer, *flags, "--compile"),
    }


def beside_pytorch(work: str, samples: Mapping[str, Sample], target: float) -> Row:
    """Whether compiling helps depends on the model, so the rival is the faster way."""
    rival = min("PyTorch", "torch.compile", key=lambda name: samples[name].median)
    return speed_up(work, samples["ours"], rival, samples[rival], target)


def one_rank(setting: Setting) -> Iterator[Row]:
    trainer = distilgpt2(setting)
    peers = pytorch(trainer, *BF16)
    with limits.of_a_step(setting, DTYPE, STEP_FLOP, PARAMETERS) as limit:
        contenders: dict[str, Contender] = {
            "ours": partial(trainer.sample, STEPS, *BF16),
            "limit": limit,
        }
        samples = race(replace(setting, rounds=2 * setting.rounds), contenders, peers)
    ours = samples["ours"]
    yield beside_pytorch(f"distilgpt2, 4 x 128, {DTYPE}", samples, 2.5)
    yield share_of_speed("its speed", ours, "limit", samples["limit"], 0.75)
    theirs = peer_peak_nbytes(peers["PyTorch"], usable_cores())
    yield share_of_memory(ours.peak_nbytes, "PyTorch", theirs, 0.75)


def two_ranks(setting: Setting) -> Iterator[Row]:
    trainer = distilgpt2(setting)
    sample = partial(trainer.sample, STEPS, "--bf16", "--nproc", "2", n_micro_batches=2)
    ours = {stage: partial(sample, "--zero_stage", stage) for stage in ("3", "0")}
    command = peer_command(trainer, "--deepspeed-ranks", "2")
    samples = race(setting, ours, {"DeepSpeed": command} if BF16 else {}, 2)
    work = "distilgpt2 on two ranks, stage 3, bf16"
    if BF16:
        yield speed_up(work, samples["3"], "DeepSpeed", samples["DeepSpeed"], 3)
        theirs = peer_peak_nbytes(command, max(usable_cores() // 2, 1))
        yield share_of_memory(samples["3"].peak_nbytes, "DeepSpeed", theirs, 0.6)
    yield share_of_time(samples["3"], "stage 0", samples["0"], 1.1)


def long_rows(setting: Setting) -> Iterator[Row]:
    trainer = replace(distilgpt2(setting), rows=1, tokens=1024)
    ours = {"ours": partial(trainer.sample, STEPS, *BF16)}
    samples = race(setting, ours, pytorch(trainer, *BF16))
    yield beside_pytorch(f"distilgpt2, 1 x 1,024, {DTYPE}", samples, 2)


def lora(setting: Setting) -> Iterator[Row]:
    trainer = replace(distilgpt2(setting), model="HuggingFaceTB/SmolLM2-135M")
    flags = [*BF16, "--lora_r", "8"]
    ours = {"ours": partial(trainer.sample, STEPS, *flags, "--lora_target_modules", "all-linear")}
    samples = race(setting, ours, pytorch(trainer, *flags))
    yield beside_pytorch(f"SmolLM2-135M with LoRA, 4 x 128, {DTYPE}", samples, 2)


def frozen(setting: Setting) -> Iterator[Row]:
    trainer = replace(distilgpt2(setting), model="FacebookAI/roberta-base", rows=8, masks=True)
    ours = {
        "ours": partial(trainer.sample, STEPS, *BF16, *FROZEN_ROBERTA),
        "unfrozen": partial(trainer.sample, STEPS, *BF16),
    }
    samples = race(setting, ours, pytorch(trainer, *BF16, "--frozen-roberta"))
    yield beside_pytorch(f"RoBERTa, 8 layers frozen, 8 x 128, {DTYPE}", samples, 2)
    yield share_of_time(samples["ours"], "unfrozen", samples["unfrozen"], 0.6)


def in_fp32(setting: Setting) -> Iterator[Row]:
    trainer = distilgpt2(setting)
    # With the cache of an AVX-512 run, torch.compile's AVX2 step aborts.
    avx2 = {**AVX2_ONLY, "TORCHINDUCTOR_CACHE_DIR": str(setting.folder / "avx2")}
    choices = {"": {}, ", AVX2 only": avx2} if "avx512f" in describe_machine() else {"": {}}
    for remark, variables in choices.items():
        ours = {"ours": partial(trainer.sample, STEPS, variables=variables)}
        samples = race(setting, ours, pytorch(trainer), variables=variables)
        yield beside_pytorch(f"distilgpt2, 4 x 128, fp32{remark}", samples, 1)


def pipeline(setting: Setting) -> Iterator[Row]:
    """Two stages can take 8 micro-batches in 9/16 of the time of one rank with the same threads."""
    trainer = replace(distilgpt2(setting), rows=1)
    threads = {"OMP_NUM_THREADS": str(max(usable_cores() // 2, 1))}
    flags = [*BF16, "--gradient_accumulation_steps", "8"]
    sample = partial(trainer.sample, PEER_STEPS, *flags, n_micro_batches=8, variables=threads)
    contenders = {"one": sample, "two": partial(sample, "--nproc", "2", "--pipeline_stages", "2")}
    samples = take_turns(contenders, setting.rounds)
    allowed = Sample([seconds * 9 / 16 for seconds in samples["one"].seconds])
    yield share_of_speed(
        "Two pipeline stages, 8 micro-batches of 128", samples["two"], "schedule", allowed, 0.8
    )
