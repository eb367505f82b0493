"""The config's `tensorboard`, `wandb` and `csv_monitor` blocks, which rank 0 serves."""

import csv
from collections.abc import Callable, Iterable, Mapping
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from czero._config import Source
from czero._config_blocks import read_block
from czero.errors import ConfigError

# A name, a value, and the number of samples so far.
Event = tuple[str, float, int]
_Block = Mapping[str, Any]
_Writer = Callable[[str, float, int], None]


def _import(module: str, package: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise ConfigError(
            f"the config enables {package}, which cannot be imported ({error}); run pip install "
            f"{package}, or remove the block"
        ) from error


def _folder(block: _Block) -> Path:
    folder = Path(block.get("output_path") or "", block.get("job_name", "DeepSpeedJobName"))
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _open_tensorboard(block: _Block) -> _Writer:
    summary = _import("torch.utils.tensorboard", "tensorboard").SummaryWriter(_folder(block))

    def write(name: str, value: float, n_samples: int) -> None:
        summary.add_scalar(name, value, n_samples)
        summary.flush()

    return write


def _open_wandb(block: _Block) -> _Writer:
    wandb = _import("wandb", "wandb")
    project = block.get("project", "deepspeed")
    wandb.init(project=project, group=block.get("group"), entity=block.get("team"))
    return lambda name, value, n_samples: wandb.log({name: value}, step=n_samples)


def _open_csv(block: _Block) -> _Writer:
    folder = _folder(block).absolute()

    def write(name: str, value: float, n_samples: int) -> None:
        stem = name.replace("/", "_").replace(" ", "_")
        with (folder / f"{stem}.csv").open("a", newline="") as file:
            rows = csv.writer(file)
            if file.tell() == 0:
                rows.writerow(["step", name.rpartition("/")[2]])
            rows.writerow([n_samples, value])

    return write


_OPENERS = {"tensorboard": _open_tensorboard, "wandb": _open_wandb, "csv_monitor": _open_csv}


class Monitor:
    """`engine.monitor`. Scripts may add events of their own."""

    def __init__(self, config: Source, rank: int) -> None:
        blocks = {key: read_block(config, key) for key in _OPENERS}
        enabled = {key: block for key, block in blocks.items() if block.get("enabled")}
        self.enabled = bool(enabled)
        self._writers = [_OPENERS[key](block) for key, block in enabled.items() if rank == 0]
        self._losses: list[torch.Tensor] = []

    def write_events(self, event_list: Iterable[Event]) -> None:
        for name, value, n_samples in event_list:
            for write in self._writers:
                write(name, float(value), n_samples)

    def add_loss(self, loss: torch.Tensor, n_micro_batches: int) -> None:
        if self._writers:
            self._losses.append(loss.detach().float().reshape(()) / n_micro_batches)

    def discard_losses(self) -> None:
        self._losses.clear()

    def write_update(self, n_samples: int, rate: float, loss_scale: float | None) -> None:
        """Writes rank 0's loss in the update that is done, and the rate and scale of the next."""
        if not self._writers:
            return
        values = {"train_loss": sum(map(float, self._losses)), "lr": rate, "loss_scale": loss_scale}
        self.discard_losses()
        self.write_events(
            (f"Train/Samples/{name}", value, n_samples)
            for name, value in values.items()
            if value is not None
        )
