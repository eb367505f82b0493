"""The engine alone, from gradients to new weights: 100M parameters in 50 tensors, in bf16."""

import json
from collections.abc import Iterator
from functools import partial

from harness import Command, python, run_child, start_worker, usable_cores
from results import (
    FAST_ALLOCATOR,
    Contender,
    Row,
    Sample,
    Setting,
    asking,
    peer_peak_nbytes,
    share_of_memory,
    speed_up,
    take_turns,
)

N_TENSORS = 50
NUMEL = 2_000_000
STEPS = 5
MPIRUN = ("mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n")


def config_text(stage: int) -> str:
    return json.dumps(
        {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": 1.0,
            "bf16": {"enabled": True},
            "optimizer": {"type": "AdamW", "params": {"lr": 1e-4}},
            "zero_optimization": {"stage": stage, "offload_optimizer": {"device": "cpu"}},
        }
    )


def measure_ours(
    setting: Setting, stage: int, n_ranks: int, n_tensors: int = N_TENSORS, numel: int = NUMEL
) -> Sample:
    """The first step, which touches the memory, is not counted."""
    launcher: Command = [*MPIRUN, str(n_ranks)] if n_ranks > 1 else []
    sizes = map(str, (n_tensors, numel, 1 + STEPS))
    command = [*launcher, setting.build / "bench" / "bench_gradients", config_text(stage), *sizes]
    finished = run_child(command, max(usable_cores() // n_ranks, 1))
    return Sample([float(word) for word in finished.output.split()[-STEPS:]], finished.peak_nbytes)


def rows(setting: Setting) -> Iterator[Row]:
    for stage, n_ranks in ((2, 1), (2, 2), (3, 2)):
        threads = max(usable_cores() // n_ranks, 1)
        command = python("peers/gradients_peer.py", config_text(stage), N_TENSORS, NUMEL, n_ranks)
        with start_worker(command, threads, FAST_ALLOCATOR) as peer:
            contenders: dict[str, Contender] = {
                "ours": partial(measure_ours, setting, stage, n_ranks),
                "peer": asking(peer, "step", 3),
            }
            samples = take_turns(contenders, setting.rounds)
        ranks = "one rank" if n_ranks == 1 else "two ranks"
        work = f"Gradients to weights, stage {stage} with offload, {ranks}"
        yield speed_up(work, samples["ours"], "DeepSpeed", samples["peer"], 4)
        if n_ranks == 1:
            theirs = peer_peak_nbytes(command, threads)
            yield share_of_memory(samples["ours"].peak_nbytes, "DeepSpeed", theirs, 0.5)
