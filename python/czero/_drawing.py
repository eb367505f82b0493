"""Values for the parts of a model on the meta device that its files cannot have."""

# ruff: noqa: ANN401

import contextlib
import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from czero._sharding._parameter import point
from czero.errors import UnsupportedError

_LORA_PARTS = ("lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B")


def _materialize(parameters: Iterable[nn.Parameter]) -> None:
    for parameter in parameters:
        point(parameter, torch.zeros_like(parameter, device="cpu"))


def _draw_lora(layer: Any, adapter: str, config: Any, parts: list[Any]) -> None:
    method = config.init_lora_weights
    is_tied = getattr(config, "ensure_weight_tying", False) and adapter in layer.lora_embedding_A
    if method not in (True, False, "gaussian") or adapter in layer.lora_variant or is_tied:
        raise UnsupportedError(
            f'the adapter "{adapter}" is on the meta device, where czero draws only plain, untied '
            'LoRA with init_lora_weights of True, False or "gaussian"; load the model with '
            "from_pretrained(), which under `czero run` and stage 3 needs as little memory"
        )
    for part in parts:
        if isinstance(part, nn.Module):
            _materialize(part.parameters())
            part.reset_parameters()
        else:
            _materialize([part])
            nn.init.normal_(part)
    layer.reset_lora_parameters(adapter, method)


def draw_adapters(model: nn.Module, lacking: set[nn.Parameter]) -> set[nn.Parameter]:
    """Initializes the LoRA layers whose parameters are all `lacking`, and returns those."""
    if not lacking:
        return set()
    configs = {
        adapter: config
        for module in model.modules()
        for adapter, config in getattr(module, "peft_config", {}).items()
        if config.peft_type == "LORA"
    }
    drawn: set[nn.Parameter] = set()
    for layer in (m for m in model.modules() if hasattr(type(m), "reset_lora_parameters")):
        for adapter, config in configs.items():
            holders = (getattr(layer, name) for name in _LORA_PARTS)
            parts = [holder[adapter] for holder in holders if adapter in holder]
            own = {p for x in parts for p in (x.parameters() if isinstance(x, nn.Module) else [x])}
            if own and own <= lacking:
                _draw_lora(layer, adapter, config, parts)
                drawn |= own
    return drawn


def draw_head(pretrained: Any, module: nn.Module, name: str) -> torch.Tensor | None:
    """For a parameter of a layer on top of the base model, as from_pretrained() draws it."""
    if getattr(module, name) in set(pretrained.base_model.parameters()) or module._modules:
        return None
    fresh = copy.deepcopy(module).to_empty(device="cpu")
    values: torch.Tensor = getattr(fresh, name).detach().fill_(torch.nan)
    with torch.no_grad():
        pretrained._init_weights(fresh)
    return None if values.isnan().any() else values


def token_tables(model: nn.Module) -> set[torch.Tensor]:
    """The parameters that have a row for each token."""
    tables: set[torch.Tensor] = set()
    for getter in ("get_input_embeddings", "get_output_embeddings"):
        with contextlib.suppress(AttributeError, NotImplementedError):
            tables.update(getattr(model, getter)().parameters())
    return tables


def draw_rows(pretrained: Any, module: nn.Module, name: str, n_rows: int) -> torch.Tensor:
    """For added tokens, as resize_token_embeddings(mean_resizing=False) draws them.

    Its other method fails on the meta device.
    """
    width = module.weight.shape[1]
    if isinstance(module, nn.Embedding):
        fresh: nn.Module = nn.Embedding(n_rows, width, device="cpu")
    else:
        fresh = nn.Linear(width, n_rows, device="cpu")
    with torch.no_grad():
        pretrained._init_weights(fresh)
    rows: torch.Tensor = getattr(fresh, name).detach()
    return rows
