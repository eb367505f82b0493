"""Engines of models that do not train, such as a reference or a reward model."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import czero
from czero._compat._partitioning import ZeroParamStatus
from training import Pair, assert_close, assert_equal, build, config, device, row_loss, rows, start


def without_optimizer(stage):
    return {key: value for key, value in config(stage).items() if key != "optimizer"}


def reward_model(stage, is_frozen, folder):
    reward = build("mlp", seed=1).requires_grad_(not is_frozen)
    plain = copy.deepcopy(reward).to(device())
    settings = without_optimizer(stage)
    settings["zero_optimization.reduce_bucket_size"] = 25  # As TRL writes it.
    settings["zero_optimization"]["reduce_bucket_size"] = "auto"
    judge, optimizer, _, _ = czero.initialize(
        model=reward, config=settings, default_optimizer=is_frozen
    )
    memory = judge.memory_nbytes()
    assert optimizer is None
    assert memory["state"] == memory["gradient"] == 0
    whole = start(build("mlp"), 0).memory_nbytes()["weight"]
    assert (memory["weight"] < whole) == (stage == 3)

    def loss(model, seed, rank):
        scorer = plain if model is pair.twin else judge
        return scorer(model(rows(seed))).square().mean()

    pair = Pair(torch.nn.Linear(5, 5), loss, stage)
    pair.train()
    assert_equal(reward.state_dict(), plain.state_dict())
    for call in (judge.step, lambda: judge.backward(loss(pair.engine, 0, 0))):
        with pytest.raises(czero.Error, match="only evaluates"):
            call()

    trained = start(build("mlp", seed=2), stage)
    trained.save_checkpoint(folder)
    judge.load_checkpoint(folder)
    assert_close(judge(rows(0)), trained(rows(0)))


@pytest.mark.parametrize(("stage", "is_frozen"), [(0, False), (2, True), (3, False), (3, True)])
def test_a_model_trains_through_one_that_only_evaluates(ranks, tmp_path, stage, is_frozen):
    ranks(2).run(reward_model, stage, is_frozen, tmp_path)


def default_optimizer():
    model = build("mlp")
    groups = [{"params": model.parameters()}]
    engine = czero.initialize(model=model, model_parameters=groups, config=without_optimizer(3))[0]
    before = engine(rows(0)).sum()
    engine.backward(before)
    engine.step()
    assert engine(rows(0)).sum() < before
    assert czero.initialize(model=build("mlp"), model_parameters=[], config={})[1] is None


def test_a_trainable_model_needs_no_optimizer_block(ranks):
    ranks(2).run(default_optimizer)


def attributes():
    assert not hasattr(start(build("mlp"), 2).module[0].weight, "ds_id")
    engine = start(build("mlp"), 3)
    layer = engine.module[0]
    weight, values = layer.weight, build("mlp")[0].weight.detach()
    assert len({parameter.ds_id for parameter in engine.parameters()}) == 6
    assert (weight.ds_shape, weight.ds_numel, weight.partition_numel()) == ((7, 5), 35, 18)
    padded = torch.cat([values.flatten(), torch.zeros(1)])
    assert_equal(weight.ds_tensor, padded.view(2, 18)[dist.get_rank()])
    for share in (weight.ds_tensor, weight.ds_tensor.data):
        with pytest.raises(RuntimeError, match="Inplace update"):
            share.zero_()

    assert weight.ds_status is ZeroParamStatus.NOT_AVAILABLE
    with czero.zero.GatheredParameters(weight):
        engine.empty_partition_cache()
        assert weight.ds_status is ZeroParamStatus.AVAILABLE
    seen = []
    layer.register_forward_pre_hook(lambda *_: seen.append(weight.ds_active_sub_modules))
    engine(rows(0))
    assert (seen, weight.ds_active_sub_modules) == ([{layer}], set())

    storages = [unit.untyped_storage() for unit in engine._weights.allocator.resized.values()]
    assert any(storage.nbytes() for storage in storages)
    engine.empty_partition_cache()
    assert not any(storage.nbytes() for storage in storages)


def test_the_attributes_of_stage_3(ranks):
    ranks(2).run(attributes)


def empties_retained_units():
    zero = {"stage3_max_live_parameters": 10**6}
    pair = Pair(build("mlp"), row_loss, 3, units=[nn.Linear], zero=zero).train()
    engine = pair.engine
    storages = [unit.untyped_storage() for unit in engine._weights.allocator.resized.values()]
    assert all(storage.nbytes() for storage in storages)
    if dist.get_rank() == 0:
        with czero.zero.GatheredParameters(engine.module[0].weight):
            engine.empty_partition_cache()
            assert [storage.nbytes() > 0 for storage in storages] == [True, False, False]
    pair.train()


def test_one_rank_may_empty_the_cache_of_its_retained_units(ranks):
    ranks(2).run(empties_retained_units)
