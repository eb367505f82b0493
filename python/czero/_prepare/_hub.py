"""A split of a data set, from the hub or from a folder, as `datasets` reads it."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from czero._prepare import _cache
from czero._prepare._report import RefusalError, Reporter

if TYPE_CHECKING:
    from czero._prepare._arrow import Table

_ANSWER_SECONDS = 30
_FIRST_ROWS = re.compile(r"(?P<name>[\w.]+)(\[0?:(?P<count>\d+)\])?")


@dataclass(frozen=True)
class Split:
    name: str
    config: str | None
    revision: str | None
    choices: list[str]  # The first that the data set has is taken.
    flag: str  # What chooses another.


def hash_folder(folder: Path) -> str:
    parts: list[str] = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for path in (Path(parent, name) for name in sorted(names)):
            if path.is_file():
                parts += [str(path.relative_to(folder)), _cache.hash_file(path)]
    return _cache.key_of(*parts)


def _ask_for_commit(split: Split) -> str:
    import huggingface_hub
    from huggingface_hub import errors

    try:
        api = huggingface_hub.HfApi()
        return str(
            api.dataset_info(split.name, revision=split.revision, timeout=_ANSWER_SECONDS).sha
        )
    except errors.RevisionNotFoundError as error:
        raise RefusalError(
            f'it has no revision "{split.revision}"; check --dataset_revision'
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise RefusalError(
            "it is no folder, and no data set that the hub shows you; check the name, set HF_TOKEN "
            "for a private or gated one, or give a file as --train_file"
        ) from error


def find_commit(split: Split, kept: str | None, reporter: Reporter) -> str:
    """`kept` is the one that the hub named last, if its rows are still there."""
    try:
        return _ask_for_commit(split)
    except (RefusalError, ImportError):
        raise
    except Exception as error:  # Each version of the client has its own for the network.
        if not kept:
            raise RefusalError(
                f"cannot ask the hub ({error}); check the network, HF_ENDPOINT and HF_HUB_OFFLINE"
            ) from error
        reporter.send(warning=f"{split.name}: the hub is out of reach, so the kept rows are used")
        return kept


def _choose(split: Split, names: Iterable[str]) -> str:
    names = list(names)
    for choice in split.choices:
        if re.split(r"[\[+]", choice)[0].strip() in names:
            return choice
    wanted = " or ".join(f'"{choice}"' for choice in split.choices)
    raise RefusalError(f"it has no split {wanted}; give {split.flag} one of {', '.join(names)}")


def _open(split: Split, version: str) -> tuple[Any, int | None]:
    import datasets

    datasets.config.USE_PARQUET_EXPORT = False  # It would ask a second server for the sizes.
    datasets.disable_progress_bars()
    folder = Path(split.name)
    if (folder / "state.json").exists() or (folder / "dataset_dict.json").exists():
        saved = datasets.load_from_disk(split.name)
        saved = saved if isinstance(saved, dict) else {"train": saved}
        rows = saved.get(_choose(split, saved))
        if rows is None:
            raise RefusalError(f"save_to_disk() wrote it; give {split.flag} a whole split")
        return rows, len(rows)

    source = {"path": split.name, "name": split.config}
    source["revision"] = None if folder.is_dir() else version
    streams = datasets.load_dataset(**source, streaming=True)
    choice = _choose(split, streams)
    first_rows = _FIRST_ROWS.fullmatch(choice)
    if not first_rows:  # A share, or a sum of splits, needs all of the files.
        rows = datasets.load_dataset(**source, split=choice)
        return rows, len(rows)
    rows = streams[first_rows["name"]]
    if first_rows["count"]:
        return rows.take(int(first_rows["count"])), int(first_rows["count"])
    about = (rows.info.splits or {}).get(choice)
    return rows, about.num_examples if about else None


def read(split: Split, version: str) -> "Table":
    from czero._prepare import _arrow

    try:
        rows, n_rows = _open(split, version)
    except ValueError as error:
        if "config" not in str(error).lower():
            raise
        cause = " ".join(str(error).split("Example of usage")[0].split()).rstrip(".")
        raise RefusalError(f"{cause}; name one with --dataset_config") from error
    batches = rows.with_format("arrow").iter(_arrow.BATCH_ROWS)
    if rows.features:  # They say which columns hold classes.
        metadata = rows.features.arrow_schema.metadata
        batches = (batch.replace_schema_metadata(metadata) for batch in batches)
    return _arrow.Table(batches, n_rows)
