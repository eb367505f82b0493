"""DeepSpeed's names, under `deepspeed` and under `czero`."""

import contextlib
import importlib
import importlib.util
import io

import pytest

from czero._compat._names import MODULES


def look_up_every_name():
    import accelerate.utils
    import transformers.integrations

    assert accelerate.utils.is_deepspeed_available()
    assert transformers.integrations.is_deepspeed_available()
    for inner, names in MODULES.items():
        theirs = importlib.import_module(f"deepspeed.{inner}".rstrip("."))
        ours = importlib.import_module(f"czero.{inner}".rstrip("."))
        for name in names:
            assert getattr(theirs, name) is getattr(ours, name)


def test_every_name_is_under_both_packages(run_ranks):
    run_ranks(2).run(look_up_every_name)


def ask_for_what_is_missing():
    import deepspeed

    with pytest.raises(AttributeError, match=r"czero, .* has no deepspeed\.init_inference"):
        deepspeed.init_inference()
    with pytest.raises(ModuleNotFoundError, match=r"czero, .* has no deepspeed\.moe"):
        import deepspeed.moe.layer
    with pytest.raises(ImportError, match=r"czero, .* has no deepspeed\.utils\.groups"):
        from deepspeed.utils import groups  # noqa: F401
    with pytest.raises(ImportError, match=r"czero has no czero\.ops\.lion"):
        from czero.ops import lion  # noqa: F401
    assert not hasattr(deepspeed.ops, "lion")
    assert importlib.util.find_spec("deepspeed.ops.lion") is None


def test_a_missing_name_says_so(run_ranks):
    run_ranks(2).run(ask_for_what_is_missing)


def initialize_twice():
    import deepspeed
    import torch

    from czero._run import _initializing

    _initializing._announce.cache_clear()
    config = {"optimizer": {"type": "AdamW", "params": {"lr": 0.5}}}
    with contextlib.redirect_stderr(io.StringIO()) as said:
        for _ in range(2):
            engine, optimizer, *_ = deepspeed.initialize(model=torch.nn.Linear(2, 2), config=config)
    with pytest.raises(AttributeError, match=r"czero's engine .* set_train_batch_size"):
        engine.set_train_batch_size(8)
    state = optimizer.state_dict()
    assert state["param_groups"][0]["lr"] == 0.5
    for use in (dict, lambda state: torch.save(state, io.BytesIO())):
        with pytest.raises(NotImplementedError, match="save_checkpoint"):
            use(state)
    return said.getvalue().count("is training")


def test_initialize_speaks_once_and_withholds_the_moments(run_ranks):
    assert run_ranks(2).run(initialize_twice) == [1, 0]
