"""From a model and a config to an engine."""

# ruff: noqa: ANN401

import argparse
import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from czero import _conversions, _versions, distributed
from czero import optimizer as optim
from czero._checkpointing import _base_model
from czero._checkpointing._from_pretrained import find_pretrained
from czero._config import Config, Source
from czero._ffi import _c, _tables
from czero._ffi._c import lib
from czero._ffi._communicator import Communicator
from czero._ffi._memory import return_free_memory
from czero._ffi._native import Native
from czero._initial_weights import Files, InitialWeights, place_buffers
from czero._monitor import Monitor
from czero._registry import ParameterRegistry
from czero._sharding._access import CAN_MAKE_DECOYS
from czero._sharding._allocator import Allocator
from czero._sharding._overlapped_weights import OverlappedWeights
from czero._sharding._parameter import link_of
from czero._sharding._sharded_weights import ShardedWeights
from czero._sharding._units import Selector, unit_modules
from czero._sharding._weights import Weights
from czero.data import make_loader
from czero.engine import Engine
from czero.errors import ArgumentError, ConfigError, UnsupportedError


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Adds --deepspeed and --deepspeed_config, which initialize reads from `args`."""
    group = parser.add_argument_group("czero")
    group.add_argument("--deepspeed", action="store_true", help="for the script to test")
    group.add_argument("--deepspeed_config", metavar="FILE", help="a DeepSpeed JSON config")
    return parser


def _choose_config(args: Any, *given: Source | Config | None) -> Config:
    sources = [s for s in (*given, getattr(args, "deepspeed_config", None)) if s is not None]
    if not sources:
        raise ConfigError("initialize needs a config; give it `config`, or --deepspeed_config")
    if any(source != sources[0] for source in sources):
        raise ConfigError("initialize got two configs; give `config` or --deepspeed_config")
    return sources[0] if isinstance(sources[0], Config) else Config(sources[0])


def _choose_gpu(model: nn.Module, device: torch.device | str | None) -> int | None:
    if device is None:
        on_gpu = (parameter.device for parameter in model.parameters() if parameter.is_cuda)
        device = next(on_gpu, "cuda" if torch.cuda.is_available() else "cpu")
    chosen = torch.device(device)
    if chosen.type not in ("cpu", "cuda"):
        raise UnsupportedError(f'device is "{device}"; czero trains on "cpu" or "cuda"')
    if chosen.type == "cpu":
        return None
    return distributed.gpu_index() if chosen.index is None else int(chosen.index)


def _settle_gpu(gpu: int, device: torch.device | str | None, comm: Communicator) -> int:
    """Collective. A GPU that `device` names is never replaced."""
    spread = distributed.spread_over_gpus(gpu, comm.all_gather_object, comm.rank)
    return spread if device is None or torch.device(device).index is None else gpu


def _take_over(model: Any) -> None:
    if isinstance(model, Engine | nn.parallel.DistributedDataParallel | nn.DataParallel):
        raise ArgumentError(f"model is a {type(model).__name__}; give initialize its .module")
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"model is {type(model).__name__}; give initialize a torch.nn.Module")
    for parameter in model.parameters():
        if link := link_of(parameter):
            link.owner.close(True)
        if link_of(parameter):
            raise ArgumentError("the model's weights went with its last engine; build it again")


def _list_parameters(model: nn.Module, given: Iterable[Any] | None) -> list[Any]:
    """They are read twice, and so are those of each group."""
    if isinstance(given, torch.Tensor | set):
        raise ArgumentError(f"model_parameters is a {type(given).__name__}; give a list")
    entries = list(model.parameters() if given is None else given)
    for entry in entries:
        if isinstance(entry, dict) and isinstance(entry.get("params"), Iterator):
            entry["params"] = list(entry["params"])
    return entries


def _trains(
    parameters: list[Any], optimizer: Any, config: Config, has_default_optimizer: bool
) -> bool:
    if optimizer is not None or config.get("optimizer") is not None:
        return True
    groups = optim.make_groups(parameters) if parameters else []
    may_train = any(p.requires_grad for group in groups for p in group["params"])
    return has_default_optimizer and may_train


def _start_engine(
    native: Native,
    registry: ParameterRegistry,
    groups: list[optim.Group],
    config: Config,
    initial: InitialWeights,
    trains: bool,
) -> Weights:
    allocator = Allocator(native)
    with contextlib.ExitStack() as stack:
        with native.comm.propagating_failure():
            params = _c.create(lib.cz_params_create)
            stack.callback(lib.cz_params_destroy, params)
            optim.declare_groups(params, groups, config)
            registry.declare(params)
            table = stack.enter_context(_tables.make("the model", initial.items()))
        options = _c.cz_engine_options(config=config.handle, params=params, weights=table)
        options.evaluate_only = not trains
        options.allocator = allocator.pointer
        options.max_retained_nbytes = _c.CZ_AS_CONFIGURED
        native.start(options)
    return _choose_weights(native.info())(native, registry, allocator)


def _choose_weights(info: _c.cz_engine_info) -> type[Weights]:
    if info.shards_weights:
        return ShardedWeights
    return OverlappedWeights if info.overlaps_update and CAN_MAKE_DECOYS else Weights


def _choose_scheduler(
    native: Native, optimizer: optim.Optimizer, given: Any, config: Config
) -> Any:
    if given is None:
        return optim.ConfigScheduler(native, optimizer) if config.get("scheduler.type") else None
    return given if hasattr(given, "step") and not isinstance(given, type) else given(optimizer)


def _check_scheduler(scheduler: Any, optimizer: Any) -> None:
    if getattr(scheduler, "optimizer", optimizer) is not optimizer:
        raise ArgumentError(
            "lr_scheduler belongs to another optimizer; give initialize that one, or a function "
            "that makes the scheduler from an optimizer"
        )


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Any = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int = distributed.DEFAULT_PORT,
    mpu: None = None,
    dist_init_required: bool | None = None,
    collate_fn: Callable[..., Any] | None = None,
    config: Source | Config | None = None,
    mesh_param: None = None,
    config_params: Source | None = None,
    *,
    units: Iterable[Selector] | None = None,
    weights: Files | None = None,
    device: torch.device | str | None = None,
    default_optimizer: bool = True,
) -> tuple[Engine, optim.Optimizer | None, Any, Any]:
    """Collective. Returns the engine, its optimizer, a loader or None, and a scheduler or None.

    `optimizer` is an Adam or AdamW, or a function that makes one from `model_parameters`, which
    are parameters or groups, and by default all of the model's. `lr_scheduler` is a scheduler, or
    a function that makes one from the optimizer.

    `units` names modules whose parameters are gathered together. `weights` is a model's folder or
    file to start from, as a model on the meta device needs. `device` is by default the model's
    GPU unless another rank's model is there too, or else this rank's GPU, or else the CPU.

    With no optimizer here or in the config, AdamW trains what requires a gradient. If nothing
    does, or without `default_optimizer`, the engine only evaluates, and the optimizer is None.
    """
    if mpu is not None or mesh_param is not None:
        raise UnsupportedError("czero is data-parallel only; remove mpu and mesh_param")
    distributed.init_distributed(
        distributed_port=distributed_port, dist_init_required=dist_init_required
    )
    _take_over(model)
    assert model is not None
    if find_pretrained(model) and _conversions.has_rules():
        _versions.require("transformers")  # Or the first save would fail.
    native = Native(Communicator())
    with contextlib.ExitStack() as on_failure, contextlib.ExitStack() as stack:
        on_failure.callback(native.close)
        with native.comm.propagating_failure():
            settings = _choose_config(args, config, config_params)
            registry = ParameterRegistry(model, unit_modules(model, units), units is None)
            parameters = _list_parameters(model, model_parameters)
            trains = _trains(parameters, optimizer, settings, default_optimizer)
            if callable(optimizer):
                optimizer = optimizer(parameters)
            if optimizer is not None:
                optim.check_client(optimizer)
                optim.fill_config(settings, optimizer)
            _check_scheduler(lr_scheduler, optimizer)
            groups: list[optim.Group] = [{"params": []}]
            if trains:
                groups = optimizer.param_groups if optimizer else optim.make_groups(parameters)
            registry.join_groups(groups)
            monitor = Monitor(settings.source if trains else {}, native.comm.rank)
            gpu = _choose_gpu(model, device)
            initial = InitialWeights(registry, weights, stack)
        if gpu is not None:
            native.open_gpu(_settle_gpu(gpu, device, native.comm))
        initial.broadcast(native.comm)
        samples = native.comm.all_gather_object(registry.quantized.samples)
        with native.comm.propagating_failure():
            registry.quantized.check_alike(samples)
            registry.quantized.check_device(native.device)
            base = _base_model.describe(model, initial)
        bound = _start_engine(native, registry, groups, settings, initial, trains)
        bound.bind(registry.units)
        on_failure.pop_all()
    place_buffers(registry, native.device, native.dtype)
    return_free_memory(native.device)

    if native.comm.rank == 0:
        for line in (*settings.warnings(), *_c.decode(native.info().warning or b"").splitlines()):
            warnings.warn(line, stacklevel=2)
    engine_optimizer = optim.Optimizer(native, groups, optimizer)
    scheduler = None
    if trains:
        scheduler = _choose_scheduler(native, engine_optimizer, lr_scheduler, settings)
    engine = Engine(bound, engine_optimizer, scheduler, base)
    engine.monitor = monitor
    engine.config_source = settings.source
    if training_data is not None:
        drop_last = bool(settings.get("dataloader_drop_last"))
        engine.training_dataloader = make_loader(engine, training_data, collate_fn, drop_last)
    return (
        engine,
        engine_optimizer if trains else None,
        engine.training_dataloader,
        engine.lr_scheduler,
    )
