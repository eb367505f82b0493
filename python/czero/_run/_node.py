"""Starts one machine's ranks through torchrun. As a program, it is what ssh runs there."""

import os
import signal
import sys
import threading
from typing import NoReturn


def run_ranks(torchrun_arguments: list[str]) -> NoReturn:
    """Exits with the status of the first rank that fails, which has said why."""
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    try:
        run.run(run.parse_args(torchrun_arguments))
    except ChildFailedError as error:
        sys.exit(shell_status(error.get_first_failure()[1].exitcode))
    except SignalException as error:
        sys.exit(shell_status(-error.sigval))
    sys.exit(0)


def shell_status(returncode: int) -> int:
    return returncode if returncode >= 0 else 128 - returncode


def _stop_with_the_launcher() -> None:
    """ssh passes on no signal, but it closes the input, however the launcher ends."""
    while os.read(0, 4096):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_stop_with_the_launcher, daemon=True).start()
    run_ranks(sys.argv[1:])
