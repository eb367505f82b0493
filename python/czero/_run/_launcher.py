"""The `deepspeed` command: DeepSpeed's flags and host file, turned into torchrun's."""

import argparse
import os
import shutil
import sys
from pathlib import Path
from typing import NoReturn

from czero._run import _hosts, _node, _remote
from czero._run._hosts import Hosts
from czero.errors import ConfigError, Error, NotFoundError, UnsupportedError

_DEFAULT_HOSTFILE = Path("/job/hostfile")
_VISIBLE = "CUDA_VISIBLE_DEVICES"


def parse_arguments(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="deepspeed", description="czero's launcher. It starts ranks through torchrun."
    )
    add = parser.add_argument
    add("-H", "--hostfile", type=Path, help='lines such as "worker-0 slots=4"')
    add("-i", "--include", help='the slots to use, as in "worker-0@worker-1:0,2"')
    add("-e", "--exclude", help="the slots to leave out")
    add("--num_nodes", type=int, default=-1, help="use the first so many hosts")
    add("--num_gpus", "--num_accelerators", type=int, default=-1, help="ranks on each host")
    add("--master_addr", help="the first host's address")
    add("--master_port", type=int, default=29500)
    add("--no_ssh", action="store_true", help="start only the ranks of host --node_rank, here")
    add("--node_rank", type=int, default=-1)
    add("--force_multi", action="store_true", help="use ssh for a single host too")
    add("--ssh_port", type=int)
    add("--venv_script", help="a file to source on each host")
    add("--no_local_rank", action="store_true", help="do not pass --local_rank=N to the script")
    add("--enable_each_rank_log", metavar="FOLDER", help="write the ranks' output there")
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--module", action="store_true", help="run the script as python -m does")
    kind.add_argument("--no_python", action="store_true", help="run the script as a program")
    add("--launcher", default="pdsh", help="pdsh, for which ssh is enough")
    for flag in ("--launcher_args", "--autotuning", "--bind_core_list"):
        add(flag, help="refused")
    for flag in ("--bind_cores_to_rank", "--save_pid"):
        add(flag, action="store_true", help="refused")
    add("--no_ssh_check", "-q", "--quiet", action="store_true", help="no effect")
    add("--log_level", help="no effect")
    add("user_script")
    add("user_args", nargs=argparse.REMAINDER)
    return parser.parse_args(words)


def _check_supported(args: argparse.Namespace) -> None:
    for name in ("launcher_args", "autotuning", "bind_core_list", "bind_cores_to_rank", "save_pid"):
        if getattr(args, name):
            raise UnsupportedError(f"czero's launcher has no --{name}; remove it")
    if args.launcher.lower() != "pdsh":
        raise UnsupportedError(
            f"czero's launcher has no --launcher {args.launcher}; remove it to use ssh, or start "
            "each rank yourself, as in: srun czero run python train.py"
        )
    if sum(map(bool, (args.include, args.exclude, max(args.num_nodes, args.num_gpus) > 0))) > 1:
        raise ConfigError("give only one of --include, --exclude, and --num_gpus with --num_nodes")


def _local_hosts(args: argparse.Namespace) -> Hosts:
    import torch

    if (args.include or args.exclude) and os.environ.get(_VISIBLE):
        del os.environ[_VISIBLE]  # These count all of the machine's GPUs.
    n_gpus = torch.cuda.device_count()
    if 0 < n_gpus < args.num_gpus:
        raise ConfigError(
            f"--num_gpus is {args.num_gpus}, but PyTorch sees {n_gpus}; lower it, or check "
            f"{_VISIBLE}"
        )
    return {"localhost": list(range(max(n_gpus, 1)))}


def choose_hosts(args: argparse.Namespace) -> Hosts:
    hosts = _hosts.read_hostfile(args.hostfile) if args.hostfile else _local_hosts(args)
    if args.include or args.exclude:
        hosts = _hosts.apply_filter(hosts, args.include or args.exclude, keep=bool(args.include))
    hosts = _hosts.apply_counts(hosts, args.num_nodes, args.num_gpus)
    hosts = {name: slots for name, slots in hosts.items() if slots}
    if not hosts:
        raise ConfigError("no slot is left for a rank; check --hostfile and --exclude")
    return hosts


def _torchrun_arguments(
    args: argparse.Namespace, hosts: Hosts, node_rank: int, address: str
) -> list[str]:
    flags = [
        f"--nnodes={len(hosts)}",
        f"--node-rank={node_rank}",
        f"--nproc-per-node={len(list(hosts.values())[node_rank])}",
        f"--master-addr={address}",
        f"--master-port={args.master_port}",
    ]
    flags += ["--module"] * args.module + ["--no-python"] * args.no_python
    if args.enable_each_rank_log not in (None, "None"):
        flags += [f"--log-dir={args.enable_each_rank_log}", "--redirects=3"]
    # torchrun reads each argument of the script as a template.
    local_rank = [] if args.no_local_rank else ["--local_rank=${local_rank}"]
    words = [word.replace("$", "$$") for word in (args.user_script, *args.user_args)]
    script = args.user_script if args.no_python else words[0]
    return [*flags, "--", script, *local_rank, *words[1:]]


def _run_here(args: argparse.Namespace, hosts: Hosts) -> NoReturn:
    node_rank = args.node_rank if args.no_ssh else 0
    if not 0 <= node_rank < len(hosts):
        raise ConfigError(f"--no_ssh needs this host's --node_rank, from 0 to {len(hosts) - 1}")
    # Otherwise the slots are the first of the GPUs that are visible already.
    if (args.hostfile or args.include or args.exclude) and os.environ.get(_VISIBLE) != "":
        os.environ[_VISIBLE] = ",".join(map(str, list(hosts.values())[node_rank]))
    address = "127.0.0.1" if len(hosts) == 1 else args.master_addr or next(iter(hosts))
    _node.run_ranks(_torchrun_arguments(args, hosts, node_rank, address))


def _run_over_ssh(args: argparse.Namespace, hosts: Hosts) -> NoReturn:
    if shutil.which("ssh") is None:
        raise NotFoundError("ssh is not installed; install it, or start each host with --no_ssh")
    address = args.master_addr or _remote.find_address(next(iter(hosts)), args.ssh_port)
    commands = {}
    for node_rank, (host, slots) in enumerate(hosts.items()):
        arguments = _torchrun_arguments(args, hosts, node_rank, address)
        variables = {_VISIBLE: ",".join(map(str, slots))}
        script = _remote.node_script(arguments, variables, args.venv_script)
        commands[host] = _remote.ssh_command(host, args.ssh_port, script)
    sys.exit(_remote.run_all(commands))


def main(words: list[str] | None = None) -> NoReturn:
    args = parse_arguments(words)
    if args.hostfile is None and _DEFAULT_HOSTFILE.is_file():
        args.hostfile = _DEFAULT_HOSTFILE
    elif args.hostfile is not None and not args.hostfile.is_file():
        # Scripts pass "--hostfile none" or /dev/null to stay on one machine.
        print(f"deepspeed: {args.hostfile} is no file; using this machine alone", file=sys.stderr)
        args.hostfile = None
    try:
        _check_supported(args)
        hosts = choose_hosts(args)
        if (len(hosts) > 1 or args.force_multi) and not args.no_ssh:
            _run_over_ssh(args, hosts)
        _run_here(args, hosts)
    except Error as error:
        sys.exit(f"deepspeed: error: {error}")


if __name__ == "__main__":
    main()
