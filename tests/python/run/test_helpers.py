"""What scripts call beside the engine, against plain PyTorch."""

import copy
import csv
import sys
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import czero

INPUTS = torch.randn(2, 4, 5, generator=torch.Generator().manual_seed(0))  # A batch for each rank.
RATE = {"lr": 0.01, "eps": 1e-3}


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 77), nn.Tanh(), nn.Linear(77, 3))


def start(model, optimizer=None, stage=3, **config):
    config = {"train_micro_batch_size_per_gpu": 4, "gradient_clipping": 0, **config}
    config.setdefault("zero_optimization", {"stage": stage})
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), **RATE)
    return czero.initialize(model=model, optimizer=optimizer, config=config, device="cpu")[0]


def own_loss(engine):
    return engine(INPUTS[engine.global_rank].to(engine.module[0].weight.dtype)).square().mean()


def plain_step(model, optimizer):
    optimizer.zero_grad()
    model(INPUTS).square().mean().backward()
    optimizer.step()


def assert_same_weights(model, plain):
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert_close(czero.utils.safe_get_full_fp32_param(ours), theirs.detach())


def train_with_adam(name, options, plain_kind):
    model, plain, alone = make_model(), make_model(), make_model()
    kind = getattr(czero.ops.adam, name)
    engine = start(model, kind(model.parameters(), **RATE, **options))
    decay = options.get("weight_decay", 0)
    optimizer = plain_kind(plain.parameters(), **RATE, weight_decay=decay)
    without_engine = kind(alone.parameters(), **RATE, **options)
    for _ in range(3):
        engine.backward(own_loss(engine))
        engine.step()
        plain_step(plain, optimizer)
        plain_step(alone, without_engine)
    assert_same_weights(model, plain)
    assert_close(alone.state_dict(), plain.state_dict())


@pytest.mark.parametrize(
    ("name", "options", "plain_kind"),
    [
        ("FusedAdam", {}, torch.optim.AdamW),
        ("FusedAdam", {"weight_decay": 0.5}, torch.optim.AdamW),
        ("FusedAdam", {"weight_decay": 0.5, "adam_w_mode": False}, torch.optim.Adam),
        ("DeepSpeedCPUAdam", {"weight_decay": 0.5}, torch.optim.AdamW),
        ("DeepSpeedCPUAdam", {"weight_decay": 0.5, "adamw_mode": False}, torch.optim.Adam),
    ],
)
def test_adams(ranks, name, options, plain_kind):
    ranks(2).run(train_with_adam, name, options, plain_kind)


def read_and_write(zero):
    utils = czero.utils
    model, plain = make_model(), make_model()
    engine = start(model, zero_optimization=zero)
    optimizer = torch.optim.AdamW(plain.parameters(), **RATE)
    pairs = list(zip(model.parameters(), plain.parameters(), strict=True))
    assert utils.safe_get_full_grad(model[0].weight) is None

    engine.backward(own_loss(engine))
    plain(INPUTS).square().mean().backward()
    for ours, theirs in pairs:
        assert_close(utils.safe_get_full_grad(ours), theirs.grad)
        assert_close(ours.grad.norm(), theirs.grad.norm())
        utils.safe_set_full_grad(ours, theirs.grad.cos_())
        utils.safe_set_local_grad(ours, utils.safe_get_local_grad(ours) - 2)
        assert_close(ours.grad.norm(), theirs.grad.sub_(2).norm())
    engine.step()
    optimizer.step()
    assert_same_weights(model, plain)

    for ours, theirs in pairs:
        for key in ("exp_avg", "exp_avg_sq"):
            moment = optimizer.state[theirs][key]
            assert_close(utils.safe_get_full_optimizer_state(ours, key), moment)
        share = utils.safe_get_local_optimizer_state(ours, "exp_avg_sq")
        padded = torch.cat([moment.flatten(), torch.zeros(1)])  # All sizes are odd.
        assert_close(share, padded.chunk(2)[engine.global_rank])
        utils.safe_set_local_optimizer_state(ours, share * 3, "exp_avg_sq")
        moment.mul_(3)
        first = optimizer.state[theirs]["exp_avg"]
        utils.safe_set_full_optimizer_state(ours, first.neg_(), "exp_avg")
        utils.safe_set_full_fp32_param(ours, theirs.data.sin_())
        utils.safe_set_local_fp32_param(ours, utils.safe_get_local_fp32_param(ours) * 2)
        theirs.data.mul_(2)
    engine.backward(own_loss(engine))
    engine.step()
    plain_step(plain, optimizer)
    assert_same_weights(model, plain)
    assert_close(engine(INPUTS), plain(INPUTS))
    with pytest.raises(czero.Error, match="no gradient to replace"):
        utils.safe_set_full_grad(model[2].bias, torch.zeros(3))
    with pytest.raises(czero.Error, match=r"give one of \(3,\)"):
        utils.safe_set_full_fp32_param(model[2].bias, torch.zeros(4))


