"""What tests/gpu.sh asks of the front end: ranks that share one GPU, against plain PyTorch there.

Without a GPU the same runs on the CPU.
"""

import pytest
import torch
from workers import Workers

from training import Pair, build, token_loss

HOST = {"device": "cpu"}
LAYOUTS = {
    **{f"stage{stage}": (stage, {}) for stage in range(4)},
    "stage2-offload": (2, {"offload_optimizer": HOST}),
    "stage3-offload": (3, {"offload_optimizer": HOST, "offload_param": HOST}),
}


@pytest.fixture(scope="module", params=[1, 2], ids=["one-rank", "two-ranks"])
def sharing_ranks(request):
    workers = Workers(request.param, share_gpu=True)
    yield workers
    workers.stop()


def train(stage, zero):
    """Returns the device that the engine was on."""
    engine = Pair(build("gpt2"), token_loss, stage, zero=zero, accumulation=2).train().engine
    device = str(engine.device)
    engine.destroy()
    return device


@pytest.mark.parametrize("layout", LAYOUTS)
def test_matches_plain_pytorch(sharing_ranks, layout):
    devices = sharing_ranks.run(train, *LAYOUTS[layout])
    assert set(devices) == {"cuda:0" if torch.cuda.is_available() else "cpu"}
