"""Samples of contenders that take turns, and the rows of the results."""

import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from harness import MIB, SETTLE_SECONDS, Command, Variables, Worker, markdown_table, start_worker


@dataclass(frozen=True)
class Setting:
    build: Path
    folder: Path
    """Scratch space."""
    rounds: int


@dataclass
class Sample:
    seconds: list[float] = field(default_factory=list)
    peak_nbytes: int = 0

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def __str__(self) -> str:
        """The median, and half of the distance between the quartiles."""
        low, _, high = statistics.quantiles(self.seconds * 2, n=4, method="inclusive")
        size = f"{self.median * 1e3:.0f} ms" if self.median < 1 else f"{self.median:.2f} s"
        return f"{size} ±{(high - low) / 2 / self.median:.0%}"


Contender = Callable[[], Sample]


def take_turns(contenders: Mapping[str, Contender], rounds: int) -> dict[str, Sample]:
    """So that a slow spell of the machine hits them all."""
    totals = {name: Sample() for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            time.sleep(SETTLE_SECONDS)
            sample = measure()
            totals[name].seconds += sample.seconds
            totals[name].peak_nbytes = max(totals[name].peak_nbytes, sample.peak_nbytes)
    return totals


def asking(worker: Worker, request: str, count: int) -> Contender:
    """The first request, which warms the worker up, is not counted."""
    worker.ask(request)
    return lambda: Sample([worker.ask(request) for _ in range(count)])


# A peer's best allocator for speed keeps freed memory, in huge pages. It takes more of it, so a
# peer's peak is measured apart, with the default one.
FAST_ALLOCATOR = {
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0"
    f":glibc.malloc.trim_threshold={1 << 40}"
}


def peer_peak_nbytes(command: Command, threads: int, variables: Variables | None = None) -> int:
    with start_worker(command, threads, variables) as worker:
        for _ in range(2):
            worker.ask("step")
        return int(worker.ask("peak"))


@dataclass(frozen=True)
class Row:
    work: str
    ours: str
    rival: str
    theirs: str
    ratio: float
    target: float | None
    is_share: bool = False
    """The ratio is shown in percent."""
    lower_is_better: bool = False
    is_beside_czero: bool = False
    """The rival is another of czero's settings, and no peer."""

    def cells(self) -> list[str]:
        def show(ratio: float) -> str:
            return f"{ratio:.0%}" if self.is_share else f"{ratio:.2f}".rstrip("0").rstrip(".") + "x"

        verdict = ""
        if self.target is not None:
            met = self.ratio <= self.target if self.lower_is_better else self.ratio >= self.target
            verdict = f"{show(self.target)}, {'met' if met else '**missed**'}"
        return [self.work, self.ours, f"{self.rival} {self.theirs}", show(self.ratio), verdict]


def speed_up(work: str, ours: Sample, rival: str, theirs: Sample, target: float | None) -> Row:
    return Row(work, str(ours), rival, str(theirs), theirs.median / ours.median, target)


def share_of_speed(work: str, ours: Sample, rival: str, theirs: Sample, target: float) -> Row:
    return Row(work, str(ours), rival, str(theirs), theirs.median / ours.median, target, True)


def share_of_time(ours: Sample, rival: str, theirs: Sample, target: float) -> Row:
    ratio = ours.median / theirs.median
    return Row("its time", str(ours), rival, str(theirs), ratio, target, True, True)


def share_of_memory(ours: int, rival: str, theirs: int, target: float | None) -> Row:
    sizes = [f"{nbytes / MIB:,.0f} MiB" for nbytes in (ours, theirs)]
    return Row("its memory", sizes[0], rival, sizes[1], ours / theirs, target, True, True)


def collect(rows: Iterable[Row]) -> list[Row]:
    """Shows each as it comes, since all take minutes."""
    collected = []
    for row in rows:
        print(" | ".join(row.cells()), file=sys.stderr, flush=True)
        collected.append(row)
    return collected


def table_of(rows: Sequence[Row]) -> str:
    header = ["Work", "czero", "Beside", "Ratio", "Target"]
    return markdown_table(header, [row.cells() for row in rows])
