"""Writes train/tokenizer/unicode_tables.h, by asking `tokenizers` about every character.

That library's components go by different versions of Unicode, none of which is utf8proc's.
"""

import ctypes
import ctypes.util
import sys
import textwrap
from collections.abc import Iterable
from pathlib import Path

import tokenizers
from tokenizers import normalizers, pre_tokenizers

CHARACTERS = [c for c in range(1, 0x110000) if not 0xD800 <= c < 0xE000]
UTF8PROC = ctypes.CDLL(ctypes.util.find_library("utf8proc"))
UTF8PROC.utf8proc_NFKD.restype = ctypes.c_char_p


def table(comment: str, name: str, kind: str, rows: Iterable[tuple[int, int]]) -> str:
    items = " ".join(f"{{{a:#x},~{b:#x}}}," for a, b in rows)
    body = textwrap.fill(items, 100, initial_indent="    ", subsequent_indent="    ")
    return f"/* {comment} */\nstatic const {kind} {name}[][2] = {{\n{body.replace('~', ' ')}\n}};\n"


def ranges(comment: str, name: str, members: Iterable[int]) -> str:
    runs: list[tuple[int, int]] = []
    for c in members:
        first = runs.pop()[0] if runs and runs[-1][1] == c - 1 else c
        runs.append((first, c))
    return table(comment, name, "int32_t", runs)


def main() -> None:
    clean = normalizers.BertNormalizer(True, False, False, False).normalize_str
    strip = normalizers.BertNormalizer(False, False, True, False).normalize_str
    split = pre_tokenizers.BertPreTokenizer().pre_tokenize_str
    nfkd = normalizers.NFKD().normalize_str
    lower = normalizers.Lowercase().normalize_str

    def is_newer(c: int) -> bool:
        text = f"\u0345{chr(c)}\u0334"  # The marks of the highest and the lowest combining class.
        return bool(nfkd(text) != UTF8PROC.utf8proc_NFKD(text.encode()).decode())

    newer = {c for c in CHARACTERS if is_newer(c)}
    newer.add(0x11930)  # The second half of U+11938.
    cases = [(c, ord(lower(chr(c))[0])) for c in CHARACTERS]
    tables = [
        ranges("What BERT removes.", "controls", (c for c in CHARACTERS if not clean(chr(c)))),
        ranges("What it strips.", "accents", (c for c in CHARACTERS if not strip(chr(c)))),
        ranges(
            "What it sets apart.",
            "punctuation",
            (c for c in CHARACTERS if len(split(f"a{chr(c)}a")) == 3),
        ),
        ranges("What is too new for the library's normal forms.", "newer", sorted(newer)),
        table(
            "Capitals that are too new for utf8proc, each with its small letter.",
            "newer_capitals",
            "int32_t",
            ((c, small) for c, small in cases if small != UTF8PROC.utf8proc_tolower(c)),
        ),
    ]
    head = (
        f"/* Made by make_unicode_tables.py from tokenizers {tokenizers.__version__}.\n"
        " * All but the last table list ranges, each by its first and last character. */\n"
        "#ifndef CZ_TRAIN_TOKENIZER_UNICODE_TABLES_H\n"
        "#define CZ_TRAIN_TOKENIZER_UNICODE_TABLES_H\n\n"
        "#include <stdint.h>\n\n/* clang-format off */\n"
    )
    path = Path(sys.argv[0]).resolve().parents[3] / "train/tokenizer/unicode_tables.h"
    path.write_text(head + "\n".join(tables) + "/* clang-format on */\n\n#endif\n")


if __name__ == "__main__":
    main()
