"""The Trainer, with the engine in place of DistributedDataParallel and AdamW.

The loop stays transformers' own: it reaches the engine through the accelerator and the optimizer.
"""

# mypy: disable-error-code="misc, valid-type"
# ruff: noqa: ANN401

import contextlib
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch import nn
from transformers.training_args import OptimizerNames

from czero._checkpointing import _base_model, _hyperparameters
from czero._initialize import initialize
from czero.engine import Engine
from czero.errors import ArgumentError, NumericError
from czero.hf import _best_model, _checkpoint_folders, _full_precision, _run_plan
from czero.hf._accelerator import EngineAccelerator, EngineOptimizer
from czero.hf._fill import make_config
from czero.hf._input_casting import InputCaster
from czero.hf.arguments import TrainingArguments, TrainingArgumentsMixin
from czero.zero import GatheredParameters

if TYPE_CHECKING:
    _Trainer = transformers.Trainer
else:
    _Trainer = object

# Checkpoints have no public hooks. If one of these went, they would silently lose their state.
_PRIVATE_HOOKS = (
    "_init_training_state",
    "_load_best_model",
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
    "_prepare_inputs",
    "_save",
    "_save_optimizer_and_scheduler",
)
if _gone := [name for name in _PRIVATE_HOOKS if not hasattr(transformers.Trainer, name)]:
    raise ImportError(
        f"the Trainer of transformers {transformers.__version__} has no {_gone[0]}, which "
        "czero.hf needs; install transformers 5.27"
    )


def _position_of_args(kind: type) -> int | None:
    """Among the positional arguments of the first constructor after the mixin's to name it."""
    for base in kind.__mro__[kind.__mro__.index(TrainerMixin) + 1 :]:
        _, *parameters = inspect.signature(base.__init__).parameters.values()
        for position, parameter in enumerate(parameters):
            if parameter.name == "args" and parameter.kind is not parameter.VAR_POSITIONAL:
                return position if parameter.kind is not parameter.KEYWORD_ONLY else None
    return None


