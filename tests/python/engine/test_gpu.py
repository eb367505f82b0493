"""What tests/gpu.sh asks of the front end: ranks that share one GPU, against plain PyTorch there.

Without a GPU the same runs on the CPU.
"""

import tempfile

import pytest
import torch
from workers import Workers

import training
from training import Pair, assert_equal, build, start, token_loss, whole_state

HOST = {"device": "cpu"}
DISK = {"device": "nvme", "nvme_path": tempfile.gettempdir()}
LAYOUTS = {
    **{f"stage{stage}": (stage, {}) for stage in range(4)},
    "stage2-offload": (2, {"offload_optimizer": HOST}),
    "stage2-ratio": (2, {"offload_optimizer": {**HOST, "ratio": 0.5}}),
    "stage2-auto-ratio": (2, {"offload_optimizer": {**HOST, "ratio": "auto"}}),
    "stage2-nvme": (2, {"offload_optimizer": DISK}),
    "stage3-nvme": (3, {"offload_optimizer": DISK, "offload_param": DISK}),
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


def train_8bit(stage, zero):
    """Without clipping, since the place of a gradient may change the rounding of the norm."""
    states = []
    small = {"bf16": {"enabled": True}, "czero": {"optimizer_state": "8bit"}}
    for offload in (zero, {}):
        engine = start(build("gpt2"), stage, zero=offload, gradient_clipping=0, **small)
        training.train(engine, token_loss, 3)
        states.append(whole_state(engine.module))
        engine.destroy()
    assert_equal(*states)


@pytest.mark.parametrize("layout", ["stage2-offload", "stage2-ratio", "stage3-nvme"])
def test_8bit_state_gives_the_same_bits_in_every_place(sharing_ranks, layout):
    sharing_ranks.run(train_8bit, *LAYOUTS[layout])
