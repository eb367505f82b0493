"""How much fine-tuning gains on unseen text with 8-bit state, as a share of its gain with fp32.

A gain is the fall in the evaluation loss. Both runs of a setting have the same rows and dropout.
Each run takes one core, for a minute or two. Another --seed shows the noise.
"""

import argparse
import itertools
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from harness import ROOT, markdown_table, run_child

TARGET = 0.98
MODELS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"]
RATES = [1e-4, 2e-6]
# From DeepSpeed's loss scale of 2^16, the first steps would be skipped.
DTYPE_CONFIGS = {
    "bf16": {"enabled": True},
    "fp16": {"enabled": True, "initial_scale_power": 10},
}
TOKENS = 64
WARMUP_SHARE = 0.05
DECAY_SHARE = 0.3
PASSAGE_WORDS = 13  # So many words in a row do not recur by chance.


@dataclass(frozen=True)
class Case:
    model: str
    dtype: str
    rate: float

    def __str__(self) -> str:
        return f"{Path(self.model).name}, {self.dtype}, {self.rate:.0e}"


@dataclass(frozen=True)
class Run:
    eval_losses: list[float]
    skipped_steps: int


@dataclass(frozen=True)
class Comparison:
    case: Case
    with_fp32: Run
    with_8bit: Run

    @property
    def losses(self) -> tuple[float, float, float]:
        """Before training, after it with fp32 state, and after it with 8-bit state."""
        before, after = self.with_fp32.eval_losses
        return before, after, self.with_8bit.eval_losses[-1]

    @property
    def share(self) -> float | None:
        """None if fp32 state gained nothing."""
        before, with_fp32, with_8bit = self.losses
        return (before - with_8bit) / (before - with_fp32) if with_fp32 < before else None

    def cells(self) -> list[str]:
        return [
            str(self.case),
            *(f"{loss:.4f}" for loss in self.losses),
            "no gain" if self.share is None else f"{self.share:.1%}",
            f"{self.with_fp32.skipped_steps}, {self.with_8bit.skipped_steps}",
        ]


def passages(path: Path) -> set[str]:
    words = path.read_text(encoding="utf-8").split()
    starts = range(len(words) - PASSAGE_WORDS + 1)
    return {" ".join(words[start : start + PASSAGE_WORDS]) for start in starts}


def read_records(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def train(options: argparse.Namespace, case: Case, *flags: str) -> Run:
    # A rate that stays high lets 2e-6 gain enough, and the decay settles the loss at 1e-4.
    schedule = {"num_decay_steps": round(DECAY_SHARE * options.steps)}
    with tempfile.TemporaryDirectory() as folder:
        config, out = Path(folder, "config.json"), Path(folder, "out")
        config.write_text(json.dumps({case.dtype: DTYPE_CONFIGS[case.dtype]}))
        common = {
            "device": "cpu",
            "deepspeed": config,
            "model_name_or_path": case.model,
            "train_file": options.train_file,
            "validation_file": options.unseen_file,
            "max_eval_samples": options.eval_rows,
            "max_seq_length": TOKENS,
            "per_device_train_batch_size": 1,
            "max_steps": options.steps,
            "learning_rate": case.rate,
            "lr_scheduler_type": "warmup_stable_decay",
            "lr_scheduler_kwargs": json.dumps(schedule),
            "warmup_ratio": WARMUP_SHARE,
            "seed": options.seed,
            "save_strategy": "no",
            "output_dir": out,
        }
        program = options.build.resolve() / "bin" / "zero_train"
        run_child([program, *(f"--{key}={value}" for key, value in common.items()), *flags], 1)
        return Run(
            [record["eval_loss"] for record in read_records(out / "eval_metrics.jsonl")],
            read_records(out / "metrics.jsonl")[-1]["skipped_steps"],
        )


def compare(options: argparse.Namespace, case: Case) -> Comparison:
    with_fp32 = train(options, case, "--eval_on_start")
    with_8bit = train(options, case, "--optim=adamw_8bit")
    comparison = Comparison(case, with_fp32, with_8bit)
    print(" | ".join(comparison.cells()), file=sys.stderr)
    return comparison


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("train_file", type=Path, help="a .txt file to train on")
    add("unseen_file", type=Path, help="other text of the same kind")
    add("--build", type=Path, default=ROOT / "build", help="CMake's build folder")
    add("--models", nargs="+", default=MODELS, help="folders or hub ids")
    add("--dtypes", nargs="+", default=list(DTYPE_CONFIGS), choices=DTYPE_CONFIGS)
    add("--rates", nargs="+", type=float, default=RATES)
    add("--steps", type=int, default=200, help=f"each of one row of {TOKENS} tokens")
    add("--eval-rows", type=int, default=96, help="from the start of the unseen text")
    add("--seed", type=int, default=42)
    add("--jobs", type=int, default=1, help="runs at once, each in up to 2.5 GiB")
    options = parser.parse_args()

    if options.jobs < 1:
        parser.error(f"--jobs is {options.jobs}; give at least 1")
    if not (options.build / "bin" / "zero_train").exists():
        parser.error(f"{options.build} has no bin/zero_train; build it, or give another --build")
    try:
        seen = passages(options.train_file) & passages(options.unseen_file)
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"{error}; give two files of UTF-8 text")
    if seen:
        parser.error(f'both files hold "{min(seen)}"; give texts that do not overlap')
    return options


def main() -> None:
    options = parse_options()
    cases = itertools.product(options.models, options.dtypes, options.rates)
    with ThreadPoolExecutor(options.jobs) as pool:
        results = list(pool.map(partial(compare, options), itertools.starmap(Case, cases)))
    header = ["Setting", "Loss before", "fp32 state", "8-bit state", "Share of the gain", "Skipped"]
    print(markdown_table(header, [result.cells() for result in results]))
    misses = [str(r.case) for r in results if r.share is None or not r.share >= TARGET]
    if misses:
        sys.exit(f"Not shown to gain {TARGET:.0%} as much with 8-bit state: {'; '.join(misses)}")


if __name__ == "__main__":
    main()
