"""The process that zero_train starts. train/prepare/python.h describes the exchange."""

import json
import os
import re
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from czero._prepare import _cache, _hub, _rows
from czero._prepare._report import RefusalError, Reporter

if TYPE_CHECKING:
    from czero._prepare._chats import ChatEncoder

PROTOCOL = 2
_LIBRARIES = "datasets transformers jinja2"


def _write_rows(path: Path, encoder: "ChatEncoder", chats: list[dict[str, Any]]) -> None:
    """In the format that train/prepare/chats.c reads."""
    import numpy as np

    from czero._prepare._chats import Chat

    rows = encoder.encode([Chat.from_request(chat) for chat in chats])
    with _cache.replacing(path) as file:
        for row in rows:
            file.write(np.array([len(row.ids), row.stop_id], np.int32).tobytes())
            file.write(np.where(row.is_learnt, row.ids, ~row.ids).tobytes())
        file.writelines(f"{warning}\0".encode() for warning in sorted(encoder.warnings))


def _open_tokenizer(folder: str, jinja: str | None) -> "ChatEncoder":
    sys.modules["torch"] = None  # type: ignore[assignment]  # Importing it would take seconds.
    from transformers import AutoTokenizer

    from czero._prepare._chats import ChatEncoder
    from czero._prepare._template import stop_clock

    stop_clock()
    tokenizer = AutoTokenizer.from_pretrained(
        folder, local_files_only=True, trust_remote_code=False
    )
    return ChatEncoder(tokenizer, jinja)


class _Worker:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._encoder: ChatEncoder | None = None

    def _do(self, request: dict[str, Any]) -> Path | None:
        match request:
            case {"job": "convert", "cache": cache, "file": file}:
                return _rows.convert_file(Path(cache), Path(file), self._reporter)
            case {"job": "fetch", "cache": cache, "split": split, "follows": follows}:
                return _rows.fetch_split(Path(cache), _hub.Split(**split), follows, self._reporter)
            case {"job": "open", "folder": folder, "template": jinja, "cache": cache}:
                _cache.prune(Path(cache))
                self._encoder = _open_tokenizer(folder, jinja)
            case {"job": "tokenize", "chats": chats, "file": file} if self._encoder:
                _write_rows(Path(file), self._encoder, chats)
            case _:
                raise RefusalError(f"there is no job {request.get('job')} at this point")
        return None

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        try:
            path = self._do(request)
        except RefusalError as refusal:
            return {"error": str(refusal), "row": refusal.row}
        except ImportError as error:
            cause = " ".join(str(error).split())
            pip = f"{sys.executable} -m pip install -U {_LIBRARIES}"
            return {"error": f"a Python library is missing or too old ({cause}); run:\n  {pip}"}
        except Exception as error:  # The libraries have many kinds, for bad files above all.
            cause = " ".join(str(error).split()).rstrip(".")
            remedy = "check that the files are whole and readable, and that CZERO_CACHE has room"
            return {"error": f"{type(error).__name__}: {cause}; {remedy}"}
        return {"result": str(path or "")}


def main() -> NoReturn:
    os.environ.update(USE_TORCH="0", USE_TF="0", USE_JAX="0")  # `datasets` would import them.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Paths are bytes. What the libraries print must not get among the answers.
    text: dict[str, Any] = {"encoding": "utf-8", "errors": "surrogateescape"}
    reporter = Reporter(os.fdopen(os.dup(1), "w", **text))
    os.dup2(2, 1)
    worker = _Worker(reporter)
    try:
        reporter.send(result=f"czero {PROTOCOL}")
        for line in os.fdopen(0, newline="\n", **text):
            answer = worker.answer(json.loads(line, strict=False))
            if "error" in answer:  # HF_ENDPOINT may hold a password.
                answer["error"] = re.sub(r"(?<=://)[^/\s]*@", "", answer["error"])
            reporter.send(**answer)
    except ConnectionError:  # zero_train has ended.
        pass
    os._exit(0)  # Unloading the libraries would take a moment more, and zero_train waits.
