"""Results that are kept for later runs, each under a hash of all that it was made from."""

import fcntl
import hashlib
import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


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
def locked(folder: Path) -> Iterator[None]:
    """Makes the folder, and waits for any other process that is filling it."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("a") as lock:
        with suppress(OSError):  # Where there are no locks, each process does the work.
            fcntl.flock(lock, fcntl.LOCK_EX)
            for draft in folder.glob("*.draft"):  # Of a process that was killed.
                draft.unlink()
        yield
