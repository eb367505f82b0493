"""DeepSpeed's optimizers. An engine reads their settings; without one they are PyTorch's Adam."""

# mypy: disable-error-code="misc"
# ruff: noqa: ANN401

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from czero.errors import UnsupportedError

VALID_LR_SCHEDULES = ["LRRangeTest", "OneCycle", "WarmupLR", "WarmupDecayLR", "WarmupCosineLR"]


class FusedAdam(torch.optim.Adam):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad)
        self.adam_w_mode = adam_w_mode
        self.defaults.update(bias_correction=bias_correction)
        for group in self.param_groups:
            group.setdefault("bias_correction", bias_correction)

    def step(self, closure: Any = None) -> Any:
        if not all(group["bias_correction"] for group in self.param_groups):
            raise UnsupportedError(
                "only the engine has bias_correction=False; give this optimizer to initialize, "
                "and call engine.step()"
            )
        with torch.enable_grad():
            loss = closure() if closure else None
        with self._decaying_apart() if self.adam_w_mode else contextlib.nullcontext():
            super().step()
        return loss

    @contextlib.contextmanager
    def _decaying_apart(self) -> Iterator[None]:
        """Decays the weights, and hides the decay from Adam: PyTorch 2.6's cannot decouple it."""
        decays = [group["weight_decay"] for group in self.param_groups]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.detach().mul_(1 - group["lr"] * group["weight_decay"])
            group["weight_decay"] = 0
        try:
            yield
        finally:
            for group, decay in zip(self.param_groups, decays, strict=True):
                group["weight_decay"] = decay


class DeepSpeedCPUAdam(FusedAdam):
    """The config's offload_optimizer decides where the state lies, which is never of 16 bits."""

    def __init__(
        self,
        model_params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> None:
        if not fp32_optimizer_states:
            raise UnsupportedError(
                "czero keeps no 16-bit moments; remove fp32_optimizer_states=False, and to save "
                'memory put "czero": {"optimizer_state": "8bit"} in the config'
            )
        super().__init__(
            model_params, lr, bias_correction, betas, eps, adamw_mode, weight_decay, amsgrad
        )
