"""Arrow's tables as JSON Lines, with the values that the rows had before they became a table."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from czero._prepare._report import RefusalError

BATCH_ROWS = 1024
_CHAT_COLUMNS = ("messages", "conversations", "conversation")  # As in train/data/columns.c.
_MESSAGE_KEYS = (("role", "content"), ("from", "value"))

_Decoder = Callable[[Any], Any]
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=str).encode


class Table(NamedTuple):
    batches: Iterator[Any]
    n_rows: int | None


def _read_stream(source: Any) -> Iterator[Any]:  # noqa: ANN401
    yield from pa.ipc.open_stream(source)


def read_file(path: Path) -> Table:
    with path.open("rb") as file:
        magic = file.read(6)
    source = pa.OSFile(bytes(path))
    if magic == b"ARROW1":
        reader = pa.ipc.open_file(source)
        batches = (reader.get_batch(i) for i in range(reader.num_record_batches))
        return Table(batches, reader.count_rows())
    if magic.startswith(b"PAR1") or path.suffix.lower() in (".parquet", ".pq"):
        parquet = pq.ParquetFile(
            source, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        )
        return Table(parquet.iter_batches(BATCH_ROWS), parquet.metadata.num_rows)
    # A stream does not say how long it is. Counting its mapped batches reads only their headers.
    n_rows = sum(len(batch) for batch in _read_stream(pa.memory_map(bytes(path))))
    return Table(_read_stream(source), n_rows)


def _holds_bytes(kind: Any) -> bool:  # noqa: ANN401
    if "binary" in str(kind) and kind.num_fields == 0:
        return True
    return any(_holds_bytes(kind.field(i).type) for i in range(kind.num_fields))


def _struct_decoder(kind: Any) -> _Decoder:  # noqa: ANN401
    """A struct has the keys of all rows, so a null stands for a key that this row lacked."""
    members = [(field.name, _decoder(field.type)) for field in kind]
    return lambda struct: {
        name: decode(struct[name]) if decode else struct[name]
        for name, decode in members
        if struct[name] is not None
    }


def _decoder(kind: Any) -> _Decoder | None:  # noqa: ANN401
    """What restores a value other than null, or None if it is right as it is."""
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads
    if pa.types.is_struct(kind):
        return _struct_decoder(kind)
    if pa.types.is_map(kind):
        value = _decoder(kind.item_type) or (lambda item: item)
        return lambda pairs: {str(key): value(item) for key, item in pairs if item is not None}
    if kind.num_fields == 1 and (decode := _decoder(kind.field(0).type)):
        return lambda items: [None if item is None else decode(item) for item in items]
    return None


def _distinct(names: list[Any]) -> list[str]:
    """Names that do not tell the classes apart are of no use."""
    texts = list(map(str, names))
    return texts if len(set(texts)) == len(texts) else []


def class_names(schema: Any) -> dict[str, list[str]]:  # noqa: ANN401
    """Of each column that `datasets` calls a ClassLabel. There, -1 says that a row has none."""
    about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = about.get("info", {}).get("features") or {}
    return {
        name: _distinct(feature.get("names") or [])
        for name, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }


def _read_chat(value: Any) -> Any:  # noqa: ANN401
    """Chats with tool calls are often strings of JSON, since no struct fits all arguments."""
    with suppress(ValueError):
        if isinstance(value, str) and isinstance(messages := json.loads(value), list):
            return messages
    return value


def _restore_null_texts(kind: Any, values: list[Any]) -> None:  # noqa: ANN401
    """No message lacks the key of its text, so in a list of messages a null is a null."""
    item = getattr(kind, "value_type", None)
    names = {field.name for field in item} if item and pa.types.is_struct(item) else set()
    for speaker, text in (keys for keys in _MESSAGE_KEYS if names.issuperset(keys)):
        for message in chain.from_iterable(filter(None, values)):
            if message and speaker in message:
                message.setdefault(text, None)


def _read_column(name: str, column: Any, holds_classes: bool) -> list[Any]:  # noqa: ANN401
    if pa.types.is_float32(column.type):  # So that 0.1 does not become 0.10000000149011612.
        column = column.cast(pa.string()).cast(pa.float64())
    values: list[Any] = column.to_pylist()
    if holds_classes:
        return [None if value == -1 else value for value in values]
    if decode := _decoder(column.type):
        values = [None if value is None else decode(value) for value in values]
        _restore_null_texts(column.type, values)
        return values
    return list(map(_read_chat, values)) if name.lower() in _CHAT_COLUMNS else values


def unreadable_columns(batch: Any) -> list[str]:  # noqa: ANN401
    """Those with images, sound or other bytes."""
    return [field.name for field in batch.schema if _holds_bytes(field.type)]


def json_lines(batch: Any) -> Iterator[bytes]:  # noqa: ANN401
    """Gives the rows in pieces, since a file's batch may be of any size."""
    classes = class_names(batch.schema)
    # pandas stores a frame's index as a column.
    indices = [name for name in batch.schema.names if name.startswith("__index_level_")]
    batch = batch.drop_columns([*unreadable_columns(batch), *indices])
    names = batch.schema.names
    if len(set(names)) < len(names):
        raise RefusalError(f'it has the column "{max(names, key=names.count)}" twice; remove one')
    for start in range(0, len(batch), BATCH_ROWS):
        piece = batch.slice(start, BATCH_ROWS)
        columns = [_read_column(name, piece.column(name), name in classes) for name in names]
        rows = (dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True))
        yield "".join(f"{_encode(row)}\n" for row in rows).encode()
