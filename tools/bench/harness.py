"""What the benchmark drivers share: the machine, child processes, timing and tables.

Drivers keep the peers' libraries out of their own process: see `Finished.peak_nbytes`.
"""

import os
import platform
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

ROOT = Path(__file__).resolve().parents[2]
MIB = 1 << 20
GIB = 1 << 30

# Idle OpenMP threads spin for a while, and must not slow the contender that comes next.
SETTLE_SECONDS = 0.05

Command = Sequence[str | Path]
Variables = Mapping[str, str]
Key = TypeVar("Key")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))


def describe_machine() -> str:
    """For example "AMD EPYC (x86_64, avx2), 2 cores, 23 GiB"."""
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    cpu = {key.strip(): value.strip() for key, _, value in lines}
    flags = cpu.get("flags", cpu.get("Features", "")).split()
    notable = ("avx2", "avx512f", "avx512_bf16", "amx_bf16", "asimd", "sve", "bf16")
    features = ", ".join([platform.machine(), *(flag for flag in notable if flag in flags)])
    memory_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / GIB
    name = cpu.get("model name", "CPU")
    return f"{name} ({features}), {usable_cores()} cores, {memory_gib:.0f} GiB"


def child_environment(threads: int | None, more: Variables | None = None) -> dict[str, str]:
    """Ours, with this interpreter's programs first on the path, as if its venv were active."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
    limits = {} if threads is None else {"OMP_NUM_THREADS": str(threads)}
    return {**os.environ, "PATH": path, **limits, **(more or {})}


def command_text(command: Command) -> str:
    return shlex.join(map(str, command))


@dataclass(frozen=True)
class Finished:
    output: str
    """Standard output and standard error together."""
    seconds: float
    peak_nbytes: int
    """Resident, in the largest of the child and the descendants that it waited for. Linux starts a
    child's count at its parent's peak, so it is never below the driver's own."""


def run_child(
    command: Command, threads: int | None = None, variables: Variables | None = None
) -> Finished:
    """Runs a command to its end. If it fails, exits with its output."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        start = time.perf_counter()
        environment = child_environment(threads, variables)
        child = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        child.returncode = os.waitstatus_to_exitcode(status)
        log.seek(0)
        output = log.read()
    if child.returncode != 0:
        sys.exit(f"{output}\n{command_text(command)} failed with status {child.returncode}")
    return Finished(output, seconds, usage.ru_maxrss * 1024)


class Worker:
    """A child that prints a line about itself, then answers each request with a number."""

    def __init__(self, command: Command, child: subprocess.Popen[str]) -> None:
        self._command = command
        self._child = child
        self.greeting = self._read_line()

    def ask(self, request: str) -> float:
        assert self._child.stdin
        print(request, file=self._child.stdin, flush=True)
        return float(self._read_line())

    def _read_line(self) -> str:
        assert self._child.stdout
        line: str = self._child.stdout.readline()
        if not line:
            sys.exit(f"{command_text(self._command)} ended with status {self._child.wait()}")
        return line.strip()


@contextmanager
def start_worker(
    command: Command, threads: int | None = None, variables: Variables | None = None
) -> Iterator[Worker]:
    pipe = subprocess.PIPE
    environment = child_environment(threads, variables)
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment) as child:
        yield Worker(command, child)


def python(script: str, *arguments: object) -> Command:
    """A script of this folder."""
    return [sys.executable, Path(__file__).parent / script, *map(str, arguments)]


def interleave(
    contenders: Mapping[Key, Callable[[], float]], rounds: int
) -> dict[Key, list[float]]:
    """Has the contenders take turns, so that a slow spell of the machine hits them all.

    Each returns its seconds. A first round, which is not counted, warms them up.
    """
    samples: dict[Key, list[float]] = {key: [] for key in contenders}
    for _ in range(1 + rounds):
        for key, measure in contenders.items():
            time.sleep(SETTLE_SECONDS)
            samples[key].append(measure())
    return {key: seconds[1:] for key, seconds in samples.items()}


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """The first column is aligned to the left, and the others, for numbers, to the right."""
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]

    def line(cells: Sequence[str]) -> str:
        numbers = map(str.rjust, cells[1:], widths[1:])
        return "| " + " | ".join([cells[0].ljust(widths[0]), *numbers]) + " |"

    return "\n".join(map(line, [header, rule, *rows]))
