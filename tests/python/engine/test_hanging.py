"""A rank that hangs ends the job, with a message that names it."""

import os
import socket
import subprocess
import sys

import pytest
import torch

from czero._ffi._timeout import Notes

# After two steps, one rank stops. Until then all say that they work, however slow the machine is.
SCRIPT = """
import os, signal, sys
from datetime import timedelta
import torch
import czero
from czero._ffi import _c
from czero._ffi._communicator import Communicator

def options(group):
    return group._get_backend(torch.device("cpu")).options

def connect_and_work(self, connect=Communicator._connect):
    connect(self)
    _c.lib.cz_comm_set_activity(self.handle, _c.CZ_ACTIVITY_WORKING_ALONE)

init_method, victim = sys.argv[1:]
czero.init_distributed("gloo", init_method=init_method, timeout=timedelta(hours=3))
comm = Communicator()
assert 180 <= options(comm._group)._timeout.total_seconds() / 60 < 190
comm.close()

Communicator._connect = connect_and_work
options(torch.distributed.group.WORLD)._timeout = timedelta(seconds=3)
config = {"optimizer": {"type": "AdamW"}, "zero_optimization": {"stage": 3}}
engine = czero.initialize(model=torch.nn.Linear(2, 1), config=config, device="cpu")[0]
for step in range(3):
    if step == 2 and engine.global_rank == int(victim):
        os.kill(os.getpid(), signal.SIGSTOP)
    engine.backward(engine(torch.ones(2)).sum())
    engine.step()
"""


@pytest.mark.parametrize(
    ("n_ranks", "victim", "cause"),
    [
        (3, 1, "after 3 s: rank 1 on {} has hung, or is busy elsewhere; "),
        (2, 0, "stuck too, as it is when rank 0 on {} has hung; "),  # And the store with it.
    ],
)
def test_a_hung_rank_is_named(n_ranks, victim, cause):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-c", SCRIPT, address, str(victim)]
    env = os.environ | {"WORLD_SIZE": str(n_ranks), "GLOO_SOCKET_IFNAME": "lo"}
    env["CUDA_VISIBLE_DEVICES"] = ""
    processes = [
        subprocess.Popen(command, env=env | {"RANK": str(rank)}, stderr=subprocess.PIPE, text=True)
        for rank in range(n_ranks)
    ]
    try:
        others = [process for rank, process in enumerate(processes) if rank != victim]
        messages = [process.communicate(timeout=240)[1] for process in others]
    finally:
        for process in processes:
            process.kill()
            process.communicate()
    assert [process.returncode for process in others] == [1] * len(others)
    assert cause.format(socket.gethostname()) in messages[0]
    assert "raise the timeout of init_distributed()" in messages[0]


def test_a_restarted_job_ignores_the_notes_of_its_last_attempt():
    store = torch.distributed.HashStore()
    Notes(store, 1).announce(0)
    notes = Notes(store, 0)
    Notes(store, 2).announce(1)
    rank, note = [None], [None]
    notes.listen(rank, note)
    assert (rank, note) == ([2], [1])
