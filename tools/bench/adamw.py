"""One AdamW step of 100M parameters, beside the memory's limit, DeepSpeed and PyTorch.

Gradients come in and weights go out in 16 bits. Masters and moments are fp32, and then 8-bit.
"""

from collections.abc import Iterator
from dataclasses import replace

from harness import Command, Variables, Worker, describe_machine, python, start_worker
from results import Contender, Row, Setting, asking, share_of_speed, speed_up, take_turns

NUMEL = 100_000_000
# The gradient is read and the weight written. The master and two moments are both.
TRAFFIC_NBYTES = NUMEL * (2 + 2 + 3 * 8)


def fastest_traffic(worker: Worker) -> Contender:
    """The same memory traffic with no arithmetic, in the best of the worker's ways."""
    ways = [f"traffic {way}" for way in range(int(worker.greeting.split()[-1]))]
    return asking(worker, min(ways, key=lambda way: min(worker.ask(way) for _ in range(3))), 1)


def kernel_rows(command: Command, variables: Variables, rounds: int) -> Iterator[Row]:
    with start_worker(command, variables=variables) as ours:
        contenders = {name: asking(ours, name, 1) for name in ("fused", "8-bit")}
        samples = take_turns({"limit": fastest_traffic(ours)} | contenders, rounds)
    work = f"AdamW, 100M parameters, {ours.greeting.split()[0]}, {command[-1]}"
    yield share_of_speed(work, samples["fused"], "limit", samples["limit"], 0.92)
    row = speed_up("with 8-bit state", samples["8-bit"], "fp32 state", samples["fused"], 1.5)
    yield replace(row, is_beside_czero=True)


def rows(setting: Setting) -> Iterator[Row]:
    command: Command = [setting.build / "bench" / "bench_adamw", str(NUMEL)]
    has_both = "avx512f" in describe_machine()
    for variables in [{"CZ_ISA": "avx512"}, {"CZ_ISA": "avx2"}] if has_both else [{}]:
        for dtype in ("bf16", "fp16"):
            yield from kernel_rows([*command, dtype], variables, 10 * setting.rounds)

    with (
        start_worker(command) as ours,
        start_worker(python("peers/adamw_peers.py", NUMEL)) as peers,
    ):
        names = ("DeepSpeed", "PyTorch")
        contenders = {name: asking(peers, name, 1) for name in names}
        samples = take_turns({"ours": asking(ours, "clipped", 1)} | contenders, 5 * setting.rounds)
    for name in names:
        yield speed_up("The same, with clipping", samples["ours"], name, samples[name], None)