def _with_default_args(
    kind: type, arguments: tuple[Any, ...], named: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A constructor's arguments, with czero's TrainingArguments if they have none."""
    given = (*arguments, named.get("args"))
    if any(isinstance(value, transformers.TrainingArguments) for value in given):
        return arguments, named
    default = TrainingArguments(output_dir="tmp_trainer")
    position = _position_of_args(kind)
    if position is None or position >= len(arguments):
        return arguments, {**named, "args": named.get("args") or default}
    return (
        *arguments[:position],
        arguments[position] or default,
        *arguments[position + 1 :],
    ), named


class TrainerMixin(_Trainer):
    """Goes before a subclass of transformers.Trainer among a class's bases."""

    optimizer: Any
    lr_scheduler: Any
    _plan: _run_plan.RunPlan
    _scheduler_settings: dict[str, Any] | None

    def __init__(self, *arguments: Any, **named: Any) -> None:
        self._caster: InputCaster | None = None  # In a 16-bit run.
        self._own_optimizer: torch.optim.Optimizer | None = None  # Not one from the user's code.
        self._given_optimizers: tuple[Any, Any] = (None, None)
        arguments, named = _with_default_args(type(self), arguments, named)
        super().__init__(*arguments, **named)
        make_config(self.args, n_steps=None)  # Its faults should not wait for train().
        # On the instance, so that it also covers a subclass's own prediction_step.
        self.prediction_step: Any = self._serving_others()(self.prediction_step)

    @property
    def engine(self) -> Engine | None:
        """From the start of train() on."""
        return self.accelerator.engine

    def create_accelerator_and_postprocess(self) -> None:
        # Checked here, since a subclass may replace its `args`, as TRL's do with other classes.
        kind = type(self.args)
        if not issubclass(kind, TrainingArgumentsMixin):
            raise ArgumentError(
                f"args is a {kind.__module__}.{kind.__name__}; use czero.hf.TrainingArguments, "
                f"or a class with the bases czero.hf.TrainingArgumentsMixin and {kind.__name__}"
            )
        super().create_accelerator_and_postprocess()
        self.accelerator: EngineAccelerator = EngineAccelerator(self.accelerator, self._start)

    def train(self, *arguments: Any, **named: Any) -> Any:
        """Each call starts a new engine, and so new moments, unless it resumes."""
        if self.engine is not None:
            if self.model_init is None:
                _full_precision.destroy_keeping_weights(self.engine)
            self.engine.destroy()
            self.accelerator.engine = None
        if self._caster is not None:
            self._caster.remove_hooks()
            self._caster = None
        if isinstance(self.optimizer, EngineOptimizer):
            self.optimizer, self.lr_scheduler = self._given_optimizers
        output = super().train(*arguments, **named)
        if self.engine is not None and 0 < self.engine.global_steps == self.engine.skipped_steps:
            raise NumericError(
                f"all {self.engine.global_steps} steps were skipped, since their gradients were "
                "not finite, so the model has not trained; look for the cause in the data, or in "
                "fp16 lower fp16.initial_scale_power"
            )
        return output

    def set_initial_training_values(self, *arguments: Any, **named: Any) -> Any:
        values = super().set_initial_training_values(*arguments, **named)
        _, steps_per_epoch, _, _, batch_rows, _, n_steps = values
        args = self.args
        self._plan = _run_plan.RunPlan(
            n_steps,
            steps_per_epoch,
            batch_rows,
            *_run_plan.describe_rows(self.train_dataset),
            data_seed=args.seed if args.data_seed is None else args.data_seed,
            learning_rate=float(args.learning_rate),
            request=_run_plan.describe_request(self),
        )
        return values

    def _init_training_state(
        self, n_steps: int, steps_per_epoch: int, n_epochs: int, folder: str | None, trial: Any
    ) -> Any:
        """Returns the epochs and the batches to skip."""
        place = super()._init_training_state(n_steps, steps_per_epoch, n_epochs, folder, trial)
        if folder is None:
            return place
        saved = _checkpoint_folders.read_plan(Path(folder))
        _run_plan.check_resume(self._plan, saved, self.state, self.args, folder)
        if self.args.load_best_model_at_end:
            self.state.best_model_checkpoint = _checkpoint_folders.find_best(Path(folder))
        # Within an epoch, transformers would make one more step before it saw the end.
        return (n_epochs, 0) if self.state.global_step == n_steps else place

    def create_scheduler(self, *arguments: Any, **named: Any) -> Any:
        scheduler = super().create_scheduler(*arguments, **named)
        self._scheduler_settings = _hyperparameters.describe_scheduler(self.lr_scheduler)
        return scheduler

    def create_optimizer(self, *arguments: Any, **named: Any) -> Any:
        is_own = self.optimizer is None and self.optimizer_cls_and_kwargs is None
        # The engine has the state, so no kind of AdamW needs its own package.
        asked, self.args.optim = self.args.optim, OptimizerNames.ADAMW_TORCH
        try:
            optimizer = super().create_optimizer(*arguments, **named)
        finally:
            self.args.optim = asked
        if is_own:
            self._own_optimizer = optimizer
        return optimizer

    def _start(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> Engine:
        config = make_config(self.args, self._plan.n_steps)
        # The config's blocks win over the Trainer's defaults, and the user's objects over both.
        is_own = optimizer is self._own_optimizer and self.lr_scheduler is None
        self._given_optimizers = (None if is_own else optimizer, self.lr_scheduler)
        groups: list[dict[str, Any]] | None = None
        if is_own and config.get("optimizer"):
            # A loss's own parameters are in the optimizer, but not in the model.
            groups = [{"params": [p for group in optimizer.param_groups for p in group["params"]]}]
            if config.get("czero.decay_biases_and_norms") is False:
                decaying, others = (group["params"] for group in optimizer.param_groups)
                groups = [{"params": decaying}, {"params": others, "weight_decay": 0.0}]
        is_empty = any(parameter.is_meta for parameter in model.parameters())
        engine, _, _, self.lr_scheduler = initialize(
            model=model,
            optimizer=None if groups else optimizer,
            model_parameters=groups,
            lr_scheduler=self.lr_scheduler,
            config=config,
            weights=(getattr(model, "name_or_path", None) or None) if is_empty else None,
            device=self.args.device,
            dist_init_required=self.args.world_size > 1,
        )
        # The Trainer moves the schedule, and calls step() only when it has accumulated enough.
        engine.lr_scheduler = None
        engine.set_gradient_accumulation_boundary(True)
        if _full_precision.is_16_bit(engine):
            dtype = torch.bfloat16 if engine.bfloat16_enabled() else torch.float16
            self._caster = InputCaster(model, dtype, self.label_names)
        return engine

    def _prepare_inputs(self, inputs: Any) -> Any:
        inputs = super()._prepare_inputs(inputs)
        return self._caster.prepare(inputs) if self._caster else inputs

    @contextlib.contextmanager
    def compute_loss_context_manager(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(super().compute_loss_context_manager())
            if self._caster is not None:
                stack.enter_context(self._caster.autocast(self.args.device))
            yield

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        """The step clips at no cost, and then fills in the norm. A callback cannot wait so long."""
        idle = transformers.TrainerCallback.on_pre_optimizer_step
        hooks = (getattr(type(c), idle.__name__, idle) for c in self.callback_handler.callbacks)
        if all(hook is idle for hook in hooks):
            return self.optimizer.grad_norm
        return super()._clip_grad_norm(model)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        return self.optimizer.grad_norm if grad_norm is None else grad_norm

    def _sharding_engine(self) -> Engine | None:
        engine = self.engine
        return engine if engine and engine.zero_optimization_partition_weights() else None

    @contextlib.contextmanager
    def _serving_others(self) -> Iterator[None]:
        """A rank that has finished generating serves the others' weights without delay."""
        yield
        if engine := self._sharding_engine():
            engine.end_pass()

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Writes whole weights, in the types they came in. Collective in stage 3 or 16 bits."""
        engine, model = self.engine, self.model
        if engine is None or not (self._sharding_engine() or _full_precision.is_16_bit(engine)):
            super().save_model(output_dir, _internal_call)
            return
        if type(self)._save is transformers.Trainer._save:
            values = engine.exact_parameters(_base_model.saved_parameters(model)) or {}
            if self.args.should_save:
                self._save(output_dir, state_dict=_full_precision.state_dict(model, values))
        else:  # It may read the model in any way.
            rounded = (
                _base_model.saved_parameters(model) if _full_precision.is_16_bit(engine) else ()
            )
            values = engine.exact_parameters(rounded) or {}
            with (
                GatheredParameters(model.parameters()),
                _full_precision.in_state_dicts(model, values),
            ):
                super().save_model(output_dir, _internal_call=True)
        _full_precision.correct_config(Path(output_dir or self.args.output_dir), model, values)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        assert self.engine is not None
        folder = Path(output_dir)
        _checkpoint_folders.save(
            self.engine, self.lr_scheduler, folder, self._plan, self._scheduler_settings
        )

    def _load_from_checkpoint(self, folder: str, *arguments: Any, **named: Any) -> None:
        """Runs before there is an engine. The tag waits for that, and has the exact weights."""
        _checkpoint_folders.check_resumable(Path(folder))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            assert self.engine is not None
            _checkpoint_folders.resume(
                self.engine, self.lr_scheduler, Path(checkpoint), self._scheduler_settings
            )

    def _determine_best_metric(self, *arguments: Any, **named: Any) -> Any:
        """The best model can only be loaded if it is saved, also between two `save_steps`."""
        is_best = super()._determine_best_metric(*arguments, **named)
        if is_best and self.args.load_best_model_at_end:
            self.control.should_save = True
        return is_best

    def _load_best_model(self) -> None:
        assert self.engine is not None
        folder = Path(self.state.best_model_checkpoint)
        self.accelerator.wait_for_everyone()  # Rank 0 may still be writing it.
        if _checkpoint_folders.has_tag(folder):
            _checkpoint_folders.load_tag(self.engine, folder, weights_only=True)
        else:
            _best_model.load_weights(self.engine, folder, super()._load_best_model)


class Trainer(TrainerMixin, transformers.Trainer):
    """transformers.Trainer, on czero's engine."""


class Seq2SeqTrainer(TrainerMixin, transformers.Seq2SeqTrainer):
    """transformers.Seq2SeqTrainer, on czero's engine."""
