"""What pip puts on the path. Each becomes the C program of its name."""

import os
import signal
import sys
from functools import partial
from typing import NoReturn

from czero._ffi import _load


def restore_signals() -> None:
    """Python ignores these, and the program that it becomes would inherit that."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)


def _become(name: str) -> NoReturn:
    path = _load.program_path(name)
    if fault := _load.find_fault(path):
        sys.exit(f"{name}: error: {fault}")
    restore_signals()
    os.execv(path, [name, *sys.argv[1:]])


zero_ckpt = partial(_become, "zero_ckpt")
zero_plan = partial(_become, "zero_plan")
zero_to_fp32 = partial(_become, "zero_to_fp32")
zero_train = partial(_become, "zero_train")
