"""Stand-ins for accelerate's objects, through which the Trainer's own loop drives the engine."""

# mypy: disable-error-code="misc"
# ruff: noqa: ANN401

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import DynamoBackend
from torch import nn

from czero.engine import Engine
from czero.errors import ArgumentError


class EngineOptimizer(AcceleratedOptimizer):
    def __init__(self, engine: Engine) -> None:
        super().__init__(engine.optimizer, device_placement=False)
        self._engine = engine
        # The Trainer asks for the norm before the step, and reads it after.
        self.grad_norm = torch.tensor(math.nan, dtype=torch.float64)

    def step(self, closure: None = None) -> None:
        self._engine.step()
        self.grad_norm.fill_(self._engine.get_global_grad_norm())

    @property
    def step_was_skipped(self) -> bool:
        return not self._engine.was_step_applied()


class EngineAccelerator(Accelerator):
    """Makes an engine where accelerate would wrap the model in DistributedDataParallel."""

    def __init__(
        self, plain: Accelerator, start: Callable[[nn.Module, torch.optim.Optimizer], Engine]
    ) -> None:
        self.__dict__ = plain.__dict__  # The Trainer has set it up, and keeps some of its methods.
        self._start = start
        self.engine: Engine | None = None

    def prepare(self, *objects: Any, **options: Any) -> Any:
        match objects:
            case (nn.Module() as model, torch.optim.Optimizer() as optimizer):
                self.engine = self._start(model, optimizer)
                if self.state.dynamo_plugin.backend != DynamoBackend.NO:
                    self.engine.compile(**self.state.dynamo_plugin.to_kwargs())
                self._optimizers = [EngineOptimizer(self.engine)]
                self._models = [model]
                return model, self._optimizers[0]
        if any(isinstance(item, torch.optim.Optimizer) for item in objects):
            raise ArgumentError(
                "czero needs the model and its optimizer together; give the Trainer a model that "
                "is not wrapped, as in DistributedDataParallel"
            )
        return super().prepare(*objects, **options)

    def prepare_model(self, model: nn.Module, *options: Any, **named: Any) -> Any:
        if self.engine is not None and model is self.engine.module:
            return model
        return super().prepare_model(model, *options, **named)

    def backward(self, loss: torch.Tensor, retain_graph: bool = False) -> None:
        """The Trainer has already divided the loss by the step's tokens or micro-batches."""
        if self.engine is None:
            raise ArgumentError("there is no engine before train(); call that first")
        self.engine.backward(loss, retain_graph, scale_wrt_gas=False)

    def clip_grad_norm_(
        self, parameters: Iterable[torch.Tensor], max_norm: float, norm_type: float = 2
    ) -> torch.Tensor:
        if max_norm != math.inf:
            return nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)
        listed = [parameters] if isinstance(parameters, torch.Tensor) else parameters
        return nn.utils.get_total_norm([p.grad for p in listed if p.grad is not None], norm_type)
