"""Stage 3 keeps weights gathered as far as the config lets it, and trains the same."""

import copy

import pytest
import torch

import czero
from training import Pair, build, token_loss

LIMITS = {"none": 0, "some": 4000, "all": 1e9}


def n_gathered(engine):
    resized = engine._weights.allocator.resized
    return sum(block.untyped_storage().nbytes() > 0 for block in resized.values())


def train_with_changes(limit, folder):
    zero = {"stage3_max_live_parameters": LIMITS[limit]}
    pair = Pair(build("gpt2"), token_loss, 3, accumulation=2, zero=zero)
    pair.require_grad("h.0.", False)
    pair.train()
    pair.engine.save_checkpoint(folder)
    saved = copy.deepcopy((pair.twin.state_dict(), pair.twin_optimizer.state_dict()))

    for model in pair.models:
        weight = model.transformer.h[0].mlp.c_fc.weight
        with czero.zero.GatheredParameters(weight, modifier_rank=0), torch.no_grad():
            weight.mul_(2)
    pair.train(1)

    pair.engine.load_checkpoint(folder)
    pair.twin.load_state_dict(saved[0])
    pair.twin_optimizer.load_state_dict(saved[1])
    pair.train(1)
    pair.require_grad("h.0.", True)
    pair.train(1)

    pair.engine.backward(token_loss(pair.engine, 0))
    return n_gathered(pair.engine), len(pair.engine._weights.registry.units)


@pytest.mark.parametrize("limit", LIMITS)
def test_writes_loads_and_freezing_reach_retained_weights(ranks, tmp_path, limit):
    for gathered, n_units in ranks(2).run(train_with_changes, limit, tmp_path):
        assert gathered in {"none": [0], "some": range(1, n_units), "all": [n_units]}[limit]
