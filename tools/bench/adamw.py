"""One AdamW step of 100M parameters, beside the memory's limit, DeepSpeed and PyTorch.

Gradients come in and weights go out as bf16; masters and moments are fp32.
"""

from collections.abc import Iterator

from harness import Command, Worker, describe_machine, python, start_worker
from results import Contender, Row, Setting, asking, share_of_speed, speed_up, take_turns

NUMEL = 100_000_000
# The gradient is read and the weight written. The master and two moments are both.
TRAFFIC_NBYTES = NUMEL * (2 + 2 + 3 * 8)


def fastest_traffic(worker: Worker) -> Contender:
    """The same memory traffic with no arithmetic, in the best of the worker's ways."""
    ways = [f"traffic {way}" for way in range(int(worker.greeting.split()[-1]))]
    return asking(worker, min(ways, key=lambda way: min(worker.ask(way) for _ in range(3))), 1)


def rows(setting: Setting) -> Iterator[Row]:
    command: Command = [setting.build / "bench" / "bench_adamw", str(NUMEL)]
    has_both = "avx512f" in describe_machine()
    for variables in [{"CZ_ISA": "avx512"}, {"CZ_ISA": "avx2"}] if has_both else [{}]:
        with start_worker(command, variables=variables) as ours:
            contenders = {"limit": fastest_traffic(ours), "ours": asking(ours, "fused", 1)}
            samples = take_turns(contenders, 10 * setting.rounds)
        work = f"AdamW, 100M parameters, {ours.greeting.split()[0]}"
        yield share_of_speed(work, samples["ours"], "limit", samples["limit"], 0.92)

    with (
        start_worker(command) as ours,
        start_worker(python("peers/adamw_peers.py", NUMEL)) as peers,
    ):
        names = ("DeepSpeed", "PyTorch")
        contenders = {name: asking(peers, name, 1) for name in names}
        samples = take_turns({"ours": asking(ours, "clipped", 1)} | contenders, 5 * setting.rounds)
    for name in names:
        yield speed_up("The same, with clipping", samples["ours"], name, samples[name], None)
