"""Starting the ranks of other machines, over ssh."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from czero._run._node import shell_status
from czero.errors import CommError, ConfigError

DEEPSPEED_ENVIRONMENT_NAME = os.environ.get("DS_ENV_FILE", ".deepspeed_env")

_EXPORTED_PREFIXES = ("CZERO_", "MLFLOW", "MV2", "NCCL", "PYTHON", "UCX")
_NAME = "[A-Za-z_][A-Za-z0-9_]*"  # Of a shell's variable.


def ssh_command(host: str, port: int | None, script: str) -> list[str]:
    return ["ssh", *(["-p", str(port)] if port else []), host, script]


def find_address(host: str, port: int | None) -> str:
    """Asks the host, since its name may be one that only ssh knows."""
    command = ssh_command(host, port, "hostname -I")
    result = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, check=False)
    if result.returncode != 0 or not result.stdout.split():
        raise CommError(f"`{shlex.join(command)}` gave no address; check ssh, or set --master_addr")
    return os.fsdecode(result.stdout.split()[0])


def _quote_but_variables(value: str) -> str:
    """$NAME and ${NAME} become the other machine's values, as in PATH=/opt/bin:$PATH."""
    parts = re.split(rf"(\${_NAME}|\$\{{{_NAME}\}})", value)
    return "".join(f'"{part}"' if i % 2 else shlex.quote(part) for i, part in enumerate(parts))


def _assignments_in(path: Path) -> list[str]:
    try:
        text = path.read_text(encoding="utf-8-sig") if path.is_file() else ""
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot read {path}: {error}; make it readable, in UTF-8") from None
    assignments = []
    for number, line in enumerate(map(str.strip, text.split("\n")), start=1):
        if not line or line.startswith("#"):
            continue
        found = re.fullmatch(r"""(?:export\s+)?([^\s=]+)\s*=\s*(["']?)(.*)\2""", line)
        if found is None:
            raise ConfigError(f'{path}:{number} is "{line}"; write each line as NAME=VALUE')
        name, mark, value = found.groups()
        if re.fullmatch(_NAME, name):
            quote = shlex.quote if mark == "'" else _quote_but_variables
            assignments.append(f"{name}={quote(value)}")
        else:  # No error, since accelerate writes its whole environment here.
            reason = f'a shell cannot set "{name}"'
            print(f"deepspeed: {path}:{number} is left out: {reason}", file=sys.stderr)
    return assignments


def node_script(
    torchrun_arguments: list[str], variables: Mapping[str, str], venv_script: str | None
) -> str:
    """For a machine that has this folder and this Python under the same paths."""
    inherited = {k: v for k, v in os.environ.items() if k.startswith(_EXPORTED_PREFIXES)}
    folders = filter(None, [str(Path.cwd()), os.environ.get("PYTHONPATH")])
    inherited["PYTHONPATH"] = os.pathsep.join(folders)
    assignments = [f"{name}={shlex.quote(value)}" for name, value in inherited.items()]
    for folder in (Path.home(), Path.cwd()):
        assignments += _assignments_in(folder / DEEPSPEED_ENVIRONMENT_NAME)
    assignments += [f"{name}={shlex.quote(value)}" for name, value in variables.items()]

    python = [sys.executable, "-P", "-m"]
    command = [*python, "czero", "run", *python, "czero._run._node", *torchrun_arguments]
    steps = [f"cd {shlex.quote(str(Path.cwd()))}"]
    steps += [f". {shlex.quote(str(Path(venv_script).absolute()))}"] if venv_script else []
    steps += [f"export {assignment}" for assignment in assignments]
    return " && ".join([*steps, f"exec {shlex.join(command)}"])


def run_all(commands: Mapping[str, list[str]]) -> int:
    """Runs each host's command. The first that fails stops the others, and gives the status."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: sys.exit(shell_status(-received)))
    with contextlib.ExitStack() as stack:  # Leaving it closes each input, and waits.
        running = {}
        for host, command in commands.items():
            process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE))
            running[process.pid] = host, process
        while running:
            ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
            assert ended is not None
            if ended.si_pid not in running:  # A child of the shell that this process once was.
                os.waitpid(ended.si_pid, 0)
                continue
            host, process = running.pop(ended.si_pid)
            if status := shell_status(process.wait()):
                print(f"deepspeed: {host} ended with status {status}", file=sys.stderr)
                return status
    return 0
