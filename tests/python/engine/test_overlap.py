"""step() returns while the engine still updates, as it does with nvme on the CPU.

The tests watch which units have been awaited, so none depends on winning a race.
"""

import copy
import os
import pickle
import subprocess
import sys
import warnings

import pytest
import torch
import transformers
from torch import nn
from trainers import make_trainer

import czero
from czero._ffi._native import Native
from training import (
    COMPILES_WHOLE,
    assert_equal,
    build,
    config,
    start,
    token_loss,
    train,
    whole_state,
)

FIRST, MIDDLE, LAST = range(3)


def on_disk(folder):
    return {"offload_optimizer": {"device": "nvme", "nvme_path": str(folder)}}


def watch_waits(patch):
    """Returns the list that each awaited unit is added to."""
    awaited, wait = [], Native.await_unit
    patch.setattr(Native, "await_unit", lambda *args: (wait(*args), awaited.append(args[1])))
    return awaited


def inputs():
    return torch.arange(20.0).view(4, 5).sin()


def start_mlp(zero, **more):
    settings = config(2, zero=zero, **more)
    return czero.initialize(model=build("mlp"), config=settings, device="cpu")[0]


def step(engine):
    loss = engine(inputs()).square().mean()
    engine.backward(loss)
    engine.step()
    return loss


def train_gpt2(stage, zero, more):
    engine = start(build("gpt2"), stage, zero=zero, accumulation=2, **more)
    train(engine, token_loss, 3)
    return {name: tensor.float().tolist() for name, tensor in whole_state(engine.module).items()}


@pytest.mark.parametrize(
    ("stage", "more"),
    [
        (1, {}),
        (2, {"bf16": {"enabled": True}}),
        (2, {"bf16": {"enabled": True}, "czero": {"optimizer_state": "8bit"}}),
        (3, {}),
    ],
)
def test_same_bits_as_without_offload(ranks, tmp_path, stage, more):
    run = ranks(1).run
    assert run(train_gpt2, stage, on_disk(tmp_path), more) == run(train_gpt2, stage, {}, more)


def waits_at_each_layer(zero):
    with pytest.MonkeyPatch.context() as patch:
        awaited, seen = watch_waits(patch), []
        engine = start_mlp(zero)
        _loss = step(engine)  # As in any loop, its graph outlives the step.
        engine.zero_grad()
        engine.optimizer.zero_grad()
        engine.train()
        assert sum(p.numel() for p in engine.parameters() if p.requires_grad and p.is_cpu) > 0
        seen.append(list(awaited))
        for layer in engine.module[::2]:
            layer.register_forward_pre_hook(lambda *_: seen.append(list(awaited)))
        engine(inputs())
        assert not torch.overrides.has_torch_function(list(engine.parameters()))
        return seen


def test_each_module_awaits_only_its_unit(ranks, tmp_path):
    (seen,) = ranks(1).run(waits_at_each_layer, on_disk(tmp_path))
    assert seen == [[], [FIRST], [FIRST, MIDDLE], [FIRST, MIDDLE, LAST]]
    assert ranks(1).run(waits_at_each_layer, {}) == [[[]] * 4]


def write(weight):
    with torch.no_grad():
        weight.mul_(2)


def assign(weight):
    weight.data = weight.new_ones(weight.shape)


def assign_and_keep_old(weight):
    old, weight.data = weight.data, weight.new_ones(weight.shape)
    return old


def gather(weight):
    with czero.zero.GatheredParameters(weight, modifier_rank=0):
        pass


def fork(_weight):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Of forking beside threads.
        if (child := os.fork()) == 0:
            os._exit(0)
    os.waitpid(child, 0)


def average(weight):
    averages = [torch.zeros(weight.shape)]
    with torch.no_grad():
        torch._foreach_lerp_(averages, [weight], 0.5)
    return averages


# Each is given the last layer's weight.
USES = {
    "operator": lambda weight: weight + 1,
    "keyword": lambda weight: nn.functional.linear(torch.ones(7), weight=weight),
    "list": lambda weight: torch.cat([weight, weight]),
    "property": lambda weight: weight.T.clone(),
    "data": lambda weight: weight.data.clone(),
    "detach": lambda weight: torch.tensor(weight.detach().numpy()),
    "data_ptr": lambda weight: weight.data_ptr() > 0,
    "is_shared": lambda weight: weight.is_shared(),
    "storage": lambda weight: list(bytes(weight.untyped_storage())),
    "pickle": lambda weight: pickle.loads(pickle.dumps(weight)),
    "deepcopy": copy.deepcopy,
    "compiled": lambda weight: torch.compile(lambda: weight * 2, backend="eager")(),
    **{f.__name__: f for f in (write, assign, assign_and_keep_old, gather, average)},
}


