"""Tokenizing 100 MB with GPT-2's tokenizer, on all cores."""

import itertools
import random
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from harness import ROOT, Command, Variables, python, run_child
from results import FAST_ALLOCATOR, Row, Sample, Setting, speed_up, take_turns
from training import MODEL

NBYTES = 100_000_000
N_WORDS = 200_000


def write_text(path: Path) -> None:
    """The demo's words and rarer blends of them, drawn by Zipf's law as in real text."""
    draw = random.Random(0)
    text = (ROOT / "tools" / "demo" / "train.txt").read_text()
    words = [word for word in dict.fromkeys(text.split()) if word.strip(".,").isalpha()]
    words += [draw.choice(words)[:5] + draw.choice(words)[-4:] for _ in range(N_WORDS - len(words))]
    weights = list(itertools.accumulate(1 / rank for rank in range(1, N_WORDS + 1)))
    with path.open("w") as file:
        nbytes = 0
        while nbytes < NBYTES:
            nbytes += file.write(" ".join(draw.choices(words, cum_weights=weights, k=150)) + "\n")


def rows(setting: Setting) -> Iterator[Row]:
    path = setting.folder / "text.txt"
    write_text(path)
    counts = set()

    def measure(command: Command, variables: Variables | None = None) -> Sample:
        count, seconds = run_child(command, variables=variables).output.split()[-2:]
        counts.add(count)
        return Sample([float(seconds)])

    contenders = {
        "ours": partial(measure, [setting.build / "bench" / "bench_tokens", MODEL, path]),
        "peer": partial(measure, python("peers/tokens_peer.py", MODEL, path), FAST_ALLOCATOR),
    }
    samples = take_turns(contenders, min(setting.rounds, 2))
    if len(counts) > 1:
        sys.exit(f"The tokenizers differ in their counts of tokens: {sorted(counts)}")
    yield speed_up("Tokenizing 100 MB", samples["ours"], "tokenizers", samples["peer"], 1)
