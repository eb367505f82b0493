"""Lightning's own DeepSpeedStrategy under `czero run`, against plain PyTorch."""

import os
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

ROWS = torch.randn(16, 5, generator=torch.Generator().manual_seed(0))
CLIP = 0.15


def make_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 9), nn.Tanh(), nn.Linear(9, 3))


def make_optimizer(parameters):
    optimizer = torch.optim.AdamW(parameters, lr=0.05, eps=1e-3, weight_decay=0.1)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)


def train_plainly(n_epochs):
    network = make_network()
    optimizer, scheduler = make_optimizer(network.parameters())
    norms = []
    for rows in ROWS.split(8) * n_epochs:
        optimizer.zero_grad()
        # Lightning divides the loss by the number of micro-batches, and then lets the engine do
        # that again, as it does DeepSpeed's.
        (network(rows).square().mean() / 2).backward()
        norms.append(nn.utils.clip_grad_norm_(network.parameters(), CLIP))
        optimizer.step()
        scheduler.step()
    assert min(norms) < CLIP < max(norms), norms
    return network


def make_module():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, title="tiny"):
            super().__init__()
            self.save_hyperparameters()
            self.network = make_network()

        def training_step(self, rows):
            return self.network(rows).square().mean()

        def validation_step(self, rows):
            self.log("loss", self.training_step(rows), sync_dist=True)

        def configure_optimizers(self):
            optimizer, scheduler = make_optimizer(self.parameters())
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    return Module()


def make_trainer(stage, folder, n_epochs):
    import lightning
    from lightning.pytorch.accelerators import CUDAAccelerator

    class CpusAsGpus(CUDAAccelerator):
        """The strategy refuses any other class, and devices without an index."""

        is_available = staticmethod(lambda: True)
        parse_devices = staticmethod(lambda n: n)
        get_parallel_devices = staticmethod(lambda n: [torch.device("cpu", i) for i in range(n)])
        setup = setup_device = teardown = lambda *_: None

    return lightning.Trainer(
        accelerator="cuda" if torch.cuda.is_available() else CpusAsGpus(),
        devices=2,
        strategy=f"deepspeed_stage_{stage}",
        max_epochs=n_epochs,
        accumulate_grad_batches=2,
        gradient_clip_val=CLIP,
        default_root_dir=folder,
        use_distributed_sampler=False,
        logger=False,
        enable_progress_bar=False,
    )


@mock.patch.dict(os.environ)
def train_and_resume(stage, folder):
    from lightning.pytorch.utilities.deepspeed import convert_zero_checkpoint_to_fp32_state_dict

    rank = int(os.environ["RANK"])
    loader = DataLoader(ROWS, batch_size=2, sampler=range(rank, len(ROWS), 2))
    first = make_trainer(stage, folder, n_epochs=1)
    first.fit(make_module(), loader, loader)

    module, second = make_module(), make_trainer(stage, folder, n_epochs=2)
    second.fit(module, loader, loader, ckpt_path=first.checkpoint_callback.best_model_path)
    plain = train_plainly(n_epochs=2)
    assert_close(module.network.state_dict(), plain.state_dict(), check_device=False)

    last = second.checkpoint_callback.best_model_path
    (metrics,) = second.validate(module, loader, ckpt_path=last, verbose=False)
    assert metrics["loss"] == pytest.approx(plain(ROWS).square().mean().item(), rel=1e-5)

    single = convert_zero_checkpoint_to_fp32_state_dict(last, folder / f"single{rank}.pt")
    assert (single["epoch"], single["hyper_parameters"]) == (1, {"title": "tiny"})
    assert_close(single["state_dict"], plain.state_dict(prefix="network."))


@pytest.mark.parametrize("stage", [2, 3])
def test_training_resuming_and_validating(run_ranks, tmp_path, stage):
    run_ranks(2).run(train_and_resume, stage, tmp_path)
