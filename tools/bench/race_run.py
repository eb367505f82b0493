"""Runs one contender on one job, in a process of its own, and watches its steps and its memory.

A step's time is the period between two of the lines that a contender prints after each step. The
time of a call would miss what runs on after it returns, such as an offloaded update.
"""

import json
import math
import os
import re
import socket
import statistics
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import kernel_times
import nvml
import random_llama
from harness import MIB, ROOT, Command, Variables, child_environment, python
from race_jobs import JOBS, Job

WARM_UP_STEPS = 3
EXTRA_STEPS = 20  # zero_train is killed during these, before it writes a model of many GiB.
POLL_SECONDS = 0.05
DRAIN_SECONDS = 5
FLUSH_SECONDS = 0.5  # Longer than kernel_times.cpp keeps its records.
LOG_TAIL_LENGTH = 1500
STEP_LINE = re.compile(r"step \d+: loss ([^\s,]+)")
MERGE_LINE = re.compile(r"(\d+) of a step's \d+ micro-batches run together")


class RunError(Exception):
    """A contender did not finish its steps."""


@dataclass(frozen=True)
class Track:
    """What all runs of a race share."""

    build: Path
    device: str
    gpu: nvml.Gpu | None
    flags: Sequence[str]
    """More for zero_train."""
    timeout_seconds: float

    @property
    def recorder(self) -> Path:
        return self.build / "bench" / "libkernel_times.so"


@dataclass(frozen=True)
class Result:
    job: str
    contender: str
    ms: float
    """The median step after the warm-up."""
    gpu_mib: int | None
    """The most that was in use, less what was before the start."""
    host_mib: int
    first_step_s: float
    """From the start of the process to its first step's line."""
    loss: float | None


@dataclass(frozen=True)
class Step:
    seconds: float
    """From the start of the process."""
    loss: float


class Output:
    """What a child prints into a pipe. A thread reads it, and so times each step's line."""

    def __init__(self, pipe: int) -> None:
        self.start = time.perf_counter()
        self.lines: list[str] = []
        self.steps: list[Step] = []
        self._reader = threading.Thread(target=self._read, args=[pipe], daemon=True)
        self._reader.start()

    def _read(self, pipe: int) -> None:
        with os.fdopen(pipe, errors="replace") as lines:
            for line in lines:
                seconds = time.perf_counter() - self.start
                self.lines.append(line)
                if match := STEP_LINE.search(line):
                    self.steps.append(Step(seconds, float(match[1])))

    def drain(self) -> None:
        """For a child that has ended. Children of its own may hold the pipe open."""
        self._reader.join(DRAIN_SECONDS)

    @property
    def text(self) -> str:
        return "".join(self.lines)

    @property
    def tail(self) -> str:
        return self.text[-LOG_TAIL_LENGTH:].strip()


@dataclass
class Peaks:
    gpu_nbytes: int = 0
    """Of all processes."""
    host_nbytes: int = 0


def training_flags(job: Job, device: str, n_steps: int, folder: Path) -> Command:
    """zero_train's. It also writes the files that it names."""
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in job.make_rows()))
    (folder / "zero.json").write_text(json.dumps(job.zero_config(folder)))
    command: list[str | Path] = [
        *("--device", device),
        *("--deepspeed", folder / "zero.json", "--train_file", folder / "rows.jsonl"),
        *("--max_seq_length", str(job.tokens), "--max_steps", str(n_steps)),
        *("--shuffle", "false", "--logging_steps", "1", "--save_strategy", "no"),
        *("--output_dir", folder / "out"),
    ]
    if job.lora:
        random_llama.write_model(job.model_config, folder / "base")
        command += ["--model_name_or_path", folder / "base"]
        command += ["--lora_r", str(job.lora), "--lora_target_modules", "all-linear"]
    else:
        command += ["--config_name", folder]
    if job.only:
        command += ["--train_only", f"*{job.only}*"]
    return command


def czero_command(job: Job, track: Track, folder: Path) -> Command:
    flags = training_flags(job, track.device, job.steps + EXTRA_STEPS, folder)
    return [track.build / "bin" / "zero_train", *flags, *track.flags]


