"""Measures the machine's limits, and czero beside its peers. tools/bench/run.sh installs those."""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path

import adamw
import chart
import families
import gradients
import growth
import host_bytes
import limits
import nvme
import start
import step
import tokens
from harness import ROOT, describe_machine
from results import Row, Setting, collect, table_of

PARTS: dict[str, Callable[[Setting], Iterator[Row]]] = {
    "limits": limits.rows,
    "adamw": adamw.rows,
    "gradients": gradients.rows,
    "nvme": nvme.rows,
    "host-bytes": host_bytes.rows,
    "one-rank": step.one_rank,
    "two-ranks": step.two_ranks,
    "long-rows": step.long_rows,
    "lora": step.lora,
    "frozen": step.frozen,
    "families": families.whole,
    "families-lora": families.with_lora,
    "fp32": step.in_fp32,
    "pipeline": step.pipeline,
    "start": start.rows,
    "tokens": tokens.rows,
    "growth": growth.rows,
}
PEERS = ("torch", "deepspeed", "transformers", "peft", "tokenizers")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--build", type=Path, default=ROOT / "build", help="CMake's build folder")
    parser.add_argument("--rounds", type=int, default=3, help="the turns of each contender")
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")

    with tempfile.TemporaryDirectory() as folder:
        setting = Setting(options.build, Path(folder), options.rounds)
        rows = collect(row for part in options.parts for row in PARTS[part](setting))
        print(f"{describe_machine()}; {', '.join(f'{name} {version(name)}' for name in PEERS)}")
        if "limits" in options.parts:
            print(f"Limits: {limits.measure(setting)}")
    print(f"\n{table_of(rows)}")
    if options.chart:
        options.chart.write_text(chart.draw(rows))


if __name__ == "__main__":
    main()
