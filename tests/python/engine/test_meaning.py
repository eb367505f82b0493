"""What a script does to gradients and weights has PyTorch's result, or is an error at that call."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import czero
from training import CLIPPING, Pair, assert_close, build, row_loss, start, train, whole_state

LAYOUTS = [(1, 0), (2, 1), (2, 2), (2, 3)]


def backward(pair, seed, factor=1.0):
    """One micro-batch on both sides."""
    n_ranks = dist.get_world_size()
    n_batches = n_ranks * pair.engine.gradient_accumulation_steps()
    pair.engine.backward(row_loss(pair.model, seed * n_ranks + dist.get_rank()) * factor)
    for rank in range(n_ranks):
        (row_loss(pair.twin, seed * n_ranks + rank) * factor / n_batches).backward()


def update(pair):
    pair.engine.step()
    nn.utils.clip_grad_norm_(pair.twin.parameters(), CLIPPING)
    pair.twin_optimizer.step()
    pair.twin.zero_grad()
    pair.check()


def dropped_batches(stage):
    pair = Pair(build("mlp"), row_loss, stage).train(1)
    for owner in (pair.engine, pair.model, pair.optimizer):
        for set_to_none in (True, False):
            backward(pair, 1, torch.nan)
            owner.zero_grad(set_to_none)
            pair.twin.zero_grad(set_to_none)
            backward(pair, 2)
            update(pair)
    for part in (slice(2, 3), slice(None)):
        for set_to_none in (True, False):
            backward(pair, 3)
            for model in pair.models:
                model[part].zero_grad(set_to_none)
            update(pair)


@pytest.mark.parametrize(("n_ranks", "stage"), LAYOUTS)
def test_zero_grad_drops_gradients(ranks, n_ranks, stage):
    ranks(n_ranks).run(dropped_batches, stage)


def zero_grad_while_accumulating(stage):
    for is_first in (True, False):
        pair = Pair(build("mlp"), row_loss, stage, accumulation=2)
        for seed in range(6):
            if is_first:
                pair.model.zero_grad()
            backward(pair, seed)
            update(pair) if seed % 2 else pair.engine.step()
            if not is_first:
                pair.optimizer.zero_grad()


@pytest.mark.parametrize("stage", [1, 3])
def test_zero_grad_around_each_step_leaves_accumulation_alone(ranks, stage):
    ranks(2).run(zero_grad_while_accumulating, stage)


def zero_grad_now_and_then(calls):
    engine = start(build("mlp"), 2, accumulation=8)
    for is_called in calls:
        engine.backward(row_loss(engine, 0))
        engine.step()
        if is_called:
            engine.zero_grad()
    with pytest.raises(czero.Error, match=r"unclear.*between backward\(\) and step"):
        engine.backward(row_loss(engine, 0))


@pytest.mark.parametrize("calls", [(1, 0), (0, 1), (1, 1, 0, 1), (1, 1, 0, 0, 1)])
def test_zero_grad_after_only_some_steps_is_an_error(ranks, calls):
    ranks(1).run(zero_grad_now_and_then, calls)


def roll_back(stage, folder):
    pair = Pair(build("mlp"), row_loss, stage, accumulation=2).train(1)
    pair.engine.save_checkpoint(folder)
    pair.engine.backward(row_loss(pair.model, 0) * torch.nan)
    pair.engine.step()
    pair.engine.zero_grad()
    pair.engine.load_checkpoint(folder)
    pair.train(1)


@pytest.mark.parametrize("stage", [1, 3])
def test_zero_grad_before_a_load_drops(ranks, tmp_path, stage):
    ranks(2).run(roll_back, stage, tmp_path)


def drop_unlike_the_others(stage, folder):
    pair = Pair(build("mlp"), row_loss, stage).train(1)
    engine, model, rank = pair.engine, pair.model, dist.get_rank()
    for dropped, go_on in (
        ((model, model[1]), engine.step),
        ((model[0], model[2]), engine.step),
        ((model, model[1]), lambda: train(engine, row_loss, 1)),
    ):
        engine.backward(row_loss(engine, 0))
        dropped[rank].zero_grad()
        engine.save_checkpoint(folder, "before")
        with pytest.raises(czero.Error, match="discard"):
            go_on()
        engine.save_checkpoint(folder, "after")
        engine.load_checkpoint(folder, "after")
        pair.train(1)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_dropping_on_one_rank_is_an_error_that_loses_no_update(ranks, tmp_path, stage):
    ranks(2).run(drop_unlike_the_others, stage, tmp_path)


def halve_the_last_bias(model):
    model[4].bias.grad /= 2
    return model[4].bias.grad.data.norm(1)


CLIPS = [
    lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.05),
    lambda model: nn.utils.clip_grad_norm_(model[2].parameters(), 0.01, "inf", foreach=True),
    lambda model: nn.utils.clip_grad_value_(model.parameters(), 0.01),
    halve_the_last_bias,
]


def clip_by_hand(stage, settings):
    pair = Pair(build("mlp"), row_loss, stage, accumulation=2, **settings)
    for clip in CLIPS:
        for seed in range(2):
            backward(pair, seed)
            assert_close(*map(clip, pair.models))
            if seed == 0:
                pair.engine.step()
        norm = nn.utils.get_total_norm([p.grad for p in pair.twin.parameters()])
        update(pair)
        assert_close(pair.engine.get_global_grad_norm(), norm.item())


@pytest.mark.parametrize(
    ("n_ranks", "stage", "settings"),
    [
        *((*layout, {}) for layout in LAYOUTS),
        (3, 0, {}),
        (2, 2, {"zero": {"offload_optimizer": {"device": "cpu"}}}),
    ],
)
def test_clipping_by_hand_has_pytorchs_result(ranks, n_ranks, stage, settings):
    ranks(n_ranks).run(clip_by_hand, stage, settings)


def clip_in_fp16():
    engine = start(build("mlp"), 2, fp16={"enabled": True, "loss_scale": 512})
    engine.backward(row_loss(engine, 0))
    nn.utils.clip_grad_value_(engine.parameters(), 0.01)
    largest = nn.utils.clip_grad_norm_(engine.parameters(), 1, "inf")
    assert largest.item() == pytest.approx(0.01, rel=1e-3)
    engine.step()
    engine.backward(row_loss(engine, 0) * 1e6)
    nn.utils.clip_grad_value_(engine.parameters(), 0.01)
    engine.step()
    assert engine.skipped_steps == 1


def test_clipping_sees_no_loss_scale_and_hides_no_overflow(ranks):
    ranks(2).run(clip_in_fp16)


def uses_of_gradients(stage):
    pair = Pair(build("mlp"), row_loss, stage)
    weight = pair.model[0].weight
    backward(pair, 0)
    pair.model.to(pair.engine.device)
    for use in (
        lambda: weight.grad.data.add_(2),
        lambda: weight.grad.mul_(torch.ones_like(weight)),
        lambda: weight.grad.detach().norm(dim=0),
        lambda: weight.grad.clamp_(1, 2),
        lambda: weight.grad.T,
        lambda: setattr(weight, "grad", torch.ones_like(weight)),
    ):
        with pytest.raises(czero.Error, match="register_hook"):
            use()
    update(pair)
    assert weight.grad is None


@pytest.mark.parametrize("stage", [0, 3])
def test_other_uses_of_grad_are_refused(ranks, stage):
    ranks(1).run(uses_of_gradients, stage)


def use_a_part(stage):
    model = build("mlp")
    engine = start(model, stage, accumulation=3)
    for n_layers, n_gradients in ((1, 2), (3, 4), (1, 4), (1, 2)):
        engine.backward(row_loss(model[:n_layers], 0))
        has_gradient = [parameter.grad is not None for parameter in model.parameters()]
        assert has_gradient == [index < n_gradients for index in range(6)]
        engine.step()


@pytest.mark.parametrize("stage", [0, 3])
def test_an_unused_parameter_has_no_grad_on_a_rank_alone(ranks, stage):
    ranks(1).run(use_a_part, stage)


def swap_in_an_average(stage):
    pair = Pair(build("mlp"), row_loss, stage).train(1)
    moves_any_view = stage == 3 or hasattr(torch.UntypedStorage, "_swap_data_ptr_")
    kept = []
    for model in pair.models:
        backup = model.state_dict()
        weight = model[2].weight
        views = [weight.detach(), weight.data]
        views += [weight.detach()[1:].T] if moves_any_view else []
        for parameter in model.parameters():
            parameter.data = torch.ones_like(parameter)
        kept.append([view.clone() for view in views])
        for name, parameter in model.named_parameters():
            parameter.data = backup[name].to(parameter.device)
        weight.data = weight.data.T
    assert_close(*kept)
    pair.train()
    if not moves_any_view:
        row = pair.model[0].weight[0]
        with pytest.raises(czero.Error, match="lose the old values"):
            pair.model[0].weight.data = row.expand(7, 5) * 2


@pytest.mark.parametrize(("n_ranks", "stage"), LAYOUTS)
def test_views_keep_their_values_when_data_is_assigned(ranks, n_ranks, stage):
    ranks(n_ranks).run(swap_in_an_average, stage)


def tie_through_data(stage):
    model = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5))
    pair = Pair(model, row_loss, stage)
    first = model[0].weight
    for values in (first, first.data, first.detach().T):
        with pytest.raises(czero.Error, match=r'"1\.weight" share its memory with "0\.weight"'):
            model[1].weight.data = values
    for each in pair.models:
        each[1].weight.data = each[0].weight.data.clone()
    pair.train(1)


@pytest.mark.parametrize("stage", [0, 3])
def test_tying_through_data_is_refused(ranks, stage):
    ranks(1).run(tie_through_data, stage)


def shared_memory():
    model = build("mlp")
    model[4].weight = nn.Parameter(model[2].weight.detach().T[:3])
    with pytest.raises(czero.Error, match=r'"2\.weight" shares its memory with "4\.weight"'):
        start(model, 2)
    model[2:].requires_grad_(False)
    engine = start(model, 2)
    train(engine, row_loss, 1)
    model.requires_grad_(True)
    with pytest.raises(czero.Error, match="shares its memory"):
        train(engine, row_loss, 1)

    model = build("mlp")
    model.register_buffer("alias", model[0].bias.detach())
    with pytest.raises(czero.Error, match='with "alias"'):
        start(model, 2)

    model = build("mlp")
    model[0].weight, model[2].weight = map(nn.Parameter, torch.randn(7, 12).split([5, 7], dim=1))
    Pair(model, row_loss, 2).train(1)


def test_shared_memory_is_never_parted_by_training(ranks):
    ranks(2).run(shared_memory)


def save_while_accumulating(stage, folder):
    pair = Pair(build("mlp"), row_loss, stage, accumulation=2).train(1)
    expected = whole_state(pair.model)
    backward(pair, 1)
    pair.engine.step()
    pair.engine.save_checkpoint(folder)
    backward(pair, 2)
    update(pair)
    pair.engine.load_checkpoint(folder)
    assert_close(whole_state(pair.model), expected)
    assert (pair.engine.global_steps, pair.engine.micro_steps) == (1, 2)


@pytest.mark.parametrize(("n_ranks", "stage"), LAYOUTS)
def test_a_save_while_accumulating_has_the_last_update(ranks, tmp_path, n_ranks, stage):
    ranks(n_ranks).run(save_while_accumulating, stage, tmp_path)


def save_statistics_while_accumulating(stage, folder):
    def make():
        return start(nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3)), stage, accumulation=3)

    engine, other = make(), make()
    train(engine, row_loss, 1)
    for is_reset in (False, True):
        if is_reset:
            engine.module[1].reset_running_stats()
        expected = whole_state(engine.module)
        if not is_reset:
            for seed in range(2):
                engine.backward(row_loss(engine, seed))
                engine.step()
        engine.save_checkpoint(folder, f"reset_{is_reset}")
        other.load_checkpoint(folder)
        assert_close(whole_state(other.module), expected)


@pytest.mark.parametrize("stage", [0, 3])
def test_such_a_save_has_the_updates_statistics_or_the_scripts(ranks, tmp_path, stage):
    ranks(2).run(save_statistics_while_accumulating, stage, tmp_path)


def fail_in_backward(stage, kind, folder):
    def fail(_gradient):
        raise kind

    pair = Pair(build("mlp"), row_loss, stage).train(1)
    with pair.model[2].bias.register_hook(fail), pytest.raises(kind):
        pair.engine.backward(row_loss(pair.model, 0))
    pair.engine.save_checkpoint(folder)
    pair.engine.zero_grad()
    pair.train(1)


@pytest.mark.parametrize("stage", [0, 3])
@pytest.mark.parametrize("kind", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_one_rank_saves_and_goes_on_after_a_failed_backward(ranks, tmp_path, stage, kind):
    ranks(1).run(fail_in_backward, stage, kind, tmp_path)


def fail_on_one_rank(stage, place, folder):
    def fail(*_):
        raise torch.OutOfMemoryError("no room")

    pair = Pair(build("mlp"), row_loss, stage, accumulation=2).train(1)
    layer, is_failing = pair.model[2], dist.get_rank() == 1
    attach = layer.bias.register_hook if place == "backward" else layer.register_forward_hook
    kind = torch.OutOfMemoryError if is_failing else czero.Error
    with attach(fail if is_failing else lambda *_: None), pytest.raises(kind):
        train(pair.engine, row_loss, 1)
    pair.engine.save_checkpoint(folder)
    other = start(build("mlp", seed=1), 2)
    other.load_checkpoint(folder)
    assert_close(whole_state(other.module), pair.twin.state_dict())
    pair.train(1)


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("place", ["forward", "backward"])
def test_all_ranks_save_and_go_on_after_one_has_failed(ranks, tmp_path, stage, place):
    ranks(2).run(fail_on_one_rank, stage, place, tmp_path)


def read_a_norm_alone():
    pair = Pair(build("mlp"), row_loss, 1)
    pair.engine.backward(row_loss(pair.model, 0))
    with pytest.raises(czero.Error, match=r"rank 0 uses the values of \.grad while rank 1"):
        (pair.model[0].bias.grad.norm if dist.get_rank() == 0 else pair.engine.step)()
    pair.train(1)


def test_a_norm_on_one_rank_is_an_error(ranks):
    ranks(2).run(read_a_norm_alone)
