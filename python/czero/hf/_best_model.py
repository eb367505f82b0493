"""Loading the best model from a folder that has only weights, as with save_only_model."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import transformers
from torch import nn

from czero.engine import Engine
from czero.errors import FormatError
from czero.hf._full_precision import Values, is_16_bit
from czero.zero import GatheredParameters


@contextlib.contextmanager
def _noting_loads(model: nn.Module) -> Iterator[Values]:
    """Collects what load_state_dict() gives each parameter in the block, before any rounding."""
    values: Values = {}

    def note(module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
        for name, parameter in module._parameters.items():
            if parameter is not None and prefix + name in state:
                values[parameter] = state[prefix + name]

    with contextlib.ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(module.register_load_state_dict_pre_hook(note))
        yield values


def _load_adapter(model: Any, folder: Path) -> None:  # noqa: ANN401
    """PEFT's load_adapter() would also replace 16-bit parameters, which the engine holds."""
    import peft

    name = model.active_adapters[0]
    place = folder if name == "default" else folder / name
    peft.set_peft_model_state_dict(model, peft.load_peft_weights(str(place), "cpu"), name)


def _first_missing(model: nn.Module, values: Values) -> str | None:
    named = model.named_parameters()
    return next((name for name, p in named if p.requires_grad and p not in values), None)


def load_weights(engine: Engine, folder: Path, load_by_name: Callable[[], None]) -> None:
    """Collective. `load_by_name` is the Trainer's way, which passes over what it does not find."""
    model = engine.module
    with GatheredParameters(model.parameters()), _noting_loads(model) as values:
        if hasattr(model, "peft_type"):
            _load_adapter(model, folder)
        else:
            load_by_name()
        if _first_missing(model, values) and isinstance(model, transformers.PreTrainedModel):
            # transformers saves some models under other names, which only this undoes.
            best, report = type(model).from_pretrained(folder, output_loading_info=True)
            state = best.state_dict()
            found = {name: state[name] for name in state if name not in report["missing_keys"]}
            model.load_state_dict(found, strict=False)
    if name := _first_missing(model, values):
        raise FormatError(
            f'{folder} has no tensor called "{name}", so the model would be partly the best and '
            "partly the last; train without save_only_model"
        )
    if is_16_bit(engine):
        engine.load_exact_parameters(values)
