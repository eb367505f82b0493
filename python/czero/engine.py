"""The engine that initialize returns."""

# mypy: disable-error-code="misc"
# ruff: noqa: ANN401

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from czero._batch_norm import BatchNormSnapshot, has_batch_norm
from czero._checkpointing import _base_model, _hyperparameters, _outside_scheduler, _saving
from czero._checkpointing._saving import PathLike
from czero._ffi import _c, _tables
from czero._ffi._c import lib
from czero._ffi._memory import return_free_memory
from czero._freezing import Freezing
from czero._hooks import EagerHook, UncompiledHook
from czero._monitor import Monitor
from czero._settings import Settings
from czero._sharding._foreign_gradients import is_any_in_backward
from czero._sharding._gradient_shards import GradientShards
from czero._sharding._reducer import Reducer
from czero._sharding._sharded_weights import ShardedWeights
from czero._sharding._step_barrier import CallSite, StepBarrier
from czero._sharding._weights import Weights
from czero.errors import ArgumentError, NotFoundError, UnsupportedError
from czero.optimizer import ConfigScheduler, Optimizer

T = TypeVar("T")


class Engine(Settings, nn.Module):
    """Calls the model, and has its attributes. Methods are collective unless they only ask."""

    def __init__(
        self, weights: Weights, optimizer: Optimizer, lr_scheduler: Any, base: _base_model.BaseModel
    ) -> None:
        nn.Module.__init__(self)
        Settings.__init__(self, weights.native)
        self.module = weights.registry.model
        self.training: bool = self.module.training
        self.optimizer = optimizer
        self.lr_scheduler = lr_scheduler
        self.training_dataloader: Any = None
        self.micro_steps = 0
        self.global_samples = 0
        self.monitor = Monitor({}, self.global_rank)  # initialize puts the config's in its place.

        self._weights = weights
        self._trains = weights.registry.trains
        self._accumulated = weights.gradient
        self._reducer = Reducer(weights.native, weights.registry, weights.gradient)
        self._freezing = Freezing(weights, self._reducer)
        self._batch_norm = BatchNormSnapshot(self.module)
        self._barrier = StepBarrier(weights, self._abandon_step)
        n_tensors = len(weights.registry.weights)
        self._accumulated.shards = GradientShards(
            weights.native, n_tensors, self._barrier_for_gradients
        )
        self._accumulated.foreign.loss_factor = self._loss_factor
        self._own_base = self._run_base = base  # They differ once a run is resumed.
        self._initial_values = _hyperparameters.describe(optimizer, lr_scheduler)
        self._schedule_scale = _hyperparameters.describe_schedule_scale(
            self.train_batch_size(), self.config
        )
        self._n_accumulated = 0  # Of micro_steps, since the last update.
        self._boundary: bool | None = None
        self._has_graph = False  # The model was called with gradients since the last backward().
        self._has_backward = False  # Since the last step().
        self._grad_norm: float | None = None
        self._was_applied = False

        is_sharded = isinstance(weights, ShardedWeights)
        reduces_each_pass = self.world_size > 1 and self.zero_optimization_partition_gradients()
        self._ends_each_pass = is_sharded or reduces_each_pass or self.zero_use_cpu_optimizer()

        # Unless weights are sharded, backward() makes up for a hook that did not run, other than
        # for batch norm. So those stages save most hooks, and keep a compiled graph whole.
        heads = {head for unit in weights.registry.units for head in unit.modules}
        if not is_sharded:
            heads = set(filter(has_batch_norm, heads))
        heads.add(self.module)
        hook = (EagerHook if is_sharded else UncompiledHook)(self._before_forward)
        self._hooks = [head.register_forward_pre_hook(hook, prepend=True) for head in heads]
        weights.close = self.destroy

    def __getattr__(self, name: str) -> Any:
        try:
            return nn.Module.__getattr__(self, name)
        except AttributeError:
            if "module" not in self.__dict__.get("_modules", ()):
                raise
        try:
            return getattr(self.module, name)
        except AttributeError as error:
            raise AttributeError(
                f"neither czero's engine nor its model has {name}; docs/pytorch.md lists what the "
                "engine has"
            ) from error

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.module._compiled_call_impl is not None and not torch.compiler.is_compiling():
            self._before_forward(self.module, args)
        return self.module(*args, **kwargs)

    def compile(
        self,
        backend: str | Callable[..., Any] = "inductor",
        compile_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        """Compiles the model in place. Both `compile_kwargs` and `options` go to torch.compile."""
        self.module.compile(**{**(compile_kwargs or {}), **options, "backend": backend})

    @property
    def is_compiled(self) -> bool:
        return self.module._compiled_call_impl is not None or hasattr(self.module, "_orig_mod")

    def _before_forward(self, module: nn.Module, _inputs: object) -> None:
        if not self._trains or (self._has_graph and module is not self.module):
            return
        if not torch.is_grad_enabled() or is_any_in_backward():
            return
        # Giving up state can wait until no graph has views of the weights.
        is_due = not self._has_graph or self._freezing.to_unfreeze()
        if is_due and self._weights.is_idle():
            self._freezing.follow()
        if not self._has_graph and not self._is_within_step():
            self._batch_norm.take()
        self._has_graph = True

    def _is_within_step(self) -> bool:
        return self._has_backward or self._n_accumulated > 0

    def _check_trains(self, action: str) -> None:
        if not self._native.is_open:
            raise ArgumentError(
                f"cannot {action}, because this engine was destroyed, or a later one took its "
                "parameters; call initialize again, and give a second engine a copy of any "
                "parameter that they share"
            )
        if not self._trains:
            raise ArgumentError(
                f"cannot {action}, because this engine only evaluates; give initialize an "
                "optimizer, or a config with one, and parameters that require a gradient"
            )

    def backward(
        self, loss: torch.Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> torch.Tensor:
        """Adds to the step's gradient, which is a mean over ranks and micro-batches.

        Returns the loss, divided by the number of micro-batches if `scale_wrt_gas`.
        """
        self._check_trains("call backward()")
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            given = tuple(loss.shape) if isinstance(loss, torch.Tensor) else type(loss).__name__
            raise ArgumentError(f"the loss must be a tensor of one element, not {given}")
        if not loss.requires_grad and (self.world_size == 1 or not torch.is_grad_enabled()):
            raise ArgumentError(
                "the loss depends on no parameter that trains; compute it outside no_grad()"
            )
        self._weights.check_idle("call backward()")
        if not self._has_graph:
            self._freezing.follow()

        with (
            self._micro_batch(),
            self._accumulated.foreign.own_backward(scale_wrt_gas),
            self._weights.phases.backward(is_last=self.is_gradient_accumulation_boundary()),
        ):
            self._reducer.backward(loss.float() * self._loss_factor(scale_wrt_gas), retain_graph)
        self.monitor.add_loss(loss, self._loss_divisor(scale_wrt_gas))
        return loss / self._loss_divisor(scale_wrt_gas)

    def _loss_divisor(self, scale_wrt_gas: bool) -> int:
        return self.gradient_accumulation_steps() if scale_wrt_gas else 1

    def _loss_factor(self, scale_wrt_gas: bool) -> float:
        divisor = self._loss_divisor(scale_wrt_gas) * self.world_size
        return float(self._native.info().loss_scale / divisor)

    def _take_foreign_gradients(self) -> None:
        """Collective. Another engine's backward pass then counts as one of this engine's."""
        if self._accumulated.foreign.may_exist:
            with self._micro_batch():
                pass

    @contextlib.contextmanager
    def _micro_batch(self) -> Iterator[None]:
        """Collective. Around the giving of gradients."""
        self._flush_discards()
        self._accumulated.begin_micro_batch()
        self._has_graph = False
        self._has_backward = True
        try:
            self._reducer.hand_over(self._accumulated.foreign.take())
            yield
            self._accumulated.end_backward()
        except BaseException as failure:
            if self.world_size > 1:
                self._barrier.wait(CallSite.BACKWARD, failure)
            raise
        if self._ends_each_pass:
            self._barrier.wait(CallSite.BACKWARD)

    def end_pass(self) -> None:
        """Waits for all ranks and for the update, and releases the weights still gathered."""
        self._weights.check_idle("end a pass")
        self._barrier.wait(CallSite.OUTSIDE)

    def empty_partition_cache(self) -> None:
        """Releases the gathered weights that nothing uses. Any rank may call it alone."""
        if not is_any_in_backward():
            self._weights.forget_backward()
        self._weights.release_idle()
        if self._native.is_open:
            self._native.call(lib.cz_engine_drop_idle)
        return_free_memory(self.device)

    def _barrier_for_gradients(self) -> None:
        self._weights.check_idle("use the values of .grad")
        self._take_foreign_gradients()
        self._flush_discards()
        self._barrier.wait(CallSite.GRADIENTS)

    def _flush_discards(self) -> None:
        """Collective if anything was discarded. Ranks that disagree abandon the step."""
        if not self._accumulated.has_pending_discards:
            return
        self._barrier.wait(CallSite.DISCARD)
        if not self._accumulated.flush_discards_if_alike():
            self._abandon_step()
            raise ArgumentError(
                "the ranks discard different gradients, so this step was given up; call "
                "zero_grad() alike on all. The last update can still be saved"
            )

    def _abandon_step(self) -> None:
        """The ranks may have got to different micro-batches, so all go back to the last update."""
        self._accumulated.abandon()
        self.monitor.discard_losses()
        self.micro_steps -= self._n_accumulated
        self._n_accumulated = 0
        self._has_graph = self._has_backward = False

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the next step() updates the weights."""
        if self._boundary is not None:
            return self._boundary
        return (self.micro_steps + 1) % self.gradient_accumulation_steps() == 0

    def set_gradient_accumulation_boundary(self, is_boundary: bool | None) -> None:
        """Decides that in place of the count of micro-batches, until it is None again."""
        self._boundary = is_boundary

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Does nothing: the engine already communicates no more than its stage needs."""
        yield

    def step(self, lr_kwargs: Mapping[str, Any] | None = None) -> None:
        """Ends a micro-batch. At a boundary, updates the weights and moves the schedule."""
        self._check_trains("step")
        self._take_foreign_gradients()
        if not self._has_backward:
            raise ArgumentError("step() has no gradients; call engine.backward(loss) before each")
        self._was_applied = False
        if self.is_gradient_accumulation_boundary():
            self._update()
        else:
            self._accumulated.end_micro_batch()
            self._n_accumulated += 1
        self._has_backward = False
        self.micro_steps += 1
        if self._was_applied and self.lr_scheduler is not None:
            self.lr_scheduler.step(**(lr_kwargs or {}))
        if self.monitor.enabled and self._n_accumulated == 0:
            loss_scale = self.optimizer.loss_scale if self.fp16_enabled() else None
            self.monitor.write_update(self.global_samples, self.get_lr()[0], loss_scale)

    def _update(self) -> None:
        native, registry = self._native, self._weights.registry
        self._weights.check_idle("step")
        self._flush_discards()
        self._barrier.wait(CallSite.UPDATE)
        with native.stopping_on_failure():
            registry.check_unchanged()
            self.optimizer.send_hyperparameters()
        result = _c.cz_step_result()
        was_discarded = self._accumulated.was_discarded
        self._has_graph = False
        self._n_accumulated = 0
        self._accumulated.clear()
        self._batch_norm.clear()
        with self._weights.updating():
            native.call(lib.cz_engine_step, result)
        self._reducer.end_step()
        self._weights.check_writes()
        if self.world_size > 1:
            # Through .data, as batch norm itself writes them: a graph that is kept may hold them.
            buffers = registry.buffers().values()
            native.comm.broadcast(b.data for b in buffers if not isinstance(b, nn.Parameter))

        self._grad_norm = result.grad_norm
        self._was_applied = result.outcome == _c.CZ_STEP_APPLIED
        self.optimizer.overflow = result.outcome == _c.CZ_STEP_OVERFLOW
        self.global_samples += self.train_batch_size() or 0
        if result.outcome == _c.CZ_STEP_EMPTY and not was_discarded:
            raise ArgumentError(
                "no rank's loss depended on a parameter that trains, so the step did nothing; "
                "check requires_grad and the optimizer's groups"
            )
        is_routine = self.optimizer.overflow and self.fp16_enabled()
        if result.notice and not is_routine and self.global_rank == 0:
            warnings.warn(_c.decode(result.notice), stacklevel=3)

    def was_step_applied(self) -> bool:
        return self._was_applied

    def get_global_grad_norm(self) -> float | None:
        """Of the last update, before clipping."""
        return self._grad_norm

    def get_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def get_mom(self) -> list[tuple[float, float]]:
        return [group["betas"] for group in self.optimizer.param_groups]

    def _between_steps(self, action: str) -> None:
        if self._accumulated.exists:
            raise ArgumentError(
                f"cannot {action} while gradients are accumulating; do it after a step() for "
                "which is_gradient_accumulation_boundary() was true"
            )
        self._pause()
        self._batch_norm.clear()

    def _pause(self) -> None:
        self.end_pass()
        self._accumulated.flush_discards_if_alike()  # The step refuses discards that differ.
        with self._native.comm.propagating_failure():
            self._weights.registry.check_unchanged()

    def release_frozen(self) -> None:
        """Frees the optimizer state of parameters that have trained and are now switched off."""
        self._between_steps("release state")
        self._freezing.release()

    def save_checkpoint(
        self,
        save_dir: PathLike,
        tag: str | int | None = None,
        client_state: Mapping[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
        *,
        keep: int = 0,
        background: bool = False,
    ) -> bool:
        """Saves the model, the optimizer, the schedule and rank 0's `client_state`.

        That is the state after the last update. Gradients since then are not saved, and stay.

        Frozen parameters are saved once, and then linked into later tags. If they are excluded,
        their checksums stand in for them. `keep` removes all but that many of the run's tags.
        With `background` it returns once the state is copied: see wait_for_checkpoint().
        """
        self._check_trains("save a checkpoint")
        if not save_latest:
            raise UnsupportedError("the newest tag always becomes `latest`; use another folder")
        if keep < 0:
            raise ArgumentError(f"keep is {keep}; give the number of tags to keep, or 0 for all")
        self._pause()
        if not self._accumulated.exists and not self._accumulated.has_pending_discards:
            self._freezing.follow()
        scheduler = self.lr_scheduler
        modules = self._weights.registry.with_extra_state()
        state = {
            "client_state": dict(client_state or {}),
            "groups": self.optimizer.group_settings(),
            "scheduler": scheduler.state_dict() if hasattr(scheduler, "state_dict") else None,
            "outset": self._initial_values,
            "pace": self._schedule_scale,
            "base": self._run_base,
            "global_samples": self.global_samples,
            "quantized": self._weights.registry.quantized.samples,
            "extra_state": {name: module.get_extra_state() for name, module in modules.items()},
        }
        name = f"global_step{self.global_steps}" if tag is None else str(tag)
        _saving.save(
            self._weights,
            save_dir,
            name,
            state,
            earlier_buffers=self._batch_norm.copies() if self._is_within_step() else {},
            keep=keep,
            exclude_frozen=exclude_frozen_parameters,
            background=background,
        )
        return True

    def wait_for_checkpoint(self) -> None:
        """Returns once a background save is committed, or raises its failure.

        Saving, loading and destroy() begin with this.
        """
        self._native.finish_save()

    def load_checkpoint(
        self,
        load_dir: PathLike,
        tag: str | int | None = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: None = None,
    ) -> tuple[str | None, dict[str, Any] | None]:
        """Returns the tag's folder and its client_state.

        If no tag is named and nothing was ever saved there, warns and returns (None, None).
        """
        if custom_load_fn is not None:
            raise UnsupportedError("czero has no custom_load_fn; use the model's load_state_dict()")
        load_module_only = load_module_only or not self._trains
        self._accumulated.discard_if_requested()
        self._between_steps("load a checkpoint")
        self.wait_for_checkpoint()
        with contextlib.ExitStack() as stack:
            try:
                with self._native.comm.propagating_failure():
                    checkpoint = _saving.Checkpoint(
                        load_dir, None if tag is None else str(tag), stack
                    )
                    state = checkpoint.state()
                    buffers = checkpoint.read_buffers(self._weights, load_module_strict)
            except NotFoundError as error:
                if tag is not None or _saving.holds_training(load_dir):
                    raise
                warnings.warn(f"nothing was loaded: {error}", stacklevel=2)
                return None, None
            if saved := state.get("quantized"):
                self._weights.registry.quantized.check_saved(saved, checkpoint.path)
            if not load_module_only or _base_model.adapters_of(self.module):
                self._check_base(checkpoint, state.get("base"))
            if load_lr_scheduler_states and not load_module_only:
                self._check_scheduler(state, checkpoint.path)
                _hyperparameters.check_same_schedule_scale(
                    self._schedule_scale, self.lr_scheduler, state
                )
            options = _c.cz_load_options(partial=not load_module_strict)
            if load_module_only:
                options.weights = checkpoint.table
            else:
                options.resume = checkpoint.handle
                options.reset_moments = not load_optimizer_states
                options.keep_schedule = not load_lr_scheduler_states
            self._load(options, checkpoint, load_optimizer_states and not load_module_only)
        for name, buffer in self._weights.registry.buffers().items():
            buffer.data.copy_(buffers.get(name, buffer))
        for name, module in self._weights.registry.with_extra_state().items():
            if name in state.get("extra_state", ()):
                module.set_extra_state(state["extra_state"][name])
        if not load_module_only:
            self._resume(state, load_optimizer_states, load_lr_scheduler_states)
            if self.lr_scheduler is None and load_optimizer_states and load_lr_scheduler_states:
                groups = self.optimizer.param_groups
                _outside_scheduler.restore_rates(groups, state, Path(checkpoint.path))
            if load_optimizer_states and self.global_rank == 0:
                checkpoint.warn_of_other_state(self.config)
        return checkpoint.path, state.get("client_state", {})

    def _check_base(
        self, checkpoint: _saving.Checkpoint, saved: _base_model.BaseModel | None
    ) -> None:
        table, path = checkpoint.table, checkpoint.path
        self._on_rank_0(
            lambda: _base_model.check(self._weights, self._own_base, saved, table, path)
        )

    def _check_scheduler(self, state: dict[str, Any], path: str) -> None:
        if self.lr_scheduler is None or isinstance(self.lr_scheduler, ConfigScheduler):
            return
        remedy = "pass load_lr_scheduler_states=False, and the scheduler stays where it is"
        if not _hyperparameters.fits_scheduler(self.lr_scheduler, state.get("scheduler")):
            raise NotFoundError(
                f"{path} has no state for a scheduler of this kind; resume with the "
                f"schedule that the run had, or {remedy}"
            )
        saved = state.get("outset", self._initial_values)["scheduler"]
        _hyperparameters.check_same_scheduler(self._initial_values["scheduler"], saved, remedy)

    def _load(
        self, options: _c.cz_load_options, checkpoint: _saving.Checkpoint, with_moments: bool
    ) -> None:
        if with_moments:  # Also for parameters that are off now, and may be switched on again.
            idle = [w for w in self._weights.registry.weights if w.frozen and w.group is not None]
            self._freezing.change(
                [w for w in idle if _tables.n_updates(checkpoint.table, w.name)], []
            )
        self._native.call(lib.cz_engine_load, options)
        self._freezing.forget_history()
        self._weights.await_values()
        self._has_graph = False

    def _resume(self, state: dict[str, Any], with_optimizer: bool, with_schedule: bool) -> None:
        self.micro_steps = self.global_steps * self.gradient_accumulation_steps()
        self._n_accumulated = 0
        self._run_base = state.get("base", self._own_base)
        self.global_samples = state.get("global_samples", 0)
        scheduler = self.lr_scheduler
        groups = self.optimizer.param_groups
        restores_rates = with_optimizer if scheduler is None else with_schedule
        if restores_rates:
            _hyperparameters.restore_groups(groups, self._initial_values, state)
        if isinstance(scheduler, ConfigScheduler):
            scheduler.step()
        elif with_schedule and scheduler is not None:
            if "groups" not in state:
                _hyperparameters.restore_rates(groups, state["scheduler"])
            _hyperparameters.restore_scheduler(scheduler, groups, state["scheduler"])

    def _on_rank_0(self, read: Callable[[], T]) -> T | None:
        """Runs `read` while the others serve it. They all hear of its failure."""
        self.end_pass()
        result, failure = None, None
        try:
            result = read() if self.global_rank == 0 else None
        except Exception as exception:
            failure = exception
        self.end_pass()
        self._native.comm.agree(failure)
        return result

    def consolidated_state_dict(
        self, dtype: torch.dtype | None = None, exclude_frozen_parameters: bool = False
    ) -> dict[str, torch.Tensor] | None:
        """A copy of the model's state dict in RAM on rank 0, and None on the others.

        `dtype` is that of the parameters: by default the engine's; torch.float32 gives the masters.
        """
        chosen = dtype or self._native.dtype
        return self._on_rank_0(
            lambda: _saving.state_dict(self._weights, chosen, exclude_frozen_parameters)
        )

    def exact_parameters(
        self, parameters: Iterable[torch.Tensor], on_all_ranks: bool = False
    ) -> dict[torch.Tensor, torch.Tensor] | None:
        """Copies in RAM of their fp32 values, in the types that they had before initialize.

        Ranks other than 0 get None, unless `on_all_ranks`.
        """
        read = functools.partial(_saving.as_given, self._weights, list(parameters))
        if not on_all_ranks:
            return self._on_rank_0(read)
        self.end_pass()
        values = read()
        self.end_pass()
        return values

    def load_exact_parameters(self, values: Mapping[torch.Tensor, torch.Tensor]) -> None:
        """The reverse of exact_parameters(), alike on all ranks. The moments stay."""
        self._load_values(values, {})

    def _load_values(
        self,
        values: Mapping[torch.Tensor, torch.Tensor],
        moments: Mapping[tuple[str, int], _tables.Item],
    ) -> None:
        self._between_steps("replace weights or moments")
        self.wait_for_checkpoint()
        weights = filter(None, map(self._weights.registry.find, values))
        items = {weight.name: _tables.tensor_item(values[weight.parameter]) for weight in weights}
        with _tables.make("the values", items, moments=moments) as table:
            options = _c.cz_load_options(weights=table, partial=True, with_moments=True)
            self._native.call(lib.cz_engine_load, options)
        self._weights.await_values()

    def _zero3_consolidated_16bit_state_dict(
        self, exclude_frozen_parameters: bool = False
    ) -> dict[str, torch.Tensor] | None:
        """The Trainer saves adapters from this, so it keeps what PEFT saves, though frozen."""
        model, dtype = self.module, self._native.dtype
        spared = _base_model.saved_parameters(model) if _base_model.adapters_of(model) else ()
        return self._on_rank_0(
            lambda: _saving.state_dict(self._weights, dtype, exclude_frozen_parameters, spared)
        )

    def save_16bit_model(
        self,
        save_dir: PathLike,
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Streams the state dict, in the engine's type, to a .bin, .pt or .safetensors file."""
        path = Path(save_dir) / save_filename
        self._on_rank_0(lambda: _saving.export(self._weights, path, exclude_frozen_parameters))
        return True

    def destroy(self, keep_weights: bool = False) -> None:
        """Frees the engine, and leaves a plain model.

        Sharded weights go with the engine, unless `keep_weights` gathers them on every rank.
        """
        if not self._native.is_open:
            return
        self.wait_for_checkpoint()
        if keep_weights:
            self.end_pass()
        for hook in self._hooks:
            hook.remove()
        self._reducer.remove_hooks()
        self.optimizer.detach()
        self._weights.unbind(keep_weights)
        self._native.close()
        self._reducer.end_step()


DeepSpeedEngine = Engine
