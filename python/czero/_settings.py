"""What an engine tells about itself, under DeepSpeed's names."""

from typing import Any

import torch

from czero import distributed
from czero._config import Source
from czero._config_blocks import read_value
from czero._ffi._native import Native


class Settings:
    def __init__(self, native: Native) -> None:
        self._native = native
        self.config: dict[str, Any] = native.config  # With every value decided.
        self.config_source: Source = {}  # What initialize was given.
        self.device: torch.device = native.device
        self.global_rank = native.comm.rank
        self.local_rank = distributed.local_rank()
        self.world_size = self.dp_world_size = native.comm.world_size

    @property
    def global_steps(self) -> int:
        """Skipped ones included."""
        return int(self._native.info().n_steps)

    @property
    def skipped_steps(self) -> int:
        return int(self._native.info().n_skipped)

    def memory_nbytes(self) -> dict[str, int]:
        """What this rank holds for the whole run."""
        info = self._native.info()
        kinds = ("weight", "gradient", "state", "working")
        return {kind: getattr(info, f"{kind}_nbytes") for kind in kinds}

    def train_micro_batch_size_per_gpu(self) -> int | None:
        return self.config.get("train_micro_batch_size_per_gpu")

    def gradient_accumulation_steps(self) -> int:
        return int(self.config["gradient_accumulation_steps"])

    def train_batch_size(self) -> int | None:
        rows = self.train_micro_batch_size_per_gpu()
        return rows and rows * self.gradient_accumulation_steps() * self.world_size

    def steps_per_print(self) -> float | None:
        """The config's, for a script's own logging. The engine prints nothing."""
        if "_steps_per_print" not in vars(self):
            self._steps_per_print: float | None = read_value(self.config_source, "steps_per_print")
        return self._steps_per_print

    def gradient_clipping(self) -> float:
        return float(self.config["gradient_clipping"])

    def fp16_enabled(self) -> bool:
        return bool(self._native.dtype == torch.float16)

    def bfloat16_enabled(self) -> bool:
        return bool(self._native.dtype == torch.bfloat16)

    def zero_optimization_stage(self) -> int:
        return int(self.config["zero_optimization"]["stage"])

    def zero_optimization(self) -> bool:
        return self.zero_optimization_stage() >= 1

    def zero_optimization_partition_gradients(self) -> bool:
        return self.zero_optimization_stage() >= 2

    def zero_optimization_partition_weights(self) -> bool:
        return self.zero_optimization_stage() >= 3

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        """What the config asks of a caller that saves. The engine gathers them either way."""
        return bool(self.config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"])

    def _offload_device(self) -> str:
        return str(self.config["zero_optimization"]["offload_optimizer"]["device"])

    def zero_cpu_offload(self) -> bool:
        return self._offload_device() == "cpu"

    def zero_nvme_offload_optimizer(self) -> bool:
        return self._offload_device() == "nvme"

    def zero_use_cpu_optimizer(self) -> bool:
        """With either kind of offload."""
        return self._offload_device() != "none"
