"""Times DeepSpeed's and PyTorch's AdamW for adamw.py, as one of harness.py's workers.

Usage: adamw_peers.py NUMEL
A request is "DeepSpeed" or "PyTorch". Each peer takes the shortest way
that it offers: buffers are reused, and scaling and casts are fused wherever its kernel can.
"""

import os
import sys
from typing import Any

# Huge pages, as czero has. PyTorch reads this as it loads.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

import torch

from peer import serve

SETTINGS: dict[str, Any] = {"lr": 1e-4, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}


class MixedPrecision:
    """bf16 gradients and weights around an fp32 master."""

    def __init__(self, numel: int) -> None:
        self.grad = (torch.rand(numel) - 0.5).bfloat16()
        self.weight = torch.empty_like(self.grad)
        self.master = torch.rand(numel) - 0.5
        self.master_grad = self.grad.float()
        self.master.grad = self.master_grad

    def widen_gradient(self) -> float:
        """Returns the divisor that clips it to a norm of 1."""
        self.master_grad.copy_(self.grad)
        return max(1.0, float(torch.linalg.vector_norm(self.master_grad)) + 1e-6)


class DeepSpeed(MixedPrecision):
    def __init__(self, numel: int) -> None:
        # Importing DeepSpeed prints, so it waits until standard output is set aside.
        import deepspeed.ops.adam

        super().__init__(numel)
        self.optimizer = deepspeed.ops.adam.DeepSpeedCPUAdam([self.master], **SETTINGS)

    def clipped(self) -> None:
        scale = 1 / self.widen_gradient()
        if self._offers("copy_supported"):
            one_piece = (len(self.weight), self._weight_piece, lambda *_: None)
            self.optimizer.step(grad_scale=scale, bf16_copy=one_piece)
            return
        if self._offers("grad_scale_supported"):
            self.optimizer.step(grad_scale=scale)
        else:
            self.master_grad.mul_(scale)
            self.optimizer.step()
        self.weight.copy_(self.master)

    def _offers(self, question: str) -> bool:
        """That depends on its release and on the CPU."""
        return hasattr(self.optimizer, question) and bool(getattr(self.optimizer, question)())

    def _weight_piece(self, _: torch.Tensor, start: int, count: int) -> torch.Tensor:
        return self.weight[start : start + count]


class PyTorch(MixedPrecision):
    def __init__(self, numel: int) -> None:
        super().__init__(numel)
        self.optimizer: Any = torch.optim.AdamW([self.master], fused=True, **SETTINGS)

    def clipped(self) -> None:
        # This is how torch.amp.GradScaler has the fused kernel divide the gradient.
        self.optimizer.grad_scale = torch.tensor(self.widen_gradient())
        self.optimizer.step()
        self.optimizer.grad_scale = None
        self.weight.copy_(self.master)


def main() -> None:
    numel = int(sys.argv[1])
    deepspeed, pytorch = DeepSpeed(numel), PyTorch(numel)
    serve({"DeepSpeed": deepspeed.clipped, "PyTorch": pytorch.clipped})


if __name__ == "__main__":
    main()
