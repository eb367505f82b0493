"""How gradients reach the engine: in buckets, by units that small layers share, or borrowed."""

import contextlib
import gc
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

from czero._compat._full_values import safe_get_full_grad
from czero._ffi import _native
from czero._ffi._c import lib
from czero._sharding import _reducer
from training import (
    Pair,
    assert_close,
    assert_equal,
    build,
    device,
    row_loss,
    rows,
    start,
    token_loss,
    train,
)


def lending():
    """As on a GPU."""
    return mock.patch.object(_native, "LENDING_DEVICES", {"cpu", "cuda"})


def borrowed_run(accumulation, bucket_numel):
    with lending(), mock.patch.object(_reducer, "_BUCKET_NUMEL", bucket_numel):
        model = build("gpt2")
        model.transformer.wpe.sparse = True
        pair = Pair(model, token_loss, 2, accumulation=accumulation)
        pair.twin.transformer.wpe.sparse = False
        assert pair.engine._native.info().borrows_gradients
        pair.train()
        pair.require_grad("h.0", False)
        pair.train()


@pytest.mark.parametrize(("accumulation", "bucket_numel"), [(1, 1 << 21), (3, 100)])
def test_borrowed_gradients_train_as_pytorch(ranks, accumulation, bucket_numel):
    ranks(1).run(borrowed_run, accumulation, bucket_numel)


class Twins(nn.Module):
    """Autograd gives both parameters views of one gradient."""

    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Parameter(torch.full((4, 5), n)) for n in (1.0, 2.0))

    def forward(self, inputs):
        return (self.first.view(-1) + self.second.view(-1)) * inputs.view(-1)


def clipped_by_script():
    """Clipping, zeroing and accumulating all write into what the engine has borrowed."""
    engine = start(Twins(), 2, accumulation=2)
    kept = []
    engine.module.first.register_hook(lambda grad: kept.append((grad.detach(), grad.clone())))
    for seed in range(6):
        engine.backward(row_loss(engine, seed))
        nn.utils.clip_grad_norm_(engine.parameters(), 0.1)
        if seed in (2, 5):
            engine.module.zero_grad(set_to_none=seed == 2)
        engine.step()
    for alias, copy in kept:
        assert_equal(alias, copy)
    return engine.module.state_dict()


def borrowed_and_copied():
    with lending():
        borrowed = clipped_by_script()
    with mock.patch.object(_native, "LENDING_DEVICES", set()):
        assert_equal(borrowed, clipped_by_script())


def test_the_engine_writes_only_into_gradients_that_nothing_else_sees(ranks):
    ranks(1).run(borrowed_and_copied)


def lifetime():
    with lending():
        engine = start(build("mlp"), 1, bf16={"enabled": True})
    engine.backward(row_loss(engine, 0))
    lent = list(map(weakref.ref, engine._reducer._transfer._lent.values()))
    assert len(lent) == 6
    engine.step()
    gc.collect()
    assert all(reference() is None for reference in lent)


def test_no_borrowed_gradient_outlives_its_step(ranks):
    ranks(1).run(lifetime)


class Lazy(nn.Module):
    """Autograd only marks one gradient as negated, and gives one of zeros no memory."""

    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.first, self.second = (nn.Parameter(torch.full((1,), n)) for n in (1.0, 2.0))

    def forward(self, inputs):
        if self.kind == "zero":
            return inputs * self.first + self.second.sgn()
        number = torch.complex(self.first, self.second).conj()
        return (number * torch.complex(inputs, inputs.flip(0))).real


def lazy_run(kind, devices):
    with mock.patch.object(_native, "LENDING_DEVICES", devices):
        engine = start(Lazy(kind), 2)
    engine.backward(row_loss(engine, 0))
    twin = Lazy(kind).to(device())
    row_loss(twin, 0).backward()
    assert_close(safe_get_full_grad(engine.module.second), twin.second.grad.clone())


@pytest.mark.parametrize("kind", ["negated", "zero"])
def test_a_gradient_need_not_have_its_values_in_memory(ranks, kind):
    for devices in (set(), {"cpu", "cuda"}):
        ranks(1).run(lazy_run, kind, devices)


def interrupted_after_lending():
    with lending():
        engine = start(build("mlp"), 1)
    call, transfer, lent = engine._native.call, engine._reducer._transfer, []
    give_dense = transfer._give_dense

    def watch(tensors, gradients):
        lent.extend(map(weakref.ref, gradients))
        give_dense(tensors, gradients)

    def interrupt(function, *arguments):
        call(function, *arguments)
        if function is lib.cz_engine_give_gradients:
            raise KeyboardInterrupt

    with (
        mock.patch.object(transfer, "_give_dense", watch),
        mock.patch.object(engine._native, "call", interrupt),
        contextlib.suppress(KeyboardInterrupt),
    ):
        engine.backward(row_loss(engine, 0))
    gc.collect()
    assert [reference() is not None for reference in lent] == [True] * 6
    train(engine, row_loss, 1)
    assert all(reference() is None for reference in lent)


def test_an_interrupt_frees_nothing_that_the_engine_has_borrowed(ranks):
    ranks(1).run(interrupted_after_lending)


def layer_on_a_side_stream():
    """The engine waits only for the stream that is current when it is given a gradient."""
    pair = Pair(build("mlp"), row_loss, 2)
    native, transfer = pair.engine._native, pair.engine._reducer._transfer
    native.current_stream = mock.Mock(return_value=0)
    give, given = transfer.give, {}
    streams = {name: int(name.startswith("2.")) for name, _ in pair.model.named_parameters()}
    for name, parameter in pair.model.named_parameters():
        settings = {"return_value": streams[name]}
        parameter.register_hook(lambda _, s=settings: native.current_stream.configure_mock(**s))

    def watch(weights, gradients):
        given.update((weight.name, native.current_stream()) for weight in weights)
        give(weights, gradients)

    with mock.patch.object(transfer, "give", watch):
        pair.train(1)
    assert given == streams


def test_a_gradient_is_given_on_the_stream_that_made_it(ranks):
    ranks(2).run(layer_on_a_side_stream)


def many_layers(stage, units):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(5, 5) for _ in range(32)))
    with mock.patch.object(_reducer, "_BUCKET_NUMEL", 70):
        pair = Pair(model, row_loss, stage, units=units, accumulation=2).train()
        pair.require_grad("1", False)
        pair.train()
    assert_equal(model[5](rows(0)), nn.functional.linear(rows(0), model[5].weight, model[5].bias))
    return len(pair.engine._weights.registry.units)


@pytest.mark.parametrize("stage", [2, 3])
def test_small_layers_share_units_unless_the_script_chooses(ranks, stage):
    assert ranks(2).run(many_layers, stage, None) == [8, 8]
    assert ranks(2).run(many_layers, stage, [nn.Linear]) == [32, 32]


def only_a_part_is_called():
    """No hook of the engine's runs, and it follows requires_grad all the same."""
    model = build("mlp")
    model[0].requires_grad_(False)
    pair = Pair(model, lambda each, seed, _: getattr(each, "module", each)[0](rows(seed)).sum(), 2)
    pair.require_grad("0.", True)
    pair.step_twin()
    train(pair.engine, pair.loss, 1)
    pair.check()


def test_unfreezing_counts_where_only_a_layer_is_called(ranks):
    ranks(2).run(only_a_part_is_called)
