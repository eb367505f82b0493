"""DeepSpeed's side of gradients.py. Usage: gradients_peer.py CONFIG N_TENSORS NUMEL N_RANKS"""

import json
import sys

import torch

from peer import join_ranks, serve

config = json.loads(sys.argv[1])
n_tensors, numel, n_ranks = map(int, sys.argv[2:])
join_ranks(n_ranks)
GRADIENT = (torch.rand(numel) - 0.5).bfloat16()


class GiveGradient(torch.autograd.Function):  # type: ignore[misc]
    """A layer that computes nothing, and whose weight's gradient is a copy."""

    @staticmethod
    def forward(_: object, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return x.clone()

    @staticmethod
    def backward(_: object, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return gradient, GRADIENT.clone()


class Layer(torch.nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(GRADIENT.clone())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return GiveGradient.apply(x, self.weight)


def main() -> None:
    import deepspeed  # It reads the environment as it loads.

    model = torch.nn.Sequential(*(Layer() for _ in range(n_tensors)))
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=config
    )

    def step() -> None:
        engine.backward(engine(torch.zeros(1, dtype=torch.bfloat16, requires_grad=True)).sum())
        engine.step()

    serve({"step": step})


if __name__ == "__main__":
    main()
