"""Hands the Trainer's arguments to the library, which fills the config's "auto" keys from them."""

import dataclasses
import json
from collections.abc import Iterator

from czero._config import Config
from czero._ffi import _c
from czero.hf.arguments import TrainingArgumentsMixin, optimizer_name

_DEFAULT_CONFIG = {"zero_optimization": {"stage": 2}}

_ADAM_ARGUMENTS = {
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.betas[0]": "adam_beta1",
    "optimizer.params.betas[1]": "adam_beta2",
    "optimizer.params.eps": "adam_epsilon",
    "optimizer.params.weight_decay": "weight_decay",
}


def _argument(key: str, value: float, name: str, *, given: bool = True) -> _c.cz_config_argument:
    return _c.cz_config_argument(
        key=key.encode(), name=name.encode(), value=float(value), given=given
    )


def _general(args: TrainingArgumentsMixin) -> Iterator[_c.cz_config_argument]:
    """The Trainer's own loop goes by these, so they count as given even at their defaults."""
    rows, n_micro_batches = args.per_device_train_batch_size, args.gradient_accumulation_steps
    yield _argument("train_micro_batch_size_per_gpu", rows, "per_device_train_batch_size")
    yield _argument("gradient_accumulation_steps", n_micro_batches, "gradient_accumulation_steps")
    yield _argument(
        "train_batch_size",
        rows * n_micro_batches * args.world_size,
        "per_device_train_batch_size x gradient_accumulation_steps x the ranks",
    )
    yield _argument("gradient_clipping", max(args.max_grad_norm or 0, 0), "max_grad_norm")
    yield _argument("bf16.enabled", bool(args.bf16 or args.bf16_full_eval), "bf16")
    yield _argument("fp16.enabled", bool(args.fp16 or args.fp16_full_eval), "fp16")


def _optimizer(args: TrainingArgumentsMixin) -> Iterator[_c.cz_config_argument]:
    defaults = {field.name: field.default for field in dataclasses.fields(args)}
    for key, name in _ADAM_ARGUMENTS.items():
        value = getattr(args, name)
        yield _argument(key, value, name, given=bool(value != defaults[name]))
    if args.optim != defaults["optim"]:
        text = optimizer_name(args).encode()
        yield _c.cz_config_argument(
            key=b"czero.optimizer_state", name=b"optim", text=text, given=True
        )


def _schedule(args: TrainingArgumentsMixin, n_steps: int) -> Iterator[_c.cz_config_argument]:
    warmup = args.get_warmup_steps(n_steps)
    yield _argument("scheduler.params.warmup_num_steps", warmup, "warmup_steps", given=warmup > 0)
    yield _argument("scheduler.params.total_num_steps", n_steps, "the run's length", given=False)


def make_config(args: TrainingArgumentsMixin, n_steps: int | None) -> Config:
    """Without `n_steps`, what depends on the run's length stays open. Reports all faults."""
    source = args.deepspeed or _DEFAULT_CONFIG
    if isinstance(source, str) and source.startswith("{"):  # As from a command line.
        source = json.loads(source)
    config = Config(source)
    arguments = [*_general(args), *_optimizer(args)]
    if n_steps is not None:
        arguments += _schedule(args, n_steps)
    options = _c.cz_fill_options(
        arguments=(_c.cz_config_argument * len(arguments))(*arguments),
        n_arguments=len(arguments),
        n_ranks=args.world_size,
        defaults_must_agree=True,
        has_own_optimizer=True,
    )
    _c.call(_c.lib.cz_config_fill_auto, config.handle, options)
    return config
