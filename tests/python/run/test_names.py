"""DeepSpeed's names, under `deepspeed` and under `czero`."""

import importlib
import importlib.util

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
            assert hasattr(theirs, name), (inner, name)
            if inner != "zero":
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
