"""Times `czero prepare` beside the preparation of TRL's SFTTrainer, on Parquet files of chats.

Each time is that of a whole command, with its start. Both learn the assistant's turns alone, and
keep what they make. "Again" is the same command, with that result at hand.
"""

import argparse
import re
import shutil
import statistics
import sys
import tempfile
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

from harness import (
    MIB,
    ROOT,
    Command,
    Finished,
    describe_machine,
    markdown_table,
    python,
    run_child,
)

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_LENGTH = "8192"
PEER = "peers/prepare_peer.py"
# By name in TRL's folder. czero renders the model's own template, and leaves Qwen3's to
# transformers. TRL swaps either for its training variant, which writes other text for Qwen3.
TEMPLATES = {"SmolLM2's": "smollm2", "Qwen3's": "qwen3", "Qwen3's, marked": "qwen3_training"}


def cold_and_again(command: Command, build: Path, cache: Path) -> tuple[Finished, Finished]:
    variables = {
        "PYTHONPATH": str(ROOT / "python"),
        "CZERO_LIBRARY": str(build / "lib" / "libczero.so"),
        "CZERO_CACHE": str(cache),
        "HF_DATASETS_CACHE": str(cache),
        "HF_HUB_OFFLINE": "1",
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    }
    shutil.rmtree(cache, ignore_errors=True)
    return run_child(command, variables=variables), run_child(command, variables=variables)


def cells(runs: list[tuple[Finished, Finished]]) -> Iterator[str]:
    counts = re.findall(r"([\d,]+) in all", runs[0][0].output)
    yield f"{int(counts[-1].replace(',', '')):,}"
    for index in (0, 1):
        yield f"{statistics.median(run[index].seconds for run in runs):.2f}"
    yield f"{max(cold.peak_nbytes for cold, _ in runs) / MIB:.0f}"


def compare(data: Path, template: Path, options: argparse.Namespace) -> dict[str, list[str]]:
    ours: Command = [
        *(sys.executable, "-m", "czero", "prepare", "--model_name_or_path", MODEL),
        *("--train_file", data, "--chat_template_path", template, "--max_seq_length", MAX_LENGTH),
    ]
    commands = {"czero": ours, "TRL": python(PEER, "prepare", MODEL, data, template, MAX_LENGTH)}
    runs: dict[str, list[tuple[Finished, Finished]]] = {name: [] for name in commands}
    for _ in range(options.rounds):
        for name, command in commands.items():
            runs[name].append(cold_and_again(command, options.build, data.parent / "cache"))
    return {name: list(cells(runs[name])) for name in commands}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=ROOT / "build", help="CMake's build folder")
    parser.add_argument("--chats", type=int, nargs="+", default=[100, 20_000])
    names = list(TEMPLATES.values())
    parser.add_argument("--templates", nargs="+", choices=names, default=names)
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    if min(options.rounds, *options.chats) < 1:
        parser.error("--rounds and --chats must be at least 1")

    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for n_chats in options.chats:
            data = Path(folder, "chats.parquet")
            written = run_child(python(PEER, "write", MODEL, data, n_chats))
            templates = Path(written.output.splitlines()[-1])
            for title, name in TEMPLATES.items():
                if name in options.templates:
                    results = compare(data, templates / f"{name}.jinja", options)
                    rows += [[f"{n_chats:,}, {title}", who, *results[who]] for who in results]
    peers = ", ".join(f"{name} {version(name)}" for name in ("trl", "transformers", "datasets"))
    print(f"{describe_machine()}; {peers}\n")
    print(markdown_table(["Chats, template", "", "Tokens", "Seconds", "Again", "Peak MiB"], rows))


if __name__ == "__main__":
    main()
