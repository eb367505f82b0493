"""The race of tools/bench, as far as it runs without a GPU."""

import importlib
import json
import math
import subprocess
import sys
from pathlib import Path

import pytest

from czero._ffi._load import program_path

BENCH = Path(__file__).parents[3] / "tools" / "bench"


def race(*arguments):
    build = program_path("zero_train").parents[1]
    command = [sys.executable, BENCH / "race.py", "--build", build, "--device", "cpu", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_czero_is_timed_beside_a_peer():
    finished = race("tiny-lora", "--contenders", "czero", "torch")
    assert finished.returncode == 0, finished.stderr
    ours, theirs = map(json.loads, finished.stderr.splitlines())
    # Five small steps leave a random model guessing among its 512 tokens.
    assert [ours["loss"], theirs["loss"]] == pytest.approx([math.log(512)] * 2, abs=0.25)
    row = next(line for line in finished.stdout.splitlines() if "tiny-lora: czero" in line)
    assert float(row.split("|")[3]) == pytest.approx(ours["ms"] / theirs["ms"], abs=0.006)


def test_every_place_and_format_of_state_is_timed():
    jobs = ["tiny-8bit", "tiny-offload-8bit", "tiny-offload-half", "tiny-offload-auto", "tiny-nvme"]
    finished = race(*jobs, "--contenders", "czero")
    assert finished.returncode == 0, finished.stderr
    assert [json.loads(line)["job"] for line in finished.stderr.splitlines()] == jobs


def test_a_failure_of_czero_fails_the_race():
    finished = race("tiny", "--contenders", "czero", "--flags=--no_such_flag")
    assert finished.returncode == 1
    assert "--no_such_flag" in finished.stderr
    assert "FAILED: czero on tiny" in finished.stdout


def test_kernels_are_summed_over_one_step(monkeypatch):
    monkeypatch.syspath_prepend(BENCH)
    report = importlib.import_module("kernel_times").report
    micro_batch = [
        (0, 1, "void (anonymous namespace)::look_up<float>(cz_tokens)"),
        (1, 5, "[to host]"),
        (2, 5, "nvjet_sm90"),
        (6, 9, "nvjet_sm90"),
    ]
    lines = [
        f"{(10 * i + start) * 10**6} {(10 * i + end) * 10**6} {name}\n"
        for i in range(8)
        for start, end, name in micro_batch
    ]
    assert report("".join(reversed(lines)) + "123", accumulation=2).splitlines() == [
        "step 20.00 ms, kernels busy 14.00 ms, 6 launches",
        "  12.000 ms      4  nvjet_sm90",
        "   8.000 ms      2  [to host]",
        "   2.000 ms      2  look_up<float>",
    ]
    assert report("".join(lines[:8]), accumulation=2) is None