def use_after_step(folder, name):
    results = []
    with pytest.MonkeyPatch.context() as patch:
        awaited = watch_waits(patch)
        for zero in ({}, on_disk(folder)):
            engine = start_mlp(zero)
            step(engine)
            assert awaited == []
            result = USES[name](engine.module[-1].weight)
            assert awaited == ([LAST] if zero else [])
            step(engine)
            results.append((result, engine.module.state_dict()))
    assert_equal(*results)


@pytest.mark.parametrize("name", USES)
def test_any_use_of_a_parameter_awaits_it(ranks, tmp_path, name):
    ranks(1).run(use_after_step, tmp_path, name)


def hold_in_cpp(model):
    holder = torch.zeros_like(model[-1].weight)
    holder.grad = model[-1].weight
    return holder


KEPT = {
    "view": lambda model: model[-1].weight[0],
    "data": lambda model: model[-1].weight.data,
    "storage": lambda model: model[-1].weight.untyped_storage(),
    "numpy": lambda model: model[-1].weight.detach().numpy(),
    "state dict": lambda model: model[-1].state_dict(),
    "graph": lambda model: model[-1].weight.square(),
    "C++": hold_in_cpp,
}


def step_while_keeping(folder, name):
    with pytest.MonkeyPatch.context() as patch:
        awaited = watch_waits(patch)
        engine = start_mlp(on_disk(folder))
        _kept = KEPT[name](engine.module)
        step(engine)
        assert awaited == [LAST]
        engine.backward(engine(inputs()).sum())  # This time the step's own graph is gone.
        awaited.clear()
        engine.step()
        assert awaited == [LAST]


@pytest.mark.parametrize("name", KEPT)
def test_the_step_awaits_what_cannot_be_guarded(ranks, tmp_path, name):
    ranks(1).run(step_while_keeping, tmp_path, name)


def as_an_extension(weight):
    with torch._C.DisableTorchFunction():
        return weight + 1


def compile_whole(weight):
    torch.compiler.reset()
    return torch.compile(lambda tensor: tensor * 2, backend="eager", fullgraph=True)(weight)


UNSEEN = {
    "extension": as_an_extension,
    "as_tensor": lambda weight: torch.as_tensor(weight, dtype=torch.float64),
    "as_subclass": lambda weight: weight.as_subclass(torch.Tensor).clone(),
    "vmap": torch.vmap(torch.sum),
    "fullgraph": compile_whole,
}


def reach_past_the_guards(folder, name):
    engine = start_mlp(on_disk(folder))
    step(engine)
    with pytest.raises(RuntimeError, match=r"engine\.end_pass.*czero\.overlap_update to false"):
        UNSEEN[name](engine.module[-1].weight)
    engine.end_pass()
    waiting = start_mlp(on_disk(folder), czero={"overlap_update": False})
    step(waiting)
    assert_equal(*(UNSEEN[name](each.module[-1].weight) for each in (waiting, engine)))


@pytest.mark.parametrize("name", UNSEEN)
def test_what_reaches_past_the_guards_is_an_error_with_two_remedies(ranks, tmp_path, name):
    if name == "fullgraph" and not COMPILES_WHOLE:
        pytest.skip("this PyTorch refuses every parameter of czero's, in its own words")
    ranks(1).run(reach_past_the_guards, tmp_path, name)


def evaluate(model):
    with torch.inference_mode():
        return model(inputs())


# Each awaits the units where PyTorch treats tensors in another way.
CALLS = {
    "inference": evaluate,
    "vmap": lambda model: torch.vmap(model)(inputs()).detach(),
    "grad": lambda model: torch.func.grad(lambda rows: model(rows).sum())(inputs()).detach(),
}


def call_after_step(folder, name):
    results = []
    for zero in ({}, on_disk(folder)):
        engine = start_mlp(zero)
        step(engine)
        result = CALLS[name](engine.module)
        step(engine)
        results.append((result, engine.module.state_dict()))
    assert_equal(*results)


@pytest.mark.parametrize("name", CALLS)
def test_a_module_may_await_its_unit_in_any_mode(ranks, tmp_path, name):
    ranks(1).run(call_after_step, tmp_path, name)


