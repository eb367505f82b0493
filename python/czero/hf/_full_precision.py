"""The model as the plain Trainer would have it: whole, and not rounded to the run's 16 bits."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from czero.engine import Engine

Values = dict[torch.Tensor, torch.Tensor]


def is_16_bit(engine: Engine) -> bool:
    return engine.bfloat16_enabled() or engine.fp16_enabled()


def state_dict(model: nn.Module, values: Values) -> dict[str, torch.Tensor]:
    """The parameters that `values` has, and the tensors that are not the engine's."""
    state = model.state_dict(keep_vars=True)
    return {
        name: values.get(tensor, tensor)
        for name, tensor in state.items()
        if isinstance(tensor, torch.Tensor) and (tensor in values or not hasattr(tensor, "_czero"))
    }


@contextlib.contextmanager
def in_state_dicts(model: nn.Module, values: Values) -> Iterator[None]:
    """In the block, the state dict of the model, or of any part of it, has these values."""

    def replace(module: nn.Module, state: dict[str, Any], prefix: str, _metadata: object) -> None:
        for name, parameter in module._parameters.items():
            if parameter in values and prefix + name in state:
                state[prefix + name] = values[parameter]

    with contextlib.ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(module._register_state_dict_hook(replace))
        yield


def correct_config(folder: Path, model: nn.Module, values: Values) -> None:
    """save_pretrained notes the live model's type, to which from_pretrained would round."""
    file = folder / "config.json"
    first = next((p for p in model.parameters() if p.is_floating_point()), None)
    if first is None or first not in values or not file.exists():
        return
    live, exact = (str(tensor.dtype).removeprefix("torch.") for tensor in (first, values[first]))

    def correct(config: dict[str, Any]) -> dict[str, Any]:
        return {**config, "dtype": exact} if config.get("dtype") == live else config

    if live != exact:
        config = json.loads(file.read_text(encoding="utf-8"), object_hook=correct)
        file.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def destroy_keeping_weights(engine: Engine) -> None:
    """Collective."""
    parameters = engine.module.parameters() if is_16_bit(engine) else ()
    values = engine.exact_parameters(parameters, on_all_ranks=True) or {}
    engine.destroy(keep_weights=True)
    for parameter, exact in values.items():
        parameter.data = exact.to(parameter.device)
