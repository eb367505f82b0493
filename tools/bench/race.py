"""Times a training step on one GPU: czero, its PyTorch front end, and the peers that are installed.

Each result goes to standard error as a line of JSON once it is there, and the table to standard
output at the end. The exit status is 1 if czero or its front end failed.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path

import nvml
from harness import ROOT, describe_machine, markdown_table
from race_jobs import GPU_JOBS, JOBS, Job
from race_run import Result, RunError, Track, measure, profile

OURS = ("czero", "front-end")
PEERS = ("torch", "compile", "deepspeed")
PLAIN_PYTORCH = ("torch", "compile")
PACKAGES = ("torch", "transformers", "peft", "deepspeed", "bitsandbytes")
SEES_GPU = "import sys, torch; sys.exit(not torch.cuda.is_available())"
HEADER = [
    *("Job and contender", "ms", "/ best peer", "GPU MiB", "/ best peer"),
    *("Host MiB", "First step, s", "Last loss"),
]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"The jobs: {', '.join(JOBS)}.")
    parser.add_argument("jobs", nargs="*", metavar="JOB", help="by default all but tiny and nvme")
    parser.add_argument("--contenders", nargs="+", choices=OURS + PEERS, default=OURS + PEERS)
    parser.add_argument("--kernels", action="store_true", help="also time each of czero's kernels")
    parser.add_argument("--build", type=Path, default=ROOT / "build", help="CMake's build folder")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument(
        "--flags", type=shlex.split, default=[], help="more for zero_train, as --flags='--seed 2'"
    )
    parser.add_argument("--timeout", type=float, default=300, help="the seconds that a run gets")
    options = parser.parse_args()
    for name in options.jobs:
        if name not in JOBS:
            parser.error(f'there is no job "{name}"; choose from {", ".join(JOBS)}')
    if not (options.build / "bin" / "zero_train").exists():
        parser.error(f"{options.build} has no bin/zero_train; tools/bench/race.sh builds it")
    return options


def pytorch_obstacle(device: str) -> str | None:
    """What keeps all contenders in Python from running."""
    for package in ("torch", "transformers"):
        if not find_spec(package):
            return f"{package} is not installed"
    if device == "cuda" and subprocess.run([sys.executable, "-c", SEES_GPU]).returncode != 0:
        return "PyTorch sees no GPU"
    return None


def has_libaio_header() -> bool:
    probe = "cc $CFLAGS -E -include libaio.h -x c /dev/null"
    return subprocess.run(probe, shell=True, capture_output=True).returncode == 0


def job_obstacle(job: Job, contender: str) -> str | None:
    if contender == "deepspeed" and not find_spec("deepspeed"):
        return "deepspeed is not installed"
    if contender == "deepspeed" and job.has_8bit_state:
        return "it has no 8-bit state"
    if contender == "deepspeed" and job.ratio == "auto":
        return 'it has no "auto" ratio'
    if contender == "deepspeed" and job.offload == "nvme" and not has_libaio_header():
        return "its nvme needs libaio-dev"
    if contender in PLAIN_PYTORCH and job.offload:
        return "it has no offload"
    if contender in PLAIN_PYTORCH and job.has_8bit_state and not find_spec("bitsandbytes"):
        return "bitsandbytes is not installed"
    if contender != "czero" and job.lora and not find_spec("peft"):
        return "peft is not installed"
    return None


def describe(track: Track) -> str:
    parts = [track.gpu.name()] if track.gpu else []
    if track.device == "cuda" and (module := os.environ.get("CZ_CUDA_MODULE")):
        parts.append(f"CZ_CUDA_MODULE={module}")
    parts.append(describe_machine())
    for package in PACKAGES:
        try:
            parts.append(f"{package} {version(package)}")
        except PackageNotFoundError:
            continue
    return "; ".join(parts)


def ratio(value: float | None, rival: float | None) -> str:
    return f"{value / rival:.2f}" if value is not None and rival else ""


def table_row(result: Result, results: Sequence[Result]) -> list[str]:
    """Both ratios are to the peer that was the fastest on that job, so below 1 is better."""
    peers = [other for other in results if other.job == result.job and other.contender in PEERS]
    best = min(peers, key=lambda peer: peer.ms, default=None)
    return [
        f"{result.job}: {result.contender}",
        f"{result.ms:,.2f}",
        ratio(result.ms, best.ms if best else None),
        f"{result.gpu_mib:,}" if result.gpu_mib else "",
        ratio(result.gpu_mib, best.gpu_mib if best else None),
        f"{result.host_mib:,}",
        f"{result.first_step_s:.1f}",
        "" if result.loss is None else f"{result.loss:.3f}",
    ]


class Race:
    def __init__(self, track: Track, contenders: Sequence[str]) -> None:
        self.track = track
        self.contenders = contenders
        self.results: list[Result] = []
        self.profiles: dict[str, str] = {}
        self.skipped: dict[tuple[str, str], list[str]] = {}  # The jobs, by contender and reason.
        self.failed: list[str] = []
        self.we_failed = False
        needs_python = any(contender != "czero" for contender in contenders)
        self.python_obstacle = pytorch_obstacle(track.device) if needs_python else None

    def run(self, name: str) -> None:
        for contender in self.contenders:
            obstacle = None if contender == "czero" else self.python_obstacle
            if obstacle := obstacle or job_obstacle(JOBS[name], contender):
                self.skipped.setdefault((contender, obstacle), []).append(name)
                continue
            try:
                self.results.append(measure(name, contender, self.track))
                print(json.dumps(asdict(self.results[-1])), file=sys.stderr, flush=True)
            except RunError as error:
                self.fail(f"{contender} on {name}", error, contender in OURS)

    def time_kernels(self, name: str) -> None:
        try:
            self.profiles[name] = profile(name, self.track)
        except RunError as error:
            self.fail(f"the kernels' times on {name}", error, is_ours=True)

    def fail(self, what: str, error: RunError, is_ours: bool) -> None:
        print(f"FAILED: {what}: {error}", file=sys.stderr, flush=True)
        self.failed.append(what)
        self.we_failed |= is_ours

    def report(self) -> Iterator[str]:
        yield f"{describe(self.track)}\n"
        yield markdown_table(HEADER, [table_row(result, self.results) for result in self.results])
        for name, kernels in self.profiles.items():
            yield f"\n## {name}\n{kernels}"
        yield ""
        for (contender, obstacle), names in self.skipped.items():
            yield f"Skipped {contender}, since {obstacle}: {', '.join(names)}"
        for what in self.failed:
            yield f"FAILED: {what}"


def main() -> None:
    options = parse_options()
    gpu = nvml.first_visible_gpu() if options.device == "cuda" else None
    track = Track(options.build.resolve(), options.device, gpu, options.flags, options.timeout)
    if options.kernels and not track.recorder.exists():
        sys.exit(f"--kernels needs {track.recorder}; build the target kernel_times, with CUPTI")

    race = Race(track, options.contenders)
    for name in options.jobs or GPU_JOBS:
        race.run(name)
        if options.kernels:
            race.time_kernels(name)
    print("\n".join(race.report()).rstrip())
    sys.exit(race.we_failed)


if __name__ == "__main__":
    main()