@pytest.mark.parametrize(
    "zero",
    [*({"stage": n} for n in range(4)), {"stage": 2, "offload_optimizer": {"device": "cpu"}}],
    ids=str,
)
def test_full_and_local_values(ranks, zero):
    ranks(2).run(read_and_write, zero)


def read_and_write_scaled_gradient():
    model = make_model()
    engine = start(model, fp16={"enabled": True, "loss_scale": 64})
    engine.backward(engine(INPUTS[0].half())[0].sum())
    assert_close(czero.utils.safe_get_full_grad(model[2].bias), torch.ones(3))
    czero.utils.safe_set_full_grad(model[2].bias, torch.tensor([0.0, 3, 4]))
    assert model[2].bias.grad.norm() == 5


def test_gradients_have_no_loss_scale(ranks):
    ranks(2).run(read_and_write_scaled_gradient)


def train_with_checkpointing(in_cpu):
    czero.checkpointing.configure(None, checkpoint_in_cpu=in_cpu)
    model, plain = make_model(), make_model()
    engine = start(model)
    calls = []

    def forward(inputs, debug):
        calls.append(debug)
        return engine(inputs).square().mean()

    engine.backward(czero.checkpointing.checkpoint(forward, INPUTS[engine.global_rank], debug=7))
    engine.step()
    plain_step(plain, torch.optim.AdamW(plain.parameters(), **RATE))
    assert calls == [7, 7]
    assert_same_weights(model, plain)


@pytest.mark.parametrize("in_cpu", [True, False])
def test_activation_checkpointing(ranks, in_cpu):
    ranks(2).run(train_with_checkpointing, in_cpu)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(2, 2) for _ in range(3))


def count_units():
    split = nn.ModuleDict({"block": Experts()})
    whole = copy.deepcopy(split)
    assert czero.utils.set_z3_leaf_modules(whole, ["Experts"]) == [whole["block"]]
    with pytest.raises(ValueError, match="no module of"):
        czero.utils.set_z3_leaf_modules(whole, [nn.Conv1d])
    return [len(start(model)._weights.registry.units) for model in (split, whole)]


def test_a_leaf_module_is_one_unit(ranks):
    assert ranks(2).run(count_units)[0] == [3, 1]


def train_with_monitors(folder):
    block = {"enabled": True, "output_path": str(folder), "job_name": "job"}
    blocks = {"tensorboard": block, "csv_monitor": block, "wandb": {"enabled": True, "team": "us"}}
    with mock.patch.dict(sys.modules, wandb=None), pytest.raises(czero.Error, match="install wan"):
        start(make_model(), wandb=blocks["wandb"])
    sys.modules["wandb"] = wandb = mock.Mock()
    try:
        engine = start(make_model(), gradient_accumulation_steps=2, **blocks)
    finally:
        del sys.modules["wandb"]
    losses = []
    for _ in range(4):
        losses.append(own_loss(engine))
        engine.backward(losses[-1])
        engine.step()
    return [loss.item() for loss in losses[::2]], [tuple(call) for call in wandb.mock_calls]


def test_monitors(ranks, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    (losses, calls), (_, other_calls) = ranks(2).run(train_with_monitors, tmp_path)
    name, expected = "Train/Samples/train_loss", [(16, losses[0]), (32, losses[1])]
    with (tmp_path / "job/Train_Samples_train_loss.csv").open() as file:
        header, *rows = csv.reader(file)
    assert header == ["step", "train_loss"]
    assert [(int(step), float(value)) for step, value in rows] == expected
    events = EventAccumulator(str(tmp_path / "job")).Reload().Scalars(name)
    assert [(event.step, event.value) for event in events] == expected
    assert calls[:3] == [
        ("init", (), {"project": "deepspeed", "group": None, "entity": "us"}),
        ("log", ({name: losses[0]},), {"step": 16}),
        ("log", ({"Train/Samples/lr": 0.01},), {"step": 16}),
    ]
    assert other_calls == []
