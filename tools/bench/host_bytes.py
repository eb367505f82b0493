"""The bytes that offload moves through the host's memory, for each parameter and step.

The race's BioMedLM jobs run on the simulated GPU, with a model a sixteenth as wide. The simulator
counts the copies each way, and bench_host_bytes what the host's kernels read and write. Caches are
not modelled. A steady step is the difference between two runs.
"""

import argparse
import json
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from harness import MIB, ROOT, markdown_table, run_child
from race_jobs import BIOMEDLM, Job
from race_run import count_passes, job_folder, training_flags
from results import Row, Setting

TARGET = 34
GPU_RESERVE_NBYTES = 256 * MIB  # What zero_train leaves to CUDA.
JOB = replace(BIOMEDLM, model="biomedlm-small", tokens=16)


@dataclass(frozen=True)
class Run:
    log: str
    counters: dict[str, int]

    @property
    def numel(self) -> int:
        match = re.search(r"model: .*, ([\d,]+) parameters", self.log)
        assert match, self.log
        return int(match[1].replace(",", ""))


@dataclass(frozen=True)
class Traffic:
    """In bytes a parameter and step."""

    work: str
    down: float
    kernels: float
    up: float
    target: int | None

    @property
    def total(self) -> float:
        """To a tenth, which drops the tokens and the padding: they do not grow with the model."""
        return round(self.down + self.kernels + self.up, 1)


def simulator(build: Path) -> Path:
    return build / "tests" / "libczero_cuda_sim.so"


def train(build: Path, job: Job, n_steps: int, gpu_nbytes: int | None) -> Run:
    with job_folder(job) as folder:
        variables = {"CZ_CUDA_MODULE": str(simulator(build)), "CZ_SIM_REPORT": str(folder)}
        if gpu_nbytes:
            variables["CZ_SIM_MEMORY"] = str(gpu_nbytes)
        flags = training_flags(job, "cuda", n_steps, folder)
        log = run_child([build / "bench" / "bench_host_bytes", *flags], 1, variables).output
        counters = json.loads((folder / "gpu0.json").read_text())
    return Run(log, {**counters, "kernel_nbytes": int(log.split()[-1])})


def count(
    build: Path, work: str, job: Job, target: int | None = None, gpu_nbytes: int | None = None
) -> Traffic:
    short, long = (train(build, job, n_steps, gpu_nbytes) for n_steps in (2, 3))
    if "skipped" in long.log:
        sys.exit(f"{long.log}\n{work}: a step was skipped, so it moved less than a steady one")
    if gpu_nbytes and count_passes(job, long.log) != job.accumulation:
        sys.exit(f"{long.log}\n{work}: they ran together; correct GPU_RESERVE_NBYTES")
    down, kernels, up = (
        (long.counters[name] - short.counters[name]) / long.numel
        for name in ("downloaded_nbytes", "kernel_nbytes", "uploaded_nbytes")
    )
    return Traffic(work, down, kernels, up, target)


def measure(build: Path, only_target: bool = False) -> Iterator[Traffic]:
    yield count(build, "BioMedLM's config", JOB, TARGET)
    if only_target:
        return
    yield count(build, "8-bit state", replace(JOB, has_8bit_state=True))
    yield count(build, "a ratio of 0.5", replace(JOB, ratio=0.5))
    too_few_nbytes = GPU_RESERVE_NBYTES + train(build, JOB, 1, None).counters["peak_nbytes"] - 1
    yield count(build, "no room to merge micro-batches", JOB, gpu_nbytes=too_few_nbytes)


def rows(setting: Setting) -> Iterator[Row]:
    if not simulator(setting.build).exists():
        print("Skipped the host's bytes, since the simulated GPU is not built", file=sys.stderr)
        return
    for traffic in measure(setting.build):
        yield Row(
            f"The host's bytes a parameter and step: {traffic.work}",
            f"{traffic.total:.1f}",
            "a budget of",
            str(TARGET),
            traffic.total / TARGET,
            1 if traffic.target else None,
            is_share=True,
            lower_is_better=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=ROOT / "build", help="CMake's build folder")
    parser.add_argument("--only-target", action="store_true", help="only BioMedLM's own config")
    options = parser.parse_args()
    build = options.build.resolve()
    if not simulator(build).exists():
        parser.error(f"{build} has no simulated GPU; tests/sim/README.md says what it needs")

    results = list(measure(build, options.only_target))
    cells = [
        [t.work, *(f"{nbytes:.2f}" for nbytes in (t.down, t.kernels, t.up)), f"{t.total:.1f}"]
        for t in results
    ]
    print(markdown_table(["Job", "From the GPU", "Kernels", "To the GPU", "In all"], cells))
    if any(t.target and t.total > t.target for t in results):
        sys.exit(f"BioMedLM's config moves more than {TARGET} bytes a parameter and step")


if __name__ == "__main__":
    main()
