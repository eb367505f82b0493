"""The ways to ask for 8-bit optimizer state, and checkpoints that hold it."""

import warnings
from types import SimpleNamespace

import pytest
import torch
from trainers import make_trainer

import czero
from training import ADAM, assert_equal, build, start, token_loss, train, whole_state

BF16 = {"bf16": {"enabled": True}}


def start_with(state, stage=2):
    return start(build("gpt2"), stage, czero={"optimizer_state": state}, **BF16)


def state_of(engine):
    return engine.config.get("czero", {}).get("optimizer_state", "fp32")


def learn():
    gains, sizes = {}, {}
    for state in ("fp32", "8bit"):
        engine = start_with(state)
        before = token_loss(engine, 0).item()
        train(engine, lambda model, *_: token_loss(model, 0), 8)
        gains[state] = before - token_loss(engine, 0).item()
        sizes[state] = engine.memory_nbytes()["state"]
    return gains, sizes


def test_it_learns_as_much_in_less_memory(ranks):
    ((gains, sizes),) = ranks(1).run(learn)
    assert gains["8bit"] > 0.98 * gains["fp32"] > 0.5
    assert sizes["8bit"] < sizes["fp32"] / 2


def resume_alike(folder, stage):
    first = start_with("8bit")
    train(first, token_loss, 2)
    first.save_checkpoint(folder)
    train(first, token_loss, 2)
    second = start_with("8bit", stage)
    second.load_checkpoint(folder)
    train(second, token_loss, 2)
    assert_equal(whole_state(second.module), whole_state(first.module))
    assert_equal(*(engine.consolidated_state_dict(torch.float32) for engine in (first, second)))


@pytest.mark.parametrize(("n_ranks", "stage"), [(1, 2), (2, 3)])
def test_it_resumes_bit_for_bit(ranks, tmp_path, n_ranks, stage):
    ranks(n_ranks).run(resume_alike, tmp_path, stage)


def resume_with_the_other_kind(folder, saved, resumed):
    first, second = start_with(saved), start_with(resumed)
    train(first, token_loss, 2)
    first.save_checkpoint(folder)
    with pytest.warns(UserWarning, match="optimizer state"):
        second.load_checkpoint(folder)
    moves = []
    for engine in (first, second):
        before = torch.nn.utils.parameters_to_vector(engine.parameters()).float()
        train(engine, token_loss, 1)
        moves.append(torch.nn.utils.parameters_to_vector(engine.parameters()).float() - before)
    return ((moves[1] - moves[0]).norm() / moves[0].norm()).item()


@pytest.mark.parametrize("kinds", [("8bit", "fp32"), ("fp32", "8bit")], ids="-to-".join)
def test_the_moments_carry_over_to_the_other_kind(ranks, tmp_path, kinds):
    (difference,) = ranks(1).run(resume_with_the_other_kind, tmp_path, *kinds)
    assert difference < 0.1


def warnings_of_resuming(folder, saved, resumed):
    first = start_with(saved)
    train(first, token_loss, 1)
    first.save_checkpoint(folder)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        first.load_checkpoint(folder)
        start_with(resumed).load_checkpoint(folder, load_module_only=True)
        start_with(resumed).load_checkpoint(folder, load_optimizer_states=False)
        assert caught == []
        start_with(resumed).load_checkpoint(folder)
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize(("saved", "resumed"), [("8bit", "fp32"), ("fp32", "8bit")])
def test_rank_0_says_that_the_kind_changes(ranks, tmp_path, saved, resumed):
    (message,), others = ranks(2).run(warnings_of_resuming, tmp_path, saved, resumed)
    assert f'has "{saved}" optimizer state, and this run goes on with "{resumed}"' in message
    assert others == []


def stand_in(module, name, bits):
    """Has what czero reads of that package's optimizer."""
    kind = type(name, (torch.optim.Optimizer,), {"__module__": module})
    model = build("mlp")
    optimizer = kind(model.parameters(), ADAM)
    if bits:
        optimizer.args = SimpleNamespace(optim_bits=bits)
    return {"model": model, "optimizer": optimizer}


def start_with_other_packages():
    for known in (
        ("bitsandbytes.optim.adamw", "PagedAdamW8bit", 8),
        ("bitsandbytes.optim.adamw", "AdamW", 8),
        ("torchao.optim.adam", "AdamW8bit", None),
    ):
        engine, *_ = czero.initialize(**stand_in(*known), config={})
        assert (state_of(engine), engine.config["optimizer"]["type"]) == ("8bit", "AdamW")
    with pytest.raises(czero.Error, match='the optimizer makes it "8bit"'):
        czero.initialize(**stand_in(*known), config={"czero": {"optimizer_state": "fp32"}})
    for other in (("galore", "AdamW8bit", 8), ("bitsandbytes.optim.lion", "Lion8bit", 8)):
        with pytest.raises(czero.Error, match="czero trains with Adam"):
            czero.initialize(**stand_in(*other), config={})


def test_other_packages_8bit_adamw_selects_it(ranks):
    ranks(1).run(start_with_other_packages)


def train_with_optim():
    def state_after(**changes):
        trainer = make_trainer(2, max_steps=1, **changes)
        trainer.train()
        return state_of(trainer.engine)

    small = {"czero": {"optimizer_state": "8bit"}}
    assert state_after() == state_after(optim="paged_adamw_32bit") == "fp32"
    assert state_after(optim="adamw_8bit") == state_after(optim="adamw_torch_8bit") == "8bit"
    assert state_after(config=small) == "8bit"
    with pytest.warns(UserWarning, match="4-bit"):
        assert state_after(optim="adamw_torch_4bit") == "8bit"
    with pytest.raises(czero.Error, match='optim makes it "fp32"'):
        state_after(optim="paged_adamw_32bit", config=small)


def test_the_trainers_optim_selects_it(ranks):
    ranks(1).run(train_with_optim)
