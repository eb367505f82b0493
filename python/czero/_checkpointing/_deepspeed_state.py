"""The scheduler and the client state of a checkpoint that DeepSpeed wrote."""

# ruff: noqa: ANN401

import argparse
import collections
import pickle
import zipfile
from pathlib import Path
from typing import IO, Any, NoReturn

from czero.errors import FormatError, UnsupportedError

_FILES = ("mp_rank_00_model_states.pt", "zero_pp_rank_0_mp_rank_00_model_states.pt")
# As DeepSpeed does, the client also gets the counts of steps and the config.
_ENGINE_KEYS = frozenset(
    """module optimizer lr_scheduler buffer_names param_shapes frozen_param_shapes shared_params
    frozen_param_fragments sparse_tensor_module_names csr_tensor_module_names data_sampler
    random_ltd""".split()  # noqa: SIM905
)
_PLAIN_CLASSES = {
    ("argparse", "Namespace"): argparse.Namespace,
    ("collections", "Counter"): collections.Counter,
    ("collections", "OrderedDict"): collections.OrderedDict,
}
_N_LEGACY_HEADERS = 3


class Unloaded:
    """Stands for a tensor or an object of the file, none of whose code is run."""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def _take(self, *_: object) -> None:
        """How a pickle fills an object."""

    __setstate__ = __setitem__ = append = extend = add = _take

    def __call__(self, *_: object, **__: object) -> "Unloaded":
        return self

    def _refuse(self, *_: object) -> NoReturn:
        raise UnsupportedError(
            "czero reads only plain data from the client state of DeepSpeed's checkpoints; read "
            "this value from its model_states.pt with torch.load"
        )

    __bool__ = __getitem__ = __iter__ = __len__ = __float__ = __index__ = _refuse


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _PLAIN_CLASSES.get((module, name), Unloaded)

    def persistent_load(self, _storage: object) -> Unloaded:
        return Unloaded()


def _load_legacy(file: IO[bytes]) -> Any:
    for _ in range(_N_LEGACY_HEADERS):
        _Unpickler(file).load()
    return _Unpickler(file).load()


def _load(path: Path) -> Any:
    if not zipfile.is_zipfile(path):
        with path.open("rb") as file:
            return _load_legacy(file)
    with zipfile.ZipFile(path) as archive:
        (name,) = (name for name in archive.namelist() if name.partition("/")[2] == "data.pkl")
        with archive.open(name) as file:
            return _Unpickler(file).load()


def read(tag: Path) -> dict[str, Any]:
    """Under the keys that czero's own tags have. Empty if the tag is not DeepSpeed's."""
    path = next((tag / name for name in _FILES if (tag / name).exists()), None)
    if path is None:
        return {}
    try:
        saved = _load(path)
    except Exception as error:  # A pickle can fail in any way.
        raise FormatError(
            f"cannot read the scheduler and the client state in {path}: {error}; export its "
            "weights with convert_zero_checkpoint_to_fp32_state_dict(), and start a new run from "
            "those"
        ) from error
    return {
        "client_state": {key: value for key, value in saved.items() if key not in _ENGINE_KEYS},
        "scheduler": saved.get("lr_scheduler"),
        "global_samples": saved.get("global_samples", 0),
    }
