"""Ranks skip the negotiation in passes that repeat, and may stray from them all the same."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from czero._ffi import _torch_collectives
from czero._ffi._c import lib
from training import Pair, device, row_loss, rows, start, train


class Stack(nn.Module):
    def __init__(self, n_layers):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(5, 5) for _ in range(n_layers))

    def forward(self, inputs, order=None, between=lambda: None):
        for index in range(len(self.layers)) if order is None else order:
            inputs = self.layers[index](inputs).tanh()
        between()
        return inputs


def exchanges_in_a_step(stage, n_layers):
    engine = start(Stack(n_layers), stage, accumulation=2)
    assert len(engine._weights.registry.units) == n_layers
    train(engine, row_loss, 2)
    before = lib.cz_comm_n_exchanges(engine._native.comm.handle)
    train(engine, row_loss, 1)
    return lib.cz_comm_n_exchanges(engine._native.comm.handle) - before


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_exchanges_do_not_grow_with_the_layers(ranks, stage):
    few = ranks(2).run(exchanges_in_a_step, stage, 3)
    assert ranks(2).run(exchanges_in_a_step, stage, 7) == few


# By seed. With two ranks, each of these comes after steps that all ranks took alike.
STRAYS = {5: [0, 1], 14: [0, 2, 3], 15: [0, 2, 3], 31: [0, 1, 2, 1, 3], 62: []}


def straying_loss(model, seed, _rank):
    return model(rows(seed), STRAYS.get(seed)).square().mean()


def strays_and_then_waits_elsewhere(stage):
    pair = Pair(Stack(4), straying_loss, stage, units=[nn.Linear])
    engine = pair.engine
    for _ in range(33):
        pair.step_twin()
        loss = straying_loss(engine, 2 * engine.micro_steps + engine.global_rank, None)
        dist.barrier()
        engine.backward(loss)
        dist.barrier()
        engine.step()
    pair.check()


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_a_rank_may_stray_and_then_wait_in_a_barrier_of_the_script(ranks, stage):
    ranks(2).run(strays_and_then_waits_elsewhere, stage)


def loss_with_a_barrier(model, seed, _rank):
    between = dist.barrier if hasattr(model, "module") else lambda: None
    return model(rows(seed), STRAYS.get(seed), between).square().mean()


def communicates_in_forward():
    pair = Pair(Stack(4), loss_with_a_barrier, 3, units=[nn.Linear]).train(2)
    before = lib.cz_comm_n_exchanges(pair.engine._native.comm.handle), pair.engine._native.n_rounds
    pair.engine(rows(0), None, dist.barrier)
    after = lib.cz_comm_n_exchanges(pair.engine._native.comm.handle), pair.engine._native.n_rounds
    assert after[0] - before[0] == after[1] - before[1] >= 3
    pair.train(2)


def test_a_model_with_collectives_of_its_own_negotiates_each_unit(ranks):
    ranks(2).run(communicates_in_forward)


def runs_ahead_of_the_other():
    """As on GPUs: rank 1 queues the loss's all-reduce while rank 0 still has layers to gather."""
    with mock.patch.object(_torch_collectives, "QUEUEING_DEVICES", {"cpu", "cuda"}):
        pair = Pair(Stack(4), straying_loss, 3, units=[nn.Linear])
    engine, total = pair.engine, torch.ones(1, device=device())
    engine.micro_steps = 2
    pair.step_twin()
    loss = straying_loss(engine, 4 + engine.global_rank, None)
    work = dist.all_reduce(total, async_op=True)
    noted = mock.Mock(wraps=lib.cz_engine_note_collectives)
    expected = _torch_collectives.count_queued(engine._native.comm.group, device())
    with mock.patch.object(lib, "cz_engine_note_collectives", noted):
        engine.backward(loss)
    assert noted.call_args.args[1] == expected > 0
    work.wait()
    engine.step()
    assert total.item() == 2
    pair.check()


def test_a_rank_that_has_queued_a_collective_lets_the_other_catch_up(ranks):
    ranks(2).run(runs_ahead_of_the_other)
