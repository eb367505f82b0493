"""Results that are kept for later runs, each under a hash of all that it was made from.

A result lies in ROOT/KIND-vVERSION/HASH/, and its time of change is that of its last use.
"""

import fcntl
import hashlib
import json
import os
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

MAX_NBYTES = 20 << 30
SPARED_SECONDS = 7 * 24 * 3600  # A run reads its results only as it starts.
# ROOT may be a folder that holds other things too.
_KIND = re.compile(r"(rows|chats)-v\d+")
_HASH = re.compile(r"[0-9a-f]{16}")
_RESULT = re.compile(r".*\.(jsonl|tokens|draft)")


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def key_of(*parts: str | None) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """The file gets its name only once it is whole, and on the disk."""
    draft = path.with_name(f"{secrets.token_hex(8)}.draft")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def _holding(path: Path) -> Iterator[bool]:
    """Gives False where there are no locks, or nothing can be written."""
    with ExitStack() as stack:
        is_held = False
        with suppress(OSError):
            fcntl.flock(stack.enter_context(path.open("a")), fcntl.LOCK_EX)
            is_held = True
        yield is_held


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes the folder, and waits for any other process that is filling it. Where there are no
    locks, each process does the work."""
    folder.mkdir(parents=True, exist_ok=True)
    with _holding(folder / "lock") as is_held:
        for draft in folder.glob("*.draft") if is_held else []:  # Of a process that was killed.
            draft.unlink(missing_ok=True)
        yield


def _root_of(folder: Path) -> Path:
    return folder.parents[1]


def use(path: Path) -> bool:
    """Whether the result is there. If so, no process prunes it for SPARED_SECONDS."""
    with _holding(_root_of(path.parent) / "pruning.lock"), suppress(OSError):
        os.utime(path)
    return path.exists()


def _own_entries(folder: Path, name: re.Pattern[str]) -> Iterator[Path]:
    with suppress(OSError):
        for path in folder.iterdir():
            if name.fullmatch(path.name) and not path.is_symlink():
                yield path


def _results(root: Path) -> Iterator[Path]:
    for kind in _own_entries(root, _KIND):
        for folder in _own_entries(kind, _HASH):
            yield from _own_entries(folder, _RESULT)


def prune(folder: Path) -> None:
    """Makes room for a result in `folder`, by removing those that were used longest ago."""
    root = _root_of(folder)
    with _holding(root / "pruning.lock"):
        found = []
        for path in _results(root):
            with suppress(OSError):
                status = path.stat()
                found.append((status.st_mtime, status.st_size, path))
        excess = sum(nbytes for _, nbytes, _ in found) - MAX_NBYTES
        for used_at, nbytes, path in sorted(found):
            if excess <= 0 or time.time() - used_at < SPARED_SECONDS:
                break
            with suppress(OSError):  # It may be another user's.
                path.unlink()
                excess -= nbytes
