"""The Trainer's arguments, with the DeepSpeed config kept away from DeepSpeed."""

# mypy: disable-error-code="misc, valid-type"

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import transformers

from czero import distributed
from czero.errors import ConfigError, UnsupportedError

if TYPE_CHECKING:
    _Arguments = transformers.TrainingArguments
else:
    _Arguments = object

# The values of `optim` that czero honours.
_OPTIMIZERS = (
    "adamw_torch",
    "adamw_torch_fused",
    "paged_adamw_32bit",
    "adamw_8bit",
    "adamw_bnb_8bit",
    "adamw_torch_8bit",
    "paged_adamw_8bit",
    "adamw_torch_4bit",
)

# The arguments that czero cannot honour, each with what to do instead.
_REFUSED = {
    "fsdp": "czero shards the model itself: remove it, and use stage 3",
    "parallelism_config": "czero is data-parallel only: remove it",
    "auto_find_batch_size": (
        "a rank that runs out of memory cannot start again alone: set per_device_train_batch_size"
    ),
    "save_on_each_node": "czero's checkpoints need a folder that all ranks share: remove it",
}


class TrainingArgumentsMixin(_Arguments):
    """Goes before a subclass of transformers.TrainingArguments among a class's bases."""

    def __post_init__(self) -> None:
        self._refuse_what_cannot_work()
        _take_over_from_launcher(self)
        # Without this, accelerate lets each rank of a machine with no GPU train on its own.
        self.use_cpu: bool = self.use_cpu or not torch.cuda.is_available()
        if distributed.count_launched_ranks() > 1:  # accelerate misses mpirun's and srun's.
            backend = self.ddp_backend or ("gloo" if self.use_cpu else None)
            distributed.init_distributed(backend, timeout=self.ddp_timeout_delta)

        config: Any = self.deepspeed
        self.deepspeed: Any = None  # With a config here, transformers imports DeepSpeed.
        super().__post_init__()
        self.deepspeed = os.fspath(config) if isinstance(config, os.PathLike) else config

        # The engine has the 16-bit weights and the loss scale, so accelerate must add neither.
        self.bf16: bool = self.bf16 or self.mixed_precision == "bf16"
        self.fp16: bool = self.fp16 or self.mixed_precision == "fp16"
        self.mixed_precision: str = "no"
        self._n_gpu: int = min(self._n_gpu, 1)  # One GPU a rank, and never DataParallel.

    @property
    def place_model_on_device(self) -> bool:
        """The engine moves the weights, which in stage 3 may not fit on the GPU whole."""
        return False

    def _refuse_what_cannot_work(self) -> None:
        for name, remedy in _REFUSED.items():
            if getattr(self, name, None):
                raise UnsupportedError(f"{name} does not work with czero; {remedy}")
        optimizer_name(self)


@dataclass
class TrainingArguments(TrainingArgumentsMixin, transformers.TrainingArguments):
    """transformers.TrainingArguments, whose `deepspeed` config is for czero."""


@dataclass
class Seq2SeqTrainingArguments(TrainingArgumentsMixin, transformers.Seq2SeqTrainingArguments):
    """transformers.Seq2SeqTrainingArguments, whose `deepspeed` config is for czero."""


def optimizer_name(arguments: TrainingArgumentsMixin) -> str:
    name = getattr(arguments.optim, "value", arguments.optim)
    if name not in _OPTIMIZERS:
        raise UnsupportedError(
            f'optim is "{name}", but czero trains with AdamW; use "adamw_torch" or "adamw_8bit"'
        )
    return str(name)


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes", "on")


def _take_over_from_launcher(arguments: TrainingArgumentsMixin) -> None:
    """`accelerate launch` passes its choice of back end in the environment."""
    for variable in ("ACCELERATE_USE_FSDP", "ACCELERATE_USE_MEGATRON_LM"):
        if _is_set(variable):
            raise UnsupportedError(
                f"the launcher set {variable}, but czero shards the model itself; launch with "
                "--multi_gpu, or with torchrun"
            )
    file = os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none")
    if not arguments.deepspeed and file.lower() != "none":
        arguments.deepspeed = file
    if _is_set("ACCELERATE_USE_DEEPSPEED") and not arguments.deepspeed:
        raise ConfigError(
            "czero.hf does not read the DeepSpeed options of `accelerate launch`; put them in a "
            "config, and give it as `deepspeed` or --deepspeed_config_file, or use transformers' "
            "own Trainer under `czero run`"
        )
    os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)
