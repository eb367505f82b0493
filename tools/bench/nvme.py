"""The engine's update with its state on a disk, beside fio moving as many bytes there and back.

The update's time includes the gradients' norm. Where the same update with its state in RAM takes
longer than fio, the CPU is the limit. The disk is that of $TMPDIR.
"""

import json
import shutil
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from harness import MIB, run_child
from results import FAST_ALLOCATOR, Row, Sample, Setting, share_of_speed, speed_up, take_turns

N_TENSORS = 4
NUMEL = 16 * MIB
STEPS = 4
# Of a parameter. 8-bit state has two fp32 scales for each 32, and its weights stay in RAM.
STATE_NBYTES = {"fp32": 12, "8bit": 3 + 8 / 32}
# The size of a request in MiB, and how many are under way.
FIO_WAYS = [(1, 32), (4, 8), (4, 64)]


def config_text(state: str, offload: dict[str, str]) -> str:
    return json.dumps(
        {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": 1.0,
            "bf16": {"enabled": True},
            "optimizer": {"type": "AdamW", "params": {"lr": 1e-4}},
            "zero_optimization": {"stage": 2, "offload_optimizer": offload},
            "czero": {"optimizer_state": state},
        }
    )


def measure_ours(setting: Setting, state: str, offload: dict[str, str]) -> Sample:
    """The first step, whose writes are the first to their blocks, is not counted."""
    program = setting.build / "bench" / "bench_gradients"
    sizes = map(str, (N_TENSORS, NUMEL, 1 + STEPS))
    output = run_child([program, config_text(state, offload), *sizes, "update"]).output
    return Sample([float(word) for word in output.split()[-STEPS:]])


def measure_fio(path: Path, nbytes: int, request_mib: int, depth: int) -> Sample:
    """The time to read `nbytes` and write as many, in turns, in a file that fio has filled."""
    options = {
        "name": "limit",
        "filename": path,
        "size": nbytes,
        "loops": 2 * STEPS,  # A loop reads half of the file, and writes the other half.
        "rw": "readwrite",
        "bs": request_mib * MIB,
        "iodepth": depth,
        "ioengine": "io_uring",
        "direct": 1,
        "output-format": "json",
    }
    command = ["fio", *(f"--{key}={value}" for key, value in options.items())]
    output = run_child(command, variables=FAST_ALLOCATOR).output  # Huge pages speed it up.
    job = json.loads(output[output.index("{") :])["jobs"][0]
    return Sample([2 * nbytes / (job["read"]["bw_bytes"] + job["write"]["bw_bytes"])])


def rows(setting: Setting) -> Iterator[Row]:
    if not shutil.which("fio"):
        sys.exit("fio is missing; `tools/packages.sh bench` installs it")
    path = setting.folder / "fio"
    offloads = {
        "disk": {"device": "nvme", "nvme_path": str(setting.folder)},
        "RAM": {"device": "cpu"},
    }
    for state, width in STATE_NBYTES.items():
        nbytes = int(N_TENSORS * NUMEL * width)
        ways = {str(way): partial(measure_fio, path, nbytes, *way) for way in FIO_WAYS}
        ours = {key: partial(measure_ours, setting, state, offloads[key]) for key in offloads}
        samples = take_turns(ours | ways, setting.rounds)
        path.unlink()
        limit = min((samples[way] for way in ways), key=lambda sample: sample.median)
        rate = 2 * nbytes / limit.median
        work = f"The update of 67M parameters, {state} state on a disk of {rate / 1e9:.1f} GB/s"
        yield share_of_speed(work, samples["disk"], "fio", limit, 0.8)
        yield speed_up("The same", samples["disk"], "state in RAM", samples["RAM"], None)