def compile_model(folder, n_eager_steps):
    results = []
    with pytest.MonkeyPatch.context() as patch:
        awaited = watch_waits(patch)
        for zero in ({}, on_disk(folder)):
            torch.compiler.reset()
            engine = start_mlp(zero)
            compiled = torch.compile(engine.module, backend="aot_eager")
            for model in [engine] * n_eager_steps + [compiled] * 2:
                engine.backward(model(inputs()).square().mean())
                awaited.clear()
                engine.step()
            assert awaited == ([FIRST, MIDDLE, LAST] if zero else [])
            results.append(engine.module.state_dict())
    assert_equal(*results)


@pytest.mark.parametrize("n_eager_steps", [0, 1])
def test_the_step_awaits_a_compiled_model(ranks, tmp_path, n_eager_steps):
    ranks(1).run(compile_model, tmp_path, n_eager_steps)


ENDINGS = {
    "state_dict": lambda engine: engine.module.state_dict(),
    "end_pass": lambda engine: engine.end_pass(),
    "destroy": lambda engine: engine.destroy(),
    "fork": fork,
}


def end_with(folder, name):
    with pytest.MonkeyPatch.context() as patch:
        engine = start_mlp(on_disk(folder))
        step(engine)
        awaited = watch_waits(patch)
        ENDINGS[name](engine)
        assert awaited == [FIRST, MIDDLE, LAST]
        assert not torch.overrides.has_torch_function(list(engine.parameters()))


@pytest.mark.parametrize("name", ENDINGS)
def test_what_awaits_every_unit(ranks, tmp_path, name):
    ranks(1).run(end_with, tmp_path, name)


FAIL_IN_THE_LAST_STEP = """
import os, sys, torch, czero

folder = sys.argv[1]
zero = {"stage": 2, "offload_optimizer": {"device": "nvme", "nvme_path": folder}}
model = torch.nn.Linear(2, 1)
engine = czero.initialize(model=model, config={"zero_optimization": zero}, device="cpu")[0]
engine.backward(engine(torch.ones(2)).sum())
engine.step()
engine.backward(engine(torch.ones(2)).sum())
for handle in os.listdir("/proc/self/fd"):
    if os.path.realpath(f"/proc/self/fd/{handle}").startswith(folder):
        os.ftruncate(int(handle), 0)
engine.step()
"""


def test_a_failure_that_only_the_exit_sees_takes_one_line(tmp_path):
    command = [sys.executable, "-W", "ignore", "-c", FAIL_IN_THE_LAST_STEP, tmp_path.resolve()]
    (line,) = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    assert line.startswith("czero: the last update failed: ")
    assert "cut short" in line


def load_into_pending(folder):
    engine = start_mlp(on_disk(folder))
    step(engine)
    engine.save_checkpoint(folder / "run")
    saved = whole_state(engine.module)
    step(engine)
    engine.load_checkpoint(folder / "run")
    assert_equal(whole_state(engine.module), saved)
    step(engine)
    engine.module.load_state_dict(saved)
    assert_equal(engine.consolidated_state_dict(), saved)


def test_a_load_comes_after_the_update(ranks, tmp_path):
    ranks(1).run(load_into_pending, tmp_path)


def change_what_is_frozen(zero):
    engine = start_mlp(zero)
    for required in (True, False, True):
        engine.module[0].requires_grad_(required)
        engine.release_frozen()
        step(engine)
        step(engine)
    return {name: tensor.tolist() for name, tensor in engine.module.state_dict().items()}


def test_freezing_between_steps(ranks, tmp_path):
    run = ranks(1).run
    assert run(change_what_is_frozen, on_disk(tmp_path)) == run(change_what_is_frozen, {})


def count_pending_in_trainer(folder):
    counts = []

    class Count(transformers.TrainerCallback):
        def on_step_begin(self, *_, model, **__):
            counts.append(sum(torch.overrides.has_torch_function([p]) for p in model.parameters()))

    zero = {"zero_optimization": {"stage": 2, **on_disk(folder)}}
    trainer = make_trainer(2, "llama", {"callbacks": [Count()]}, config=zero, max_steps=3)
    trainer.train()
    return counts, len(list(trainer.model.parameters()))


def test_the_trainers_loop_awaits_nothing(ranks, tmp_path):
    ((counts, n_parameters),) = ranks(1).run(count_pending_in_trainer, tmp_path)
    assert counts == [0, n_parameters, n_parameters]
