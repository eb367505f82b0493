"""Checkpoints from Python, against what DeepSpeed's live engine held and what zero_train wrote."""

import array
import copy
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy
import pytest
import torch
from safetensors.torch import load_file

import czero
from czero import errors
from czero._ffi import _load

ROOT = Path(__file__).parents[3]
CASES = ROOT / "tests/ckpt/formats/deepspeed/cases"
TIED = CASES / "z3-w4-fp32-gpt2-tied-frozen"
INCOMPLETE = CASES / "z3-w2-fp32-left-out-of-optimizer"
EMBEDDING = "transformer.wte.weight"
get_state = czero.get_fp32_state_dict_from_zero_checkpoint


def expected_of(case):
    return load_file(case / "expected.safetensors")


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in actual.items():
        torch.testing.assert_close(torch.as_tensor(tensor), expected[name], rtol=0, atol=0)


@pytest.mark.parametrize(
    "name",
    [
        "z0-bf16",
        "z1-w4-fp32-roberta-tied-frozen",
        "z2-w2-bf16-legacy-container",
        "z2-w4-fp32-odd-tensors",
        "z3-w1-fp32-buffers",
        "z3-w11-fp32-many-ranks",
        "z3-w4-bf16-odd-tensors",
    ],
)
def test_every_way_gives_the_engines_weights(name):
    [folder] = filter(Path.is_dir, (CASES / name / "checkpoint").iterdir())
    expected = expected_of(CASES / name)

    def check(state):
        assert_same({key: torch.as_tensor(value).float() for key, value in state.items()}, floats)
        dtypes = {torch.as_tensor(value).dtype for value in state.values()}
        assert {dtype for dtype in dtypes if dtype.is_floating_point} == {torch.float32}

    floats = {key: value.float() for key, value in expected.items()}
    check(get_state(folder))
    check({key: lazy.contiguous() for key, lazy in get_state(folder, lazy_mode=True).items()})
    with czero.Checkpoint(folder) as checkpoint:
        check(checkpoint.arrays())
        check({key: checkpoint.array(key) for key in checkpoint.tensors})


def test_native_checkpoints(tmp_path):
    demo = ROOT / "tools/demo"
    flags = "--max_seq_length 16 --per_device_train_batch_size 1 --max_steps 2 --device cpu"
    command = [_load.program_path("zero_train"), *flags.split(), "--freeze", EMBEDDING]
    command += ["--config_name", demo / "small-model", "--train_file", demo / "train.txt"]
    command += ["--nproc", "2", "--deepspeed", ROOT / "configs/stage3.json"]
    subprocess.run([*command, "--output_dir", tmp_path], check=True, timeout=300)
    expected = load_file(tmp_path / "model.safetensors")
    assert_same(get_state(tmp_path), expected | {"lm_head.weight": expected[EMBEDDING]})
    with czero.Checkpoint(tmp_path) as checkpoint:
        assert checkpoint.step == 2
        assert checkpoint.tensors[EMBEDDING].kind == "frozen"


def test_ties_share_and_frozen_tensors_can_be_left_out():
    state = get_state(TIED / "checkpoint")
    assert state["lm_head.weight"] is state[EMBEDDING]
    with czero.Checkpoint(TIED / "checkpoint") as checkpoint:
        arrays = checkpoint.arrays(["lm_head.weight", EMBEDDING])
        frozen = {name for name, info in checkpoint.tensors.items() if info.kind == "frozen"}
    assert arrays["lm_head.weight"] is arrays[EMBEDDING]
    assert frozen
    assert get_state(TIED / "checkpoint", None, True).keys() == state.keys() - frozen


def test_missing_tensors_need_a_base_or_consent():
    folder, expected = INCOMPLETE / "checkpoint", expected_of(INCOMPLETE)
    with pytest.raises(errors.FormatError, match="base"):
        get_state(folder)
    with pytest.warns(UserWarning, match="left out"):
        assert get_state(folder, allow_missing=True).keys() < expected.keys()
    assert_same(get_state(folder, base=INCOMPLETE / "expected.safetensors"), expected)


def test_an_adapter_keeps_the_models_names(tmp_path):
    folder = shutil.copytree(CASES / "z2-lora/checkpoint", tmp_path / "run")
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 4}')
    state = get_state(folder, exclude_frozen_parameters=True)
    assert "second.lora_A.default.weight" in state


