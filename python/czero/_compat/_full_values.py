"""Reading and writing a parameter's master, moments and gradient, wherever they lie.

All ranks call each function alike, the local ones too. The getters return copies in fp32, or None
for what does not exist. A gradient is the mean over the ranks, without the loss scale.
"""

import math

import torch

from czero._ffi import _c, _tables
from czero._sharding._parameter import Link, link_of
from czero.engine import Engine
from czero.errors import ArgumentError

_MOMENTS = {"exp_avg": _c.CZ_ROLE_EXP_AVG, "exp_avg_sq": _c.CZ_ROLE_EXP_AVG_SQ}


def _engine(link: Link) -> Engine:
    engine: Engine = link.owner.close.__self__  # type: ignore[attr-defined]
    return engine


def _link_to_write(param: torch.Tensor, value: torch.Tensor, shape: tuple[int, ...]) -> Link:
    link = link_of(param)
    if link is None:
        raise ArgumentError("no engine has this parameter; call initialize first")
    if value.numel() != math.prod(shape):
        raise ArgumentError(
            f'the value for "{link.weight.name}" has the shape {tuple(value.shape)}; give one of '
            f"{tuple(shape)}"
        )
    return link


def _read(param: torch.Tensor, role: int) -> torch.Tensor | None:
    link = link_of(param)
    if link is None:
        return None
    engine = _engine(link)
    engine.end_pass()
    with link.owner.native.table() as table:
        entry = _tables.find(table, link.weight.name, role)
        values = _tables.read(_tables.entry_item(table, entry, torch.float32)) if entry else None
    engine.end_pass()
    return None if values is None else values.to(engine.device)


def safe_get_full_fp32_param(param: torch.Tensor) -> torch.Tensor | None:
    return _read(param, _c.CZ_ROLE_WEIGHT)


def _role_of(key: str) -> int:
    if key not in _MOMENTS:
        raise ArgumentError(f'Adam has no "{key}"; name "exp_avg" or "exp_avg_sq"')
    return _MOMENTS[key]


def safe_get_full_optimizer_state(param: torch.Tensor, optim_state_key: str) -> torch.Tensor | None:
    return _read(param, _role_of(optim_state_key))


def safe_set_full_fp32_param(param: torch.Tensor, value: torch.Tensor) -> None:
    """Between updates. The weight follows at once."""
    link = _link_to_write(param, value, param.shape)
    _engine(link).load_exact_parameters({param: value.float().reshape(param.shape)})


def safe_set_full_optimizer_state(
    param: torch.Tensor, value: torch.Tensor, optim_state_key: str
) -> None:
    """Between updates. The count of updates, which Adam's bias correction goes by, stays."""
    link = _link_to_write(param, value, param.shape)
    role = _role_of(optim_state_key)
    master = _read(param, _c.CZ_ROLE_WEIGHT)  # The engine takes a moment only with its weight.
    if master is None or link.weight.frozen:
        raise ArgumentError(
            f'"{link.weight.name}" is frozen, so it has no moments; set those of a parameter '
            "that trains"
        )
    moment = _tables.tensor_item(value.float().reshape(param.shape))
    _engine(link)._load_values({param: master}, {(link.weight.name, role): moment})


def _gradient_parts(link: Link) -> tuple[torch.Tensor, list[int]] | None:
    """This rank's part, and the sizes of all, which lie end to end in the order of the ranks."""
    if link.weight.parameter.grad is None:
        return None
    part = link.owner.gradient.shards_of(link.weight).own_part(link.weight)
    sizes: list[int] = link.owner.native.comm.all_gather_object(part.numel())
    return (part, sizes) if any(sizes) else None


def _join(link: Link, own: torch.Tensor, sizes: list[int]) -> torch.Tensor:
    native = link.owner.native
    whole = torch.empty(sum(sizes), dtype=torch.float32, device=native.device)
    parts = whole.split(sizes)
    parts[native.comm.rank].copy_(own)
    for rank, part in enumerate(parts):
        if part.numel() > 0:
            native.comm.broadcast([part], rank)
    return whole


def safe_get_full_grad(param: torch.Tensor) -> torch.Tensor | None:
    """Between backward() and the update."""
    link = link_of(param)
    if link is None:
        return param.grad
    parts = _gradient_parts(link)
    if parts is None:
        return None
    return _join(link, *parts).view(param.shape).div_(link.owner.native.info().loss_scale)


def safe_set_full_grad(param: torch.Tensor, value: torch.Tensor) -> None:
    """Between backward() and the update."""
    link = _link_to_write(param, value, param.shape)
    parts = _gradient_parts(link)
    if parts is None:
        raise ArgumentError(
            f'"{link.weight.name}" has no gradient to replace; set it between backward() and '
            "step(), and only for a parameter that the loss depends on"
        )
    own, sizes = parts
    native = link.owner.native
    values = value.detach().reshape(-1).split(sizes)[native.comm.rank]
    own.copy_(values.float() * native.info().loss_scale)


# A rank's local values are those of DeepSpeed's layout: an even share of each flattened tensor,
# padded with zeros. The engine's own shards are shares of whole units.


def _local_numel(param: torch.Tensor) -> int:
    link = link_of(param)
    return math.ceil(int(param.numel()) / (link.owner.native.comm.world_size if link else 1))


def _to_local(param: torch.Tensor, whole: torch.Tensor | None) -> torch.Tensor | None:
    link = link_of(param)
    if link is None or whole is None:
        return None
    numel = _local_numel(param)
    share = whole.reshape(-1)[link.owner.native.comm.rank * numel :][:numel]
    return torch.nn.functional.pad(share, (0, numel - share.numel()))


def _from_local(param: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    numel = _local_numel(param)
    link = _link_to_write(param, value, (numel,))
    sizes = [numel] * link.owner.native.comm.world_size
    return _join(link, value.detach().reshape(-1), sizes)[: param.numel()]


def safe_get_local_fp32_param(param: torch.Tensor) -> torch.Tensor | None:
    return _to_local(param, safe_get_full_fp32_param(param))


def safe_get_local_optimizer_state(
    param: torch.Tensor, optim_state_key: str
) -> torch.Tensor | None:
    return _to_local(param, safe_get_full_optimizer_state(param, optim_state_key))


def safe_get_local_grad(param: torch.Tensor) -> torch.Tensor | None:
    return _to_local(param, safe_get_full_grad(param))


def safe_set_local_fp32_param(param: torch.Tensor, value: torch.Tensor) -> None:
    safe_set_full_fp32_param(param, _from_local(param, value))


def safe_set_local_optimizer_state(
    param: torch.Tensor, value: torch.Tensor, optim_state_key: str
) -> None:
    safe_set_full_optimizer_state(param, _from_local(param, value), optim_state_key)


def safe_set_local_grad(param: torch.Tensor, value: torch.Tensor) -> None:
    safe_set_full_grad(param, _from_local(param, value))
