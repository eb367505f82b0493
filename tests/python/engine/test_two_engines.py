"""One engine's backward pass through the model of another."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from training import Pair, build, rows


def two_pairs(stage, **more):
    torch.manual_seed(1)
    first = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 5))
    return Pair(first, None, stage, **more), Pair(build("mlp"), None, stage, **more)


def step_twin(pair):
    nn.utils.clip_grad_norm_(pair.twin.parameters(), pair.engine.gradient_clipping())
    pair.twin_optimizer.step()
    pair.twin.zero_grad()


def gan(stage, zero_grad, ranks_differ):
    maker, critic = two_pairs(stage)
    ranks = range(dist.get_world_size())

    def critic_loss(models, seed, rank):
        fake = models[0](rows(seed + rank)).detach()
        return models[1](fake).mean() + models[1](rows(50 + seed + rank)).square().mean()

    def maker_loss(models, seed, rank):
        fake = models[0](rows(seed + rank))
        return (fake if ranks_differ and rank == 1 else models[1](fake)).cos().mean()

    for seed in (0, 10):
        for model in critic.models:
            zero_grad(model)
        for pair, loss in ((critic, critic_loss), (maker, maker_loss)):
            pair.engine.backward(loss((maker.engine, critic.engine), seed, dist.get_rank()))
            pair.engine.step()
            for rank in ranks:
                (loss((maker.twin, critic.twin), seed, rank) / len(ranks)).backward()
            step_twin(pair)
    maker.check()
    critic.check()
    maker.engine.destroy()
    critic.engine.destroy()


def gather_late_and_destroy():
    """Rank 1's progress thread serves rank 0, which is then done before rank 1 begins."""
    pair = Pair(build("mlp"), None, 3)
    if dist.get_rank() == 0:
        pair.check()
    dist.barrier()
    if dist.get_rank() == 1:
        pair.check()
    pair.engine.destroy()


def test_destroy_waits_for_a_rank_that_still_gathers(ranks):
    ranks(2).run(gather_late_and_destroy, timeout=40)


def to_zeros(model):
    model.zero_grad(set_to_none=False)


def keep(model):
    """As in PyTorch, the critic's next step then has the gradient of the maker's loss too."""


@pytest.mark.parametrize(
    ("n_ranks", "stage", "zero_grad", "ranks_differ"),
    [
        (1, 0, nn.Module.zero_grad, False),
        (2, 1, to_zeros, False),
        (2, 2, nn.Module.zero_grad, True),
        (2, 2, keep, True),
        (2, 3, nn.Module.zero_grad, False),
        (2, 3, keep, True),
    ],
)
def test_a_gan(ranks, n_ranks, stage, zero_grad, ranks_differ):
    ranks(n_ranks).run(gan, stage, zero_grad, ranks_differ)


def one_loss(stage):
    encoder, head = two_pairs(stage, accumulation=2)
    n_ranks = dist.get_world_size()
    for step in range(2):
        for seed in range(10 * step, 10 * step + 2 * n_ranks):
            (head.twin(encoder.twin(rows(seed))).square().mean() / (2 * n_ranks)).backward()
            if seed % n_ranks != dist.get_rank():
                continue
            head.engine.backward(head.engine(encoder.engine(rows(seed))).square().mean())
            if encoder.engine.is_gradient_accumulation_boundary():
                nn.utils.clip_grad_value_(encoder.model.parameters(), 0.002)
            head.engine.step()
            encoder.engine.step()
        nn.utils.clip_grad_value_(encoder.twin.parameters(), 0.002)
        for pair in (encoder, head):
            step_twin(pair)
            pair.check()


@pytest.mark.parametrize(("n_ranks", "stage"), [(1, 2), (2, 2), (2, 3)])
def test_one_loss_trains_both(ranks, n_ranks, stage):
    ranks(n_ranks).run(one_loss, stage)


def other_loss_scales():
    norms = []
    for powers in ((4, 4), (8, 2)):
        first, second = (
            Pair(model, None, 2, fp16={"enabled": True, "initial_scale_power": power}).engine
            for model, power in zip((build("mlp"), nn.Linear(3, 1)), powers, strict=True)
        )
        nn.init.ones_(second.module.weight)
        second.backward(second(first(rows(0).half())).sum())
        first.step()
        norms.append(first.get_global_grad_norm())
    assert norms[1] == pytest.approx(norms[0], rel=1e-3)


def test_each_engine_has_its_own_loss_scale(ranks):
    ranks(2).run(other_loss_scales)
