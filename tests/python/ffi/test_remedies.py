"""What the C library advises in Python must be something that Python can do."""

import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import czero
from czero._remedies import _PHRASES, in_pythons_terms
from training import build, start

ROOT = Path(__file__).parents[3]
CASES = ROOT / "tests/ckpt/formats/deepspeed/cases"
convert = czero.convert_zero_checkpoint_to_fp32_state_dict

STRING = r'"((?:\\.|[^"\\\n])*)"'
# A comment, a character, or strings that the compiler joins.
TOKEN = re.compile(rf"/\*.*?\*/|'(?:\\.|[^'\\])'|(?P<strings>(?:{STRING}[\s\\]*)+)", re.DOTALL)


def strings_in(*folders):
    for path in (path for folder in folders for path in (ROOT / folder).rglob("*.[ch]")):
        for token in TOKEN.finditer(path.read_text()):
            yield "".join(re.findall(STRING, token["strings"] or ""))


def test_no_flag_of_the_librarys_messages_reaches_python():
    messages = list(strings_in("core", "optim", "ckpt", "zero"))
    assert [m for m in map(in_pythons_terms, messages) if re.search("--[a-z]", m)] == []
    messages += strings_in("tools/zero_to_fp32")
    assert [phrase for phrase in _PHRASES if not any(phrase in m for m in messages)] == []


def test_paths_stay_as_they_are():
    message = "hub/models--base--tiny, --base/x and --tags"
    assert in_pythons_terms(message) == message


def test_following_the_remedy_for_missing_tensors():
    folder = CASES / "z3-w2-fp32-left-out-of-optimizer/checkpoint"
    with pytest.raises(czero.Error, match="base=MODEL, or write the rest with allow_missing=True"):
        czero.Checkpoint(folder)
    with pytest.warns(UserWarning, match="left out"):
        czero.Checkpoint(folder, allow_missing=True).close()


def test_following_the_remedy_for_files_that_disagree(tmp_path):
    case = CASES / "z2-averaged"
    remedy = re.escape(f"{convert.__name__}(allow_mismatch=True)")
    with pytest.raises(czero.errors.FormatError, match=remedy):
        czero.Checkpoint(case / "checkpoint")
    with pytest.raises(czero.errors.FormatError, match=remedy):
        convert(case / "checkpoint", tmp_path)
    with pytest.warns(UserWarning, match="give the model's folder as `base`"):
        convert(case / "checkpoint", tmp_path, allow_mismatch=True)
    written = torch.load(tmp_path / "pytorch_model.bin")
    expected = load_file(case / "expected.safetensors")  # Has the integers as floats.
    torch.testing.assert_close(written, expected, rtol=0, atol=0, check_dtype=False)


def test_the_other_keywords_reach_the_program(tmp_path):
    folder = CASES / "z0-bf16/checkpoint"
    with pytest.raises(czero.Error, match=r'starts with "nothing".*give `strip_prefix`'):
        convert(folder, tmp_path, strip_prefix="nothing")
    with pytest.raises(czero.Error, match="merge_lora=True needs the adapter's settings"):
        convert(folder, tmp_path, merge_lora=True)


def start_with_faults():
    with pytest.raises(czero.Error, match=r'is still "auto"; write its value there$'):
        start(build("mlp"), 2, optimizer={"type": "AdamW", "params": {"lr": "auto"}})
    with pytest.raises(czero.Error, match="remove it, since czero has no pipelines"):
        start(build("mlp"), 2, pipeline={"stages": 2})


def test_a_configs_faults(ranks):
    ranks(1).run(start_with_faults)
