"""DeepSpeed's optimizers. An engine reads their settings; without one they are PyTorch's Adam."""

# mypy: disable-error-code="misc"
# ruff: noqa: ANN401

from collections.abc import Iterable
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
        self.defaults.update(bias_correction=bias_correction, decoupled_weight_decay=adam_w_mode)
        for group in self.param_groups:
            group.setdefault("bias_correction", bias_correction)
            group["decoupled_weight_decay"] = adam_w_mode

    def step(self, closure: Any = None) -> Any:
        if not all(group["bias_correction"] for group in self.param_groups):
            raise UnsupportedError(
                "only the engine has bias_correction=False; give this optimizer to initialize, "
                "and call engine.step()"
            )
        return super().step(closure)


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
