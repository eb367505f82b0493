"""ZeRO in C, under PyTorch. Names load on first use, so reading checkpoints needs no PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from czero._compat import _modules

if TYPE_CHECKING:
    from czero import errors as errors
    from czero import utils as utils
    from czero import zero as zero
    from czero._initialize import add_config_arguments as add_config_arguments
    from czero._initialize import initialize as initialize
    from czero.distributed import init_distributed as init_distributed
    from czero.engine import DeepSpeedEngine as DeepSpeedEngine
    from czero.engine import Engine as Engine
    from czero.errors import Error as Error
    from czero.reader import Checkpoint as Checkpoint
    from czero.reader import TensorInfo as TensorInfo
    from czero.utils.zero_to_fp32 import (
        convert_zero_checkpoint_to_fp32_state_dict as convert_zero_checkpoint_to_fp32_state_dict,
    )
    from czero.utils.zero_to_fp32 import (
        get_fp32_state_dict_from_zero_checkpoint as get_fp32_state_dict_from_zero_checkpoint,
    )
    from czero.utils.zero_to_fp32 import (
        load_state_dict_from_zero_checkpoint as load_state_dict_from_zero_checkpoint,
    )

# Each name, and the module that defines it.
_NAMES = {
    "initialize": "_initialize",
    "add_config_arguments": "_initialize",
    "init_distributed": "distributed",
    "Engine": "engine",
    "DeepSpeedEngine": "engine",
    "Error": "errors",
    "Checkpoint": "reader",
    "TensorInfo": "reader",
    "convert_zero_checkpoint_to_fp32_state_dict": "utils.zero_to_fp32",
    "get_fp32_state_dict_from_zero_checkpoint": "utils.zero_to_fp32",
    "load_state_dict_from_zero_checkpoint": "utils.zero_to_fp32",
}
# Modules that `import czero` is enough to reach.
_MODULES = (
    "data",
    "hf",
    "zero",
    "errors",
    "utils",
)

__all__ = list(_NAMES)

_modules.install_finder()


def __getattr__(name: str) -> Any:  # noqa: ANN401
    if name in _NAMES:
        return getattr(import_module(f"czero.{_NAMES[name]}"), name)
    if name in _MODULES:
        return import_module(f"czero.{name}")
    if name == "__version__":
        return import_module("czero._ffi._c").lib.cz_version().decode()
    return _modules.find_attribute(__name__, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_NAMES, *_MODULES, *_modules.listed_names(__name__)})
