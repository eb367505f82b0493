"""What a job tells zero_train, which shows it. train/prepare/python.h describes the exchange."""

import json
import time
from typing import Any, TextIO

_SECONDS_BETWEEN_PROGRESS = 0.1


class RefusalError(Exception):
    """Bad input. The message gives the cause, and then the remedy."""

    def __init__(self, message: str, row: int | None = None) -> None:
        super().__init__(message)
        self.row = row


class Reporter:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._last_progress = 0.0

    def send(self, **members: Any) -> None:  # noqa: ANN401
        print(json.dumps(members, ensure_ascii=False), file=self._stream, flush=True)

    def progress(self, n_rows: int, total: int | None, *, is_over: bool = False) -> None:
        """`total` is None while it is unknown."""
        is_due = time.monotonic() - self._last_progress > _SECONDS_BETWEEN_PROGRESS
        if is_over or (is_due and n_rows != total):
            self._last_progress = time.monotonic()
            self.send(done=n_rows, total=total or 0)
