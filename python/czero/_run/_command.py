"""The `czero` command."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

from czero._prepare import _command as prepare
from czero._programs import restore_signals

# Its metadata is an .egg-info, since the builder leaves any .dist-info out of the wheel.
PACKAGES = Path(__file__).parent / "path"
_PROGRAMS = Path(__file__).parent / "bin"

_USAGE = """\
usage: czero run COMMAND...
       czero prepare FLAGS...    Tokenizes any data for zero_train; it has a --help of its own.

`czero run` runs COMMAND with czero in DeepSpeed's place. In it and in all that it starts,
`import deepspeed` and the `deepspeed` launcher are czero's, whether or not DeepSpeed is installed.

  czero run deepspeed --num_gpus 2 train.py --deepspeed ds.json
  czero run accelerate launch --config_file deepspeed.yaml train.py
  czero run torchrun --nproc_per_node 8 train.py"""


def _put_first(folder: Path, folders: str) -> str:
    others = [name for name in folders.split(os.pathsep) if name != str(folder)] if folders else []
    return os.pathsep.join([str(folder), *others])


def variables(environment: Mapping[str, str]) -> dict[str, str]:
    """What `czero run` sets, given the environment in which it starts."""
    return {
        "PYTHONPATH": _put_first(PACKAGES, environment.get("PYTHONPATH", "")),
        "PATH": _put_first(_PROGRAMS, environment.get("PATH", os.defpath)),
        "CZERO_RUN_PATH": str(PACKAGES),  # For czero_run.pth.
        "CZERO_RUN_PYTHON": sys.executable,
    }


def _run(command: list[str]) -> NoReturn:
    """Becomes the command, so that its signals and its exit status need no passing on."""
    restore_signals()
    try:
        os.execvpe(command[0], command, {**os.environ, **variables(os.environ)})
    except OSError as error:
        is_script = command[0].endswith(".py")
        remedy = f"try: czero run python {command[0]}" if is_script else "check its name and PATH"
        cause = f'cannot run "{command[0]}": {error.strerror}'
        print(f"czero: error: {cause}; {remedy}", file=sys.stderr)
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)  # As a shell does.


def main() -> NoReturn:
    match sys.argv[1:]:
        case ["-h" | "--help"] | ["run", "-h" | "--help"]:
            print(_USAGE)
            sys.exit(0)
        case ["run", "--", *command] | ["run", *command] if command not in ([], ["--"]):
            _run(command)
        case ["prepare", *arguments]:
            prepare.main(arguments)
    print(_USAGE, file=sys.stderr)
    sys.exit(2)
