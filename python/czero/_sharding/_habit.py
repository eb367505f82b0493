"""What zero_grad() means after a step() that did not update.

In PyTorch it drops the sum. Yet many DeepSpeed loops call it around every step(), and leave
accumulating to the engine. Only a loop that calls it at each such place shows which is meant.
"""

from czero._inventory import Weight
from czero.errors import ArgumentError


class Habit:
    def __init__(self) -> None:
        self.is_between_micro_batches = False
        self.asked: set[Weight] = set()  # To be dropped, at this place.
        self._n_in_a_row: int | None = None  # Places with a call. None before the first place.

    def enter(self) -> None:
        self.is_between_micro_batches = True

    def leave(self) -> None:
        self.is_between_micro_batches = False
        self.asked = set()

    def check_and_leave(self) -> None:
        """Before more is added to the sum. Fails if a call cannot be put down to habit."""
        if not self.is_between_micro_batches:
            return
        was_asked, n_before = bool(self.asked), self._n_in_a_row
        self.leave()
        is_unclear = n_before == 0 if was_asked else n_before == 1
        self._n_in_a_row = (n_before or 0) + 1 if was_asked and not is_unclear else 0
        if is_unclear:
            raise ArgumentError(
                "zero_grad() was called after some step() calls that did not update, and not after "
                "others, so it is unclear whether it should drop the accumulated gradients, and "
                "they were kept; to keep them, remove the call, as each update clears them; to "
                "drop them, call it between backward() and step()"
            )
