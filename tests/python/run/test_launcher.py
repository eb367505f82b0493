"""The `deepspeed` launcher, on this machine. A script stands in for ssh."""

import os
import shlex
import socket
import subprocess
import sys

import pytest

from czero._run import _hosts, _launcher, _node, _remote
from czero.errors import ConfigError

# Ranks that need no Python. Once all have started, rank 1 fails.
RANK = """#!/bin/sh
echo "$RANK/$WORLD_SIZE gpus=$CUDA_VISIBLE_DEVICES $NCCL_X $FROM_FILE $*" > "rank$RANK.new"
mv "rank$RANK.new" "rank$RANK"
[ "$RANK" = 0 ] && echo $$ > pid && exec sleep 600
until [ -s pid ] && [ -e rank1 ] && [ -e rank2 ]; do sleep 0.05; done
[ "$RANK" = 1 ] && exit 7
exec sleep 600
"""
SSH = """#!/bin/sh
[ "$2" = "hostname -I" ] && exec echo 127.0.0.1
cd / && exec env -i PATH=/usr/bin:/bin sh -c "$2"
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "hosts").write_text("# Two hosts.\na slots=4\n\nb slots=2 # The smaller.\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return tmp_path


@pytest.mark.parametrize(
    ("flags", "hosts"),
    [
        ("", {"a": [0, 1, 2, 3], "b": [0, 1]}),
        ("--num_nodes 1 --num_gpus 3", {"a": [0, 1, 2]}),
        ("--include b@a:3,1", {"a": [1, 3], "b": [0, 1]}),
        ("--exclude a@b:0", {"b": [1]}),
    ],
)
def test_choosing_slots(folder, flags, hosts):
    args = _launcher.parse_arguments(["-H", "hosts", *flags.split(), "train.py"])
    assert list(_launcher.choose_hosts(args).items()) == list(hosts.items())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--include c", 'no host "c"; choose from a, b'),
        ("--include b:2", "b has no slot 2"),
        ("--include b:x", "names no slots"),
        ("--exclude a@b", "no slot is left"),
        ("--include a --num_gpus 1", "only one of"),
        ("--num_nodes 3", "the hosts are a, b"),
        ("--no_ssh --node_rank 2", "from 0 to 1"),
        ("--launcher slurm", "srun czero run"),
        ("--autotuning run", "no --autotuning"),
    ],
)
def test_refusals(folder, monkeypatch, flags, message):
    monkeypatch.setenv("PATH", str(folder))  # Without ssh.
    with pytest.raises(SystemExit, match=message):
        _launcher.main(["-H", "hosts", *flags.split(), "train.py"])


@pytest.mark.parametrize(
    ("flags", "visible", "expected"),
    [
        (
            "--num_gpus 2 --master_port 7 train.py --lr 1",
            "",
            "--nnodes=1 --node-rank=0 --nproc-per-node=2 --master-addr=127.0.0.1 --master-port=7 "
            "-- train.py --local_rank=${local_rank} --lr 1",
        ),
        (
            "-H hosts -e b:0 --no_ssh --node_rank 1 --no_local_rank --module train",
            "1",
            "--nnodes=2 --node-rank=1 --nproc-per-node=1 --master-addr=a --master-port=29500 "
            "--module -- train",
        ),
    ],
)
def test_what_torchrun_gets(folder, monkeypatch, flags, visible, expected):
    monkeypatch.setattr(_node, "run_ranks", sys.exit)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    monkeypatch.setattr(os, "environ", {})
    with pytest.raises(SystemExit) as stop:
        _launcher.main(flags.split())
    assert stop.value.code == expected.split()
    assert os.environ.get("CUDA_VISIBLE_DEVICES", "") == visible


def test_host_file_from_windows(folder):
    (folder / "hosts").write_bytes(b"\xef\xbb\xbfa\tslots=1\r\nb slots=2 max_slots=4\r\n")
    assert _hosts.read_hostfile(folder / "hosts") == {"a": [0], "b": [0, 1]}


@pytest.mark.parametrize("line", ["a slots=0,1", "a slots=2-3", "a", "-v slots=1"])
def test_host_file_with_a_wrong_line(folder, line):
    (folder / "hosts").write_text(f"b slots=1\n{line}\n")
    with pytest.raises(ConfigError, match="hosts:2"):
        _hosts.read_hostfile(folder / "hosts")


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("\ufeffX=1\r", "1"),
        ('export X="a  b"', "a  b"),
        ("X=/opt:$Y:${Y}z", "/opt:y *:y *z"),
        ("X='$Y'", "$Y"),
        *((f"X={text}", text) for text in ("", "a$$1", "${", "${Z:-z}", "$(echo)`echo`", "'\\;\"")),
    ],
)
def test_only_variables_are_replaced_in_the_environment_file(folder, line, value):
    (folder / ".deepspeed_env").write_text(f"{line}\n", encoding="utf-8")
    (assignment,) = _remote._assignments_in(folder / ".deepspeed_env")
    command = ["/bin/sh", "-c", f'export {assignment} && printf %s "$X"']
    assert subprocess.check_output(command, env={"Y": "y *"}, text=True) == value


def test_a_failure_on_one_host_stops_the_other(folder):
    for name, text in (("ssh", SSH), ("rank.sh", RANK)):
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    (folder / ".deepspeed_env").write_text("FROM_FILE=$NCCL_X`+`\n")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    line = f"deepspeed -H hosts -i a:2@b --master_port {port} --no_python ./rank.sh --log '$$ x'"
    environment = {**os.environ, "PATH": f"{folder}:{os.environ['PATH']}", "NCCL_X": "a b"}
    command = [sys.executable, "-m", "czero", "run", *shlex.split(line)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)

    assert result.returncode == 7, result.stderr
    assert "b ended with status 7" in result.stderr
    assert [(folder / f"rank{rank}").read_text() for rank in range(3)] == [
        "0/3 gpus=2 a b a b`+` --local_rank=0 --log $$ x\n",
        "1/3 gpus=0,1 a b a b`+` --local_rank=0 --log $$ x\n",
        "2/3 gpus=0,1 a b a b`+` --local_rank=1 --log $$ x\n",
    ]
    with pytest.raises(ProcessLookupError):
        os.kill(int((folder / "pid").read_text()), 0)
