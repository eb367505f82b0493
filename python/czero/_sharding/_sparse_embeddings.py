"""Sparse gradients for large embeddings on the CPU.

A batch touches few rows, yet autograd would fill a whole table with zeros for them, and where the
table is tied, make a third to add the two in. That is the peak of a step's memory. So the rows go
straight to the engine's dense gradient. On a GPU, adding them would not give the same bits twice.
"""

import functools
from collections.abc import Callable

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from czero._hooks import UncompiledHook
from czero._sharding._parameter import link_of, unguarded

_MIN_NUMEL = 1 << 20

# Takes a weight's index and a part of its gradient. False leaves that part to autograd.
Taker = Callable[[int, torch.Tensor], bool]


def _qualifies(module: nn.Module) -> bool:
    if type(module) is not nn.Embedding or module.sparse or module.scale_grad_by_freq:
        return False
    weight = module.weight
    return bool(link_of(weight) and weight.is_cpu and weight.numel() >= _MIN_NUMEL)


def _begin(module: nn.Embedding, *_: object) -> None:
    with unguarded():  # The user's own hooks expect the whole gradient, and a dense one.
        module.sparse = not module.weight._backward_hooks


def _end(take: Taker, module: nn.Embedding, _inputs: object, output: torch.Tensor | None) -> None:
    link = link_of(module.weight)
    if module.sparse and link and output is not None and output.grad_fn is not None:
        output.grad_fn.register_hook(functools.partial(_divert, take, link.weight.index))
    module.sparse = False


def _divert(
    take: Taker, index: int, gradients: tuple[torch.Tensor | None, ...], _outputs: object
) -> tuple[None] | None:
    rows = gradients[0]
    return (None,) if rows is not None and rows.is_sparse and take(index, rows) else None


def use_sparse_gradients(model: nn.Module, take: Taker) -> list[RemovableHandle]:
    """Only for the time of each call, so that copies of the model are as they were."""
    hooks = []
    for module in filter(_qualifies, model.modules()):
        hooks.append(module.register_forward_pre_hook(UncompiledHook(_begin)))
        # First, so that it sees the lookup's own output, and not what another hook makes of it.
        end = UncompiledHook(_end, take)
        hooks.append(module.register_forward_hook(end, prepend=True, always_call=True))
    return hooks
