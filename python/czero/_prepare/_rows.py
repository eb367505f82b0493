"""Parquet, Arrow and the hub's data sets as files of JSON Lines, which zero_train then reads."""

import json
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

from czero._prepare import _cache, _hub
from czero._prepare._report import RefusalError, Reporter

if TYPE_CHECKING:
    from czero._prepare._arrow import Table

# Text from the web has some, which zero_train refuses, and nobody can edit the hub's rows.
_NUL = re.compile(rb"(?<!\\)((?:\\\\)*)(?:\\u0000)+")
_NOTES_NAME = "notes.json"  # train/prepare/rows.c reads its "classes".
# A host with a cache of its own has not seen the first rank's answer, but one of an earlier job.
_TRUSTED_SECONDS = 600


class _Source(NamedTuple):
    name: str
    read: Callable[[], "Table"]
    is_unchanged: Callable[[], bool] = lambda: True  # Since it was hashed.


def _write_rows(table: "Table", file: BinaryIO, reporter: Reporter) -> dict[str, Any]:
    """Gives the notes."""
    from czero._prepare import _arrow

    warnings, classes = [], {}
    n_rows = n_nuls = 0
    for batch in (batch for batch in table.batches if len(batch) > 0):
        if n_rows == 0:
            classes = _arrow.class_names(batch.schema)
            if lost := _arrow.unreadable_columns(batch):
                warnings.append(f"left out the columns with bytes, not text: {', '.join(lost)}")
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
        warnings.append(f"left out NUL characters, in {n_nuls} places")
    return {"warnings": warnings, "classes": classes}


def _write(source: _Source, path: Path, reporter: Reporter) -> None:
    _cache.prune(path.parent)
    with _cache.replacing(path) as file:
        notes = _write_rows(source.read(), file, reporter)
        if not source.is_unchanged():
            raise RefusalError("it changed while it was read; start again once it is complete")
        with _cache.replacing(path.with_name(_NOTES_NAME)) as notes_file:
            notes_file.write(json.dumps(notes).encode())


def _file_name(name: str) -> str:
    return re.sub(r"[^\w.]+", "-", name, flags=re.ASCII)[-60:].lstrip(".-") + ".jsonl"


def _is_kept(path: Path) -> bool:
    return _cache.use(path) and path.with_name(_NOTES_NAME).exists()


def _keep(folder: Path, source: _Source, reporter: Reporter) -> Path:
    """A result that is there needs none of the libraries, and so costs no time."""
    path = folder / _file_name(source.name)
    if not _is_kept(path):
        with _cache.locked(folder):
            if not _is_kept(path):
                _write(source, path, reporter)
    for warning in json.loads(path.with_name(_NOTES_NAME).read_bytes())["warnings"]:
        reporter.send(warning=f"{source.name}: {warning}")
    return path


def convert_file(cache: Path, path: Path, reporter: Reporter) -> Path:
    def read() -> "Table":
        from czero._prepare import _arrow

        return _arrow.read_file(path)

    version = _cache.hash_file(path)
    source = _Source(path.name, read, lambda: _cache.hash_file(path) == version)
    return _keep(cache / _cache.key_of(version), source, reporter)


def fetch_split(cache: Path, split: _hub.Split, follows: bool, reporter: Reporter) -> Path:
    """A rank that `follows` takes the commit that the first rank has just been told."""
    address = (os.environ.get("HF_ENDPOINT"), split.name, split.config, *split.choices)
    name = f"{split.name}-{split.choices[0]}"

    def keep(version: str) -> Path:
        source = _Source(name, lambda: _hub.read(split, version))
        return _keep(cache / _cache.key_of(*address, version), source, reporter)

    if Path(split.name).is_dir():
        return keep(_hub.hash_folder(Path(split.name)))

    note = cache / f"{_cache.key_of(*address, split.revision)}.commit"
    last = note.read_text() if note.exists() else split.revision
    kept = last if _is_kept(cache / _cache.key_of(*address, last) / _file_name(name)) else None
    if follows and kept and note.exists() and time.time() - note.stat().st_mtime < _TRUSTED_SECONDS:
        return keep(kept)
    commit = _hub.find_commit(split, kept, reporter)
    reporter.send(info=f"{name}: --dataset_revision {commit} would give these rows again")
    path = keep(commit)
    with suppress(OSError), _cache.replacing(note) as file:  # The cache may be read-only.
        file.write(commit.encode())
    return path
