"""The device that ranks train on, behind DeepSpeed's get_accelerator()."""

# ruff: noqa: ANN401

import functools
from typing import Any

import torch

from czero import distributed


class _Accelerator:
    """Its other methods are those of torch.cuda or torch.cpu."""

    _name: str

    def __getattr__(self, name: str) -> Any:
        module = getattr(torch, self._name)
        if name.startswith("_") or not hasattr(module, name):
            raise AttributeError(
                f"czero's get_accelerator() has no {name} on {self._name}; use PyTorch's own"
            )
        return getattr(module, name)

    def device_name(self, device_index: int | str | None = None) -> str:
        return self._name

    def current_device_name(self) -> str:
        return self.device_name(self.current_device())

    def on_accelerator(self, tensor: torch.Tensor) -> bool:
        return bool(tensor.device.type == self._name)

    def is_fp16_supported(self) -> bool:
        return True

    def supported_dtypes(self) -> list[torch.dtype]:
        return [torch.float32, torch.float16, *[torch.bfloat16] * self.is_bf16_supported()]


class _Gpu(_Accelerator):
    _name = "cuda"

    def device_name(self, device_index: int | str | None = None) -> str:
        return "cuda" if device_index is None else f"cuda:{device_index}"

    def communication_backend_name(self) -> str:
        return "nccl"

    def total_memory(self, device_index: int | None = None) -> int:
        return int(torch.cuda.mem_get_info(device_index)[1])

    def available_memory(self, device_index: int | None = None) -> int:
        return int(torch.cuda.mem_get_info(device_index)[0])

    def pin_memory(self, tensor: torch.Tensor, align_bytes: int = 1) -> torch.Tensor:
        return tensor.pin_memory()


class _Cpu(_Accelerator):
    _name = "cpu"
    manual_seed = manual_seed_all = staticmethod(torch.manual_seed)
    get_rng_state = staticmethod(torch.get_rng_state)
    set_rng_state = staticmethod(torch.set_rng_state)

    def current_device(self) -> int:
        return distributed.local_rank()

    def communication_backend_name(self) -> str:
        return "gloo"

    def is_bf16_supported(self) -> bool:
        return True

    def empty_cache(self) -> None:
        """PyTorch keeps no cache of RAM."""

    def pin_memory(self, tensor: torch.Tensor, align_bytes: int = 1) -> torch.Tensor:
        return tensor


@functools.cache
def get_accelerator() -> _Accelerator:
    return _Gpu() if torch.cuda.is_available() else _Cpu()
