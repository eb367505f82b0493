"""What `optimizer.state_dict()` gives under DeepSpeed's name."""

import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from czero.optimizer import Optimizer


class WithheldState(Mapping[str, Any]):
    """Lightning asks for the optimizer's state at each save, and drops it.

    So the refusal waits until the moments are read or pickled. The groups' settings can be read.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._groups = optimizer.group_settings()

    def _refuse(self) -> NoReturn:
        Optimizer.state_dict(self._optimizer)

    def __getitem__(self, key: str) -> Any:  # noqa: ANN401
        return self._groups if key == "param_groups" else self._refuse()

    def __iter__(self) -> Iterator[str]:
        return iter(("state", "param_groups"))

    def __len__(self) -> int:
        return 2

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        self._refuse()


def withhold_state(optimizer: Optimizer) -> None:
    weak: Any = weakref.proxy(optimizer)  # A cycle would delay the freeing of the engine's memory.
    weak.state_dict = lambda: WithheldState(weak)
