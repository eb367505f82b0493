"""What zero_grad() means after a step() that did not update.

In PyTorch it discards the accumulated gradient. Yet many DeepSpeed loops call it around every
step(), and leave accumulating to the engine. Only a loop that calls it in every gap between
micro-batches shows that the gradient is meant to stay.
"""

from czero._registry import Weight
from czero.errors import ArgumentError


class ZeroGradTracker:
    def __init__(self) -> None:
        self.is_between_micro_batches = False
        self.requested: set[Weight] = set()  # To be discarded, in this gap.
        self._n_in_a_row: int | None = None  # Gaps with a call. None before the first gap.

    def enter(self) -> None:
        self.is_between_micro_batches = True

    def leave(self) -> None:
        self.is_between_micro_batches = False
        self.requested = set()

    def check_and_leave(self) -> None:
        """Before the next backward pass. Fails if the calls so far could mean either."""
        if not self.is_between_micro_batches:
            return
        was_requested, n_before = bool(self.requested), self._n_in_a_row
        self.leave()
        is_unclear = n_before == 0 if was_requested else n_before == 1
        self._n_in_a_row = (n_before or 0) + 1 if was_requested and not is_unclear else 0
        if is_unclear:
            raise ArgumentError(
                "zero_grad() was called after some step() calls that did not update, and not after "
                "others, so it is unclear whether it should drop the accumulated gradients, and "
                "they were kept; to keep them, remove the call, as each update clears them; to "
                "drop them, call it between backward() and step()"
            )
