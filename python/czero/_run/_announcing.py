"""`deepspeed.initialize`, which tells the user who answers to that name."""

import functools
import sys
from typing import Any

import czero
from czero._compat._optimizer_state import withhold_state


@functools.cache
def _announce() -> None:
    print(f"czero {czero.__version__} is training, in DeepSpeed's place", file=sys.stderr)


@functools.wraps(czero.initialize)
def initialize(*args: Any, **kwargs: Any) -> Any:  # noqa: ANN401
    # In DeepSpeed a model without an optimizer only evaluates, as TRL's reference models do.
    result = czero.initialize(*args, **{"default_optimizer": False, **kwargs})
    engine = result[0]
    withhold_state(engine.optimizer)
    if engine.global_rank == 0:
        _announce()
    return result
