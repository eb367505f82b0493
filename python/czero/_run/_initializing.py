"""`deepspeed.initialize`: czero's, fitted to what DeepSpeed's callers expect."""

import functools
import sys
from typing import Any

import czero
from czero._compat._optimizer_state import withhold_state
from czero._compat._saving import forget_unused_conversions


@functools.cache
def _announce() -> None:
    print(f"czero {czero.__version__} is training, in DeepSpeed's place", file=sys.stderr)


def _destroy_sparing_shards(engine: czero.Engine, keep_weights: bool = False) -> None:
    """DeepSpeed's destroy() leaves the model its shards, and accelerate's free_memory() calls it.

    czero's shards lie in the engine, so that stays until the model goes or gets another engine.
    """
    if keep_weights or not engine.zero_optimization_partition_weights():
        czero.Engine.destroy(engine, keep_weights)
    elif engine._native.is_open:
        engine.wait_for_checkpoint()
        engine.empty_partition_cache()


@functools.wraps(czero.initialize)
def initialize(*args: Any, **kwargs: Any) -> Any:  # noqa: ANN401
    # In DeepSpeed a model without an optimizer only evaluates, as TRL's reference models do.
    result = czero.initialize(*args, **{"default_optimizer": False, **kwargs})
    engine: Any = result[0]
    withhold_state(engine.optimizer)
    engine.destroy = functools.partial(_destroy_sparing_shards, engine)
    forget_unused_conversions(engine.module)
    if engine.global_rank == 0:
        _announce()
    return result
