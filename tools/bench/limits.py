"""The machine's limits: memory bandwidth, the rate of matmuls, and copying a file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import adamw
from harness import GIB, MIB, describe_machine, python, run_child, start_worker
from results import FAST_ALLOCATOR, Contender, Row, Sample, Setting, asking, speed_up, take_turns

SIDE = 3072
PRODUCT = f"{SIDE} {SIDE} {SIDE} nn"
MATMUL_FLOP = 2 * SIDE**3


def has_native_bf16() -> bool:
    """Without it, one of PyTorch's bf16 steps takes minutes."""
    return "bf16" in describe_machine()


@dataclass(frozen=True)
class Limits:
    traffic: Sample
    matmuls: dict[str, dict[str, Sample]]
    """By type, and then by library."""
    copy: Sample

    def flop_rate(self, dtype: str) -> float:
        return MATMUL_FLOP / min(sample.median for sample in self.matmuls[dtype].values())

    def __str__(self) -> str:
        rates = ", ".join(
            f"{self.flop_rate(key) / 1e9:.0f} GFLOP/s in {key}" for key in self.matmuls
        )
        return (
            f"memory {adamw.TRAFFIC_NBYTES / self.traffic.median / 1e9:.0f} GB/s; "
            f"matmuls {rates}; file copy {GIB / self.copy.median / 1e9:.1f} GB/s"
        )


def copy_file(setting: Setting) -> Sample:
    source, target = setting.folder / "source", setting.folder / "copy"
    block = os.urandom(MIB)
    with source.open("wb") as file:
        file.writelines(block for _ in range(GIB // MIB))
    seconds = []
    for _ in range(setting.rounds):
        seconds.append(run_child(["cp", "--reflink=never", source, target]).seconds)
        target.unlink()
    source.unlink()
    return Sample(seconds)


@cache
def measure(setting: Setting) -> Limits:
    programs = setting.build / "bench"
    with start_worker([programs / "bench_adamw", str(adamw.NUMEL)]) as worker:
        traffic = take_turns({"": adamw.fastest_traffic(worker)}, 3 * setting.rounds)[""]
    matmuls = {}
    with start_worker(python("peers/limits_peer.py", SIDE), variables=FAST_ALLOCATOR) as peer:
        for dtype in ["fp32", "bf16"] if has_native_bf16() else ["fp32"]:
            with start_worker([programs / "bench_matmuls", dtype]) as ours:
                contenders = {
                    "czero": asking(ours, PRODUCT, 3),
                    "PyTorch": asking(peer, dtype, 3),
                }
                matmuls[dtype] = take_turns(contenders, setting.rounds)
    return Limits(traffic, matmuls, copy_file(setting))


@contextmanager
def of_a_step(setting: Setting, dtype: str, flop: int, numel: int) -> Iterator[Contender]:
    """A step's matmuls at the rate of a large square one, and then AdamW's memory traffic."""
    programs = setting.build / "bench"
    with (
        start_worker([programs / "bench_matmuls", dtype]) as multiplier,
        start_worker([programs / "bench_adamw", str(adamw.NUMEL)]) as mover,
    ):
        multiply = asking(multiplier, PRODUCT, 5)
        move = adamw.fastest_traffic(mover)

        def measure_once() -> Sample:
            traffic = move().median * numel / adamw.NUMEL
            return Sample([traffic + t * flop / MATMUL_FLOP for t in multiply().seconds])

        yield measure_once


def rows(setting: Setting) -> Iterator[Row]:
    for dtype, samples in measure(setting).matmuls.items():
        work = f"A product of {SIDE:,} squared, {dtype}"
        yield speed_up(work, samples["czero"], "PyTorch", samples["PyTorch"], None)
