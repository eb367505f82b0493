"""The code in docs/checkpoints.md reads the kept checkpoints with h5py alone."""

import re
from pathlib import Path

import numpy
import pytest
from safetensors.numpy import load_file

ROOT = Path(__file__).parents[3]
KEPT = ROOT / "tests/durability/formats/1"
EMBEDDING = "transformer.wte.weight"


@pytest.fixture(scope="module")
def read():
    page = (ROOT / "docs/checkpoints.md").read_text()
    (code,) = re.findall(r"```python\n(.*?)```", page, flags=re.DOTALL)
    names = {}
    exec(code, names)
    return names["read"]


@pytest.mark.parametrize("name", ["two-ranks", "bf16", "left-out"])
def test_the_manual_reads_every_weight(read, name):
    expected = load_file(KEPT / name / "expected.safetensors")
    if name == "left-out":
        del expected[EMBEDDING]
    else:
        expected["lm_head.weight"] = expected[EMBEDDING]
    for tensor, values in expected.items():
        actual = read(KEPT / name / "global_step2", tensor)
        numpy.testing.assert_array_equal(actual, values, strict=True)
