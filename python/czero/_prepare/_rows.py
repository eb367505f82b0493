"""Parquet, Arrow and the hub's data sets as files of JSON Lines, which zero_train then reads."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from czero._prepare import _cache, _hub
from czero._prepare._report import RefusalError, Reporter

if TYPE_CHECKING:
    from czero._prepare._arrow import Table

# Text from the web has some, which zero_train refuses, and nobody can edit the hub's rows.
_NUL = re.compile(rb"(?<!\\)((?:\\\\)*)(?:\\u0000)+")


def _write(table: "Table", path: Path, name: str, reporter: Reporter) -> None:
    from czero._prepare import _arrow

    n_rows = n_nuls = 0
    with _cache.replacing(path) as file:
        for batch in table.batches:
            if n_rows == 0 and (lost := _arrow.unreadable_columns(batch)):
                reporter.send(warning=f"{name}: left out {', '.join(lost)}, which hold no text")
            for lines in _arrow.json_lines(batch):
                lines, n_found = _NUL.subn(rb"\1", lines) if rb"\u0000" in lines else (lines, 0)
                n_nuls += n_found
                file.write(lines)
            n_rows += len(batch)
            reporter.progress(n_rows, table.n_rows)
        if file.tell() == 0:
            raise RefusalError("it has no rows with text; give data that has some")
    reporter.progress(n_rows, n_rows, is_over=True)
    if n_nuls:
        reporter.send(warning=f"{name}: left out NUL characters, in {n_nuls} places")


def _keep(folder: Path, name: str, read: Callable[[], "Table"], reporter: Reporter) -> Path:
    """A result that is there needs none of the libraries, and so costs no time."""
    path = folder / (re.sub(r"[^\w.]+", "-", name, flags=re.ASCII)[-60:].lstrip(".-") + ".jsonl")
    if not path.exists():
        with _cache.locked(folder):
            if not path.exists():
                _write(read(), path, name, reporter)
    return path


def convert_file(cache: Path, path: Path, reporter: Reporter) -> Path:
    def read() -> "Table":
        from czero._prepare import _arrow

        return _arrow.read_file(path)

    return _keep(cache / _cache.key_of(_cache.hash_file(path)), path.name, read, reporter)


def fetch_split(cache: Path, split: _hub.Split, follows: bool, reporter: Reporter) -> Path:
    """A rank that `follows` takes the commit that the first rank has just been told."""
    source = (os.environ.get("HF_ENDPOINT"), split.name, split.config, *split.choices)
    note = cache / f"{_cache.key_of(*source, split.revision)}.commit"
    version = _hub.find_version(split, note, follows, reporter)
    folder = cache / _cache.key_of(*source, version)
    name = f"{split.name}-{split.choices[0]}"
    path = _keep(folder, name, lambda: _hub.read(split, version), reporter)
    if not note.exists() or note.read_text() != version:
        with _cache.replacing(note) as file:
            file.write(version.encode())
    return path