def python_variables(track: Track) -> Variables:
    """A world of one rank, as DeepSpeed needs it, and the front end of this checkout."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        free_port = server.getsockname()[1]
    inherited = child_environment(None).get("PYTHONPATH")
    variables = {
        "RANK": "0",
        "LOCAL_RANK": "0",
        "WORLD_SIZE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port),
        "CZERO_LIBRARY": str(track.build / "lib" / "libczero.so"),
        "PYTHONPATH": ":".join(filter(None, [str(ROOT / "python"), inherited])),
    }
    if track.device == "cpu":
        variables |= {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
    return variables


@contextmanager
def job_folder(job: Job) -> Iterator[Path]:
    with TemporaryDirectory(prefix="czero-race-") as name:
        (Path(name) / "config.json").write_text(json.dumps(job.model_config))
        yield Path(name)


@contextmanager
def running(
    command: Command, variables: Variables
) -> Iterator[tuple[subprocess.Popen[bytes], Output]]:
    environment = child_environment(None, {**nvml.SAME_ORDER, **variables})
    read_end, write_end = os.pipe()
    output = Output(read_end)
    with os.fdopen(write_end, "wb") as pipe:
        child = subprocess.Popen(command, stdout=pipe, stderr=pipe, env=environment)
    with child:
        try:
            yield child, output
        finally:
            child.kill()


def peak_resident_nbytes(pid: int) -> int:
    """0 once the process has ended."""
    with suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                return 1024 * int(line.split()[1])
    return 0


def watch(child: subprocess.Popen[bytes], output: Output, n_steps: int, track: Track) -> Peaks:
    """Returns once the child has logged that many steps."""
    peaks = Peaks()
    while True:
        has_ended = child.poll() is not None
        if has_ended:
            output.drain()
        else:
            peaks.host_nbytes = max(peaks.host_nbytes, peak_resident_nbytes(child.pid))
            peaks.gpu_nbytes = max(peaks.gpu_nbytes, track.gpu.used_nbytes() if track.gpu else 0)
        if len(output.steps) >= n_steps:
            return peaks
        if has_ended or time.perf_counter() - output.start > track.timeout_seconds:
            fate = f"ended with status {child.returncode}" if has_ended else "ran past --timeout"
            raise RunError(f"it {fate} after {len(output.steps)} steps\n{output.tail}")
        time.sleep(POLL_SECONDS)


def measure(name: str, contender: str, track: Track) -> Result:
    job = JOBS[name]
    with job_folder(job) as folder:
        variables: Variables = {}
        if contender == "czero":
            command = czero_command(job, track, folder)
        else:
            variables = python_variables(track)
            command = python("race_peers.py", name, contender, track.device, folder)
        idle_nbytes = track.gpu.used_nbytes() if track.gpu else 0
        with running(command, variables) as (child, output):
            peaks = watch(child, output, job.steps, track)
    steps = output.steps[: job.steps]
    periods = [b.seconds - a.seconds for a, b in pairwise(steps[WARM_UP_STEPS - 1 :])]
    return Result(
        job=name,
        contender=contender,
        ms=round(1000 * statistics.median(periods), 2),
        gpu_mib=(peaks.gpu_nbytes - idle_nbytes) // MIB if peaks.gpu_nbytes > idle_nbytes else None,
        host_mib=peaks.host_nbytes // MIB,
        first_step_s=round(steps[0].seconds, 1),
        loss=steps[-1].loss if math.isfinite(steps[-1].loss) else None,
    )


def count_passes(job: Job, log: str) -> int:
    """Of one of zero_train's steps, which may run micro-batches together."""
    merged = MERGE_LINE.search(log)
    return math.ceil(job.accumulation / int(merged[1])) if merged else job.accumulation


def profile(name: str, track: Track) -> str:
    """czero's kernels, in a run of their own, since recording slows the launches."""
    job = JOBS[name]
    with job_folder(job) as folder:
        record = folder / "spans.txt"
        record.touch()
        variables = {"CUDA_INJECTION64_PATH": str(track.recorder), "CZ_KERNEL_TIMES": str(record)}
        with running(czero_command(job, track, folder), variables) as (child, output):
            watch(child, output, job.steps, track)
            time.sleep(FLUSH_SECONDS)
        report = kernel_times.report(record.read_text(), count_passes(job, output.text))
        if report is None:
            raise RunError(
                f'too few launches of "{kernel_times.FIRST_KERNEL}" were recorded; that needs a '
                f"real GPU, and CUPTI on LD_LIBRARY_PATH\n{output.tail}"
            )
    return report
