"""A background save that is in flight when the script ends."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import sys
import torch
import czero

folder, ending = sys.argv[1:]
czero.init_distributed("gloo", init_method=f"file://{folder}/store")
config = {"zero_optimization": {"stage": 3}}
engine = czero.initialize(model=torch.nn.Linear(2, 1), config=config, device="cpu")[0]
engine.backward(engine(torch.ones(2)).sum())
engine.step()
engine.save_checkpoint(f"{folder}/out", background=True)
exec(ending)
"""


@pytest.mark.parametrize(
    ("ending", "statuses"),
    [
        ("torch.distributed.destroy_process_group()", [0, 0]),
        ("assert engine.global_rank == 0", [0, 1]),
    ],
)
def test_the_save_is_finished(tmp_path, ending, statuses):
    command = [sys.executable, "-c", SCRIPT, tmp_path, ending]
    env = {**os.environ, "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    processes = [
        subprocess.Popen(command, env={**env, "RANK": rank, "LOCAL_RANK": rank}) for rank in "01"
    ]
    try:
        assert [process.wait(120) for process in processes] == statuses
    finally:
        for process in processes:
            process.kill()
    assert (tmp_path / "out" / "latest").read_text().strip() == "global_step1"
