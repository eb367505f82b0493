"""Compares czero's ids and speed with the `tokenizers` library's, on a hard corpus.

Usage: compare.py build/tests/encode_corpus PROSE.txt FOLDER...
A folder without a tokenizer.json is read by transformers.
"""

import random
import subprocess
import sys
import tempfile
import time
import unicodedata
from array import array
from pathlib import Path

from tokenizers import Tokenizer
from transformers import AutoTokenizer

ODD = [
    *" \t\n\r\x0b\x85\xa0\u2003\u3000\u200b\u200d\u180e\ufeff\u2581\xad.,!?'/-_$<>",
    *["  ", "\n\n", "\r\n", "'s", "'LL", "'\u017f", "12", "345", "the", "The", "\u0130", "\u03a3"],
    *["<s>", "</s>", "<mask>", "[MASK]", "<|endoftext|>", "<|im_start|>", "<|begin|>", "cat"],
]
BLOCKS = [
    *[(0xC0, 0x250), (0x300, 0x370), (0x370, 0x530), (0x590, 0x700), (0x900, 0xE80)],
    *[(0xF00, 0x1200), (0x1E00, 0x2070), (0x3000, 0x3100), (0x4E00, 0x5000), (0xAC00, 0xAC40)],
    *[(0xFB00, 0xFB50), (0xFE00, 0xFFF0), (0x1F300, 0x1F700)],
]


def hard_texts():
    """Every character of the planes in use but for most ideographs, and seeded mixtures."""
    rng = random.Random(0)
    spans = [(1, 0x5000), (0x9F00, 0xAD00), (0xD700, 0xD800), (0xF800, 0x20100), (0xE0000, 0xE0200)]
    every = [chr(c) for first, end in spans for c in range(first, end)]
    every += [chr(c) for c in range(0x20100, 0x110000, 251)]
    texts = [" ".join(f"a{c}b" for c in every[i : i + 64]) for i in range(0, len(every), 64)]
    texts += [unicodedata.normalize("NFD", t) for t in texts if not t.isascii()][:300]
    for _ in range(4000):
        block = rng.choice(BLOCKS)
        choices = [lambda: rng.choice(ODD), lambda b=block: chr(rng.randrange(*b))]
        texts.append("".join(rng.choice(choices)() for _ in range(rng.randrange(40))))
    return texts


def run_czero(program, folder, texts):
    with tempfile.TemporaryDirectory() as scratch:
        corpus, out = Path(scratch, "corpus"), Path(scratch, "ids")
        corpus.write_bytes("".join(f"{text}\0" for text in texts).encode())
        seconds = float(subprocess.check_output([program, folder, corpus, out]))
        ids = array("i", out.read_bytes()).tolist()
    lists, start = [], 0
    while start < len(ids):
        end = ids.index(-1, start)
        lists.append(ids[start:end])
        start = end + 1
    return lists, seconds


def load(folder):
    path = Path(folder, "tokenizer.json")
    if path.exists():
        return Tokenizer.from_file(str(path))
    return AutoTokenizer.from_pretrained(folder).backend_tokenizer


def compare(program, folder, name, texts, as_one):
    tokenizer = load(folder)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    start = time.perf_counter()
    rows = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
    their_seconds = time.perf_counter() - start
    ours, seconds = run_czero(program, folder, texts)
    if as_one:
        texts = [*texts, "".join(f"{text}\0" for text in texts)]
        rows += tokenizer.encode_batch_fast(texts[-1:], add_special_tokens=False)
    wrong = [texts[i] for i, row in enumerate(rows) if row.ids != ours[i]]
    print(
        f"{Path(folder).name}, {name}: {len(wrong)} of {len(texts)} texts differ, "
        f"{sum(map(len, rows))} ids, {their_seconds / seconds:.1f} times the library's speed",
        flush=True,
    )
    for text in sorted(wrong, key=len)[:3]:
        print("   ", ascii(text[:120]))
    return not wrong


def main():
    program, prose, *folders = sys.argv[1:]
    paragraphs, hard = Path(prose).read_text().split("\n\n"), hard_texts()
    results = []
    for folder in folders:
        results.append(compare(program, folder, "prose", paragraphs, as_one=False))
        results.append(compare(program, folder, "hard", hard, as_one=True))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
