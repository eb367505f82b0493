"""Each mistake is an error that says what to do, on every rank, and never a hang."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import czero
from czero import errors
from training import Pair, build, config, row_loss, start, train


def refused_at_initialize():
    model = build("mlp")

    def refuses(error, message, **arguments):
        with pytest.raises(error, match=message):
            czero.initialize(**{"model": model, "config": config(3), **arguments})

    refuses(
        errors.ConfigError,
        "did you mean zero_optimization.stage",
        config=config(0, zero={"stge": 1}),
    )
    refuses(errors.ConfigError, "needs a config", config=None)
    refuses(errors.NotFoundError, "absent.json", config="absent.json")
    refuses(errors.ArgumentError, "torch.nn.Module", model=None)
    refuses(errors.UnsupportedError, "SGD", optimizer=torch.optim.SGD(model.parameters()))
    amsgrad = torch.optim.AdamW(model.parameters(), amsgrad=True)
    refuses(errors.UnsupportedError, "amsgrad", optimizer=amsgrad)
    coupled = torch.optim.Adam(model.parameters(), weight_decay=0.1)
    refuses(errors.ConfigError, "optimizer.type", optimizer=coupled)
    scheduler = torch.optim.lr_scheduler.StepLR(amsgrad, 1)
    refuses(errors.ArgumentError, "another optimizer", lr_scheduler=scheduler)
    strangers = build("mlp").parameters()
    refuses(errors.ArgumentError, "not a parameter of the model", model_parameters=strangers)
    refuses(errors.ArgumentError, "empty", model_parameters=[])
    refuses(errors.ArgumentError, "matches no module", units=["Block"])
    refuses(errors.ArgumentError, "differ at", model=nn.Linear(2, 2 + dist.get_rank()))
    refuses(errors.ConfigError, "train", model=build("mlp").requires_grad_(False))
    only_on_rank_1 = ["Block"] if dist.get_rank() == 1 else None
    refuses(errors.ArgumentError, "matches no module", units=only_on_rank_1)
    Pair(model, row_loss, 3).train()


def test_initialize_refuses_and_leaves_the_model_usable(ranks):
    ranks(2).run(refused_at_initialize)


def refused_again_and_again():
    for _ in range(50):
        with pytest.raises(errors.ArgumentError, match="differ at"):
            czero.initialize(model=nn.Linear(2, 2 + dist.get_rank()), config=config(3))


def test_closing_a_group_right_after_its_collective_does_not_hang(ranks):
    ranks(2).run(refused_again_and_again, timeout=60)


def refused_in_the_loop(stage, folder):
    pair = Pair(build("mlp"), row_loss, stage, accumulation=2)
    engine = pair.engine

    def refuses(message, function, *arguments):
        with pytest.raises(czero.Error, match=message):
            function(*arguments)

    refuses(r"engine.backward\(loss\) before", engine.step)
    refuses("one element", engine.backward, torch.ones(2, requires_grad=True))
    refuses("in place of loss.backward", row_loss(engine, 0).backward)
    refuses("engine.step", pair.optimizer.step)
    refuses("cannot change", pair.optimizer.add_param_group, {"params": []})
    refuses("before initialize", engine.double)
    refuses("absent", engine.load_checkpoint, folder, "absent")
    pair.step_twin()
    engine.backward(row_loss(engine, engine.global_rank))
    engine.step()
    refuses("before each", engine.step)
    refuses("accumulating", engine.load_checkpoint, folder)
    engine.backward(row_loss(engine, engine.world_size + engine.global_rank))
    engine.step()
    pair.train()

    engine.save_checkpoint(folder)
    other = start(nn.Linear(1, 1), stage)
    refuses('another model: it lacks "weight", "bias"', other.load_checkpoint, folder)
    with pytest.warns(match="will refuse"):
        engine.save_checkpoint(folder, client_state={"function": print})
    refuses("add_safe_globals", engine.load_checkpoint, folder)
    engine.destroy()
    refuses("destroyed", train, engine, row_loss, 1)


@pytest.mark.parametrize(("n_ranks", "stage"), [(1, 0), (2, 3)])
def test_a_refused_call_loses_nothing(ranks, tmp_path, n_ranks, stage):
    ranks(n_ranks).run(refused_in_the_loop, stage, tmp_path)


def fatal_mistakes(stage):
    engine = start(build("mlp"), stage)
    if dist.get_rank() == 1:
        engine.module[2].bias = nn.Parameter(torch.zeros(7, device=engine.device))
    with pytest.raises(czero.Error, match=r'"2\.bias" was replaced'):
        train(engine, row_loss, 1)

    engine = start(build("mlp"), stage)
    if dist.get_rank() == 1:
        engine.module[2].bias.register_hook(lambda _: 1 / 0)
    with pytest.raises((ZeroDivisionError, czero.Error), match="division by zero"):
        train(engine, row_loss, 1)

    engine = start(build("mlp"), stage)
    engine.module[0].bias.requires_grad = dist.get_rank() == 0
    with pytest.raises(czero.Error, match="freeze"):
        train(engine, row_loss, 1)

    engine = start(build("mlp"), stage, accumulation=2)
    engine.module[0].requires_grad_(False)
    loss = row_loss(engine, 0)
    engine.module[0].requires_grad_(True)
    with pytest.raises(czero.Error, match="middle of a pass"):
        engine.backward(loss + engine.module[0].bias.sum())


@pytest.mark.parametrize("stage", [1, 3])
def test_a_failure_on_one_rank_reaches_all(ranks, stage):
    ranks(2).run(fatal_mistakes, stage)


def write_on_one_rank():
    engine = start(build("mlp"), 2)
    if dist.get_rank() == 0:
        engine.module[2].weight.data.zero_()
    with pytest.raises(czero.Error, match=r'only some ranks wrote into "2\.weight"'):
        train(engine, row_loss, 1)


def test_a_write_on_one_rank_is_noticed(ranks):
    ranks(2).run(write_on_one_rank)


def stale_views():
    engine = start(build("mlp"), 3)
    view = engine.module[0].weight.T
    engine.module[0].bias.requires_grad = False
    train(engine, row_loss, 1)
    with pytest.raises(czero.Error, match="take the view again"):
        view.sum()
    with (
        czero.zero.GatheredParameters(engine.parameters()),
        pytest.raises(czero.Error, match="inside GatheredParameters"),
    ):
        train(engine, row_loss, 1)
    if not hasattr(torch._C, "_clear_storage_data_ptr_access_error_msg"):
        return
    with torch._C.DisableTorchFunctionSubclass(), pytest.raises(RuntimeError, match="sharded"):
        engine.module[2].weight.sum()


def test_memory_that_has_gone_is_never_read(ranks):
    ranks(2).run(stale_views)


def write_into_a_state_dict():
    engine = start(build("mlp"), 3)
    state = engine.module.state_dict()
    state["0.bias"].sum()
    state["2.weight"][0].zero_()
    del state
    with pytest.raises(czero.Error, match=r'"2\.weight" was changed in place'):
        train(engine, row_loss, 1)
    state = engine.module.state_dict()
    state["2.weight"].zero_()
    engine.module.load_state_dict(state)
    train(engine, row_loss, 1)
    if engine.device.type == "cpu":
        with pytest.raises(ValueError, match="read-only"):
            engine.module[0].bias.detach().numpy()[0] = 1


def test_a_write_into_a_copy_is_noticed(ranks):
    ranks(2).run(write_into_a_state_dict)