@pytest.mark.parametrize("lazy_mode", [False, True])
def test_a_flipped_bit_is_found(tmp_path, lazy_mode):
    folder = shutil.copytree(CASES / "z3-w11-fp32-many-ranks/checkpoint", tmp_path / "run")
    [path] = folder.glob("*/*rank_7_*optim_states.pt")
    content = bytearray(path.read_bytes())
    with zipfile.ZipFile(path) as archive:
        storages = [archive.read(name) for name in archive.namelist() if "/data/" in name]
    for storage in filter(lambda storage: len(storage) > 16, storages):
        content[content.index(storage)] ^= 1
    path.write_bytes(content)
    with pytest.raises(errors.FormatError, match=path.name):
        next(iter(get_state(folder, lazy_mode=lazy_mode).values())).contiguous()


def test_buffers():
    values = expected_of(TIED)[EMBEDDING].numpy()
    with czero.Checkpoint(TIED / "checkpoint") as checkpoint:
        raw, doubles = bytearray(values.nbytes), array.array("d", bytes(2 * values.nbytes))
        checkpoint.read_into({EMBEDDING: raw})
        checkpoint.read_into({"lm_head.weight": doubles})
        assert raw == values.tobytes()
        assert doubles.tolist() == values.ravel().tolist()

        for buffer, message in [
            (bytes(values.nbytes), "writable"),
            (bytearray(values.nbytes - 1), "its buffer has"),
            (memoryview(bytearray(values.nbytes + 1))[1:], "aligned"),
            (numpy.empty(values.shape, ">f4"), "byte order"),
            (numpy.empty(values.shape, "f4", order="F"), "contiguous"),
            (numpy.empty(values.shape, "i4"), "cannot be read as int32"),
        ]:
            with pytest.raises(ValueError, match=message):
                checkpoint.read_into({EMBEDDING: buffer})
        with pytest.raises(ValueError, match="one tensor"):
            checkpoint.read_into({EMBEDDING: raw, "lm_head.weight": doubles})
        with pytest.raises(KeyError, match="no tensor"):
            checkpoint.array("nothing")
        with pytest.raises(TypeError, match="copied"):
            copy.copy(checkpoint)
    with pytest.raises(ValueError, match="closed"):
        checkpoint.array(EMBEDDING)


def module_of(state):
    root = torch.nn.Module()
    for name, tensor in state.items():
        *path, leaf = name.split(".")
        module = root
        for part in path:
            if not hasattr(module, part):
                module.add_module(part, torch.nn.Module())
            module = getattr(module, part)
        module.register_parameter(leaf, torch.nn.Parameter(torch.zeros_like(tensor)))
    return root


def test_loading_into_a_model():
    load = czero.utils.zero_to_fp32.load_state_dict_from_zero_checkpoint
    model = module_of(expected_of(TIED))
    assert load(model, TIED / "checkpoint") is model
    assert_same(model.state_dict(), expected_of(TIED))
    with pytest.raises(ValueError, match="none of the names"):
        load(torch.nn.Sequential(model), TIED / "checkpoint")
    renamed = {name.replace("wte", "tokens"): value for name, value in expected_of(TIED).items()}
    with pytest.raises(ValueError, match="would keep its own"):
        load(module_of(renamed), TIED / "checkpoint")
    with pytest.raises(ValueError, match="meta"):
        load(model.to("meta"), TIED / "checkpoint")
    with pytest.warns(UserWarning) as caught:
        load(module_of(expected_of(INCOMPLETE)), INCOMPLETE / "checkpoint")
    assert any("as they were" in str(warning.message) for warning in caught)


@pytest.mark.filterwarnings("ignore:there is no config.json")
def test_converting(tmp_path, monkeypatch):
    convert = czero.convert_zero_checkpoint_to_fp32_state_dict
    monkeypatch.chdir(tmp_path)
    convert(TIED / "checkpoint", "--help", max_shard_size=None)
    assert_same(torch.load("--help/pytorch_model.bin"), expected_of(TIED))
    convert(TIED / "checkpoint", "shards", "2KB", True)
    assert Path("shards/model.safetensors.index.json").exists()
    with pytest.raises(FileNotFoundError, match="nothing"):
        convert(TIED / "checkpoint", "out", tag="nothing")
    with pytest.raises(czero.Error, match=r"^(?!zero_to_fp32).*base=MODEL"):
        convert(INCOMPLETE / "checkpoint", "out")
    with pytest.warns(UserWarning, match="^left out"):
        convert(INCOMPLETE / "checkpoint", "out", allow_missing=True)


def test_reading_does_not_import_torch(tmp_path):
    program = """if True:
        import sys, czero
        czero.Checkpoint(sys.argv[1]).arrays()
        czero.convert_zero_checkpoint_to_fp32_state_dict(*sys.argv[1:])
        assert "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", program, TIED / "checkpoint", tmp_path], check=True)
