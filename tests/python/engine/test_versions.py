"""Releases of PyTorch and transformers that are too old are refused by name."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch

import czero
from czero import _versions
from training import build, config


@pytest.mark.parametrize("version", ["2.6.0a0+df5bbc0", "2.10.0+cu128", "3.0.0.dev1"])
def test_a_release_is_compared_by_its_numbers(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    _versions.require("torch")


@pytest.mark.parametrize(("package", "version"), [("torch", "1.13.1"), ("transformers", "4.57.6")])
def test_the_trainer_names_an_old_release(tmp_path, package, version):
    """The packages here are all but empty, so the check must come before their first use."""
    for name, own in {"torch": "2.6.0", "transformers": "5.6.0", package: version}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text(f"__version__ = '{own}'")
    program = "import czero; czero.Checkpoint; print('reads'); czero.hf"
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout == "reads\n"
    assert f"ImportError: {package} is {version}, but czero needs" in done.stderr
    assert f'pip install "{package}>={_versions.OLDEST[package]}"' in done.stderr


def test_initialize_names_an_old_pytorch():
    program = "import czero, torch; torch.__version__ = '2.5.1'; czero.initialize"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "ImportError: torch is 2.5.1, but czero needs 2.6 or later" in done.stderr


def start_on_an_early_transformers_5():
    model = build("gpt2")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("transformers.__version__", "5.5.4")
        with pytest.raises(ImportError, match=r"transformers is 5\.5\.4, but czero needs 5\.6"):
            czero.initialize(model=model, config=config(2))
        czero.initialize(model=build("mlp"), config=config(2))


def test_only_its_own_models_need_a_recent_transformers(ranks):
    ranks(1).run(start_on_an_early_transformers_5)


def test_the_extras_ask_for_the_same_releases():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    wanted = {f"{package}>={oldest}" for package, oldest in _versions.OLDEST.items()}
    extras = project["optional-dependencies"]
    assert set(extras["torch"]) < wanted <= set(extras["hf"])
