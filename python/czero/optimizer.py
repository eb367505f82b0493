"""The optimizer and the scheduler that initialize returns. The engine does their work."""

# mypy: disable-error-code="misc"
# ruff: noqa: ANN401

import re
from collections.abc import Iterable
from ctypes import c_void_p
from typing import Any, NoReturn

import torch

from czero._config import Config
from czero._ffi import _c
from czero._ffi._c import lib
from czero._ffi._native import Native
from czero.errors import ArgumentError, ConfigError, UnsupportedError

Group = dict[str, Any]

_DEFAULT_RATE = 1e-3
# These schedules give rates of their own, where the others scale each group's.
_ABSOLUTE_SCHEDULES = ("warmuplr", "warmupdecaylr", "onecycle", "lrrangetest")
# DeepSpeed's own Adams, whose settings are all that is needed of them.
_OTHER_ADAMS = ("FusedAdam", "DeepSpeedCPUAdam")
# Other packages' AdamWs, as a pattern of their names.
_OTHER_ADAMWS = {"bitsandbytes": r"(Paged)?AdamW(8bit|32bit)?", "torchao": "AdamW8bit"}


def _refuse_step(*_: object, **__: object) -> NoReturn:
    raise ArgumentError("the engine has the gradients; call engine.step(), not optimizer.step()")


def make_groups(parameters: Iterable[Any]) -> list[Group]:
    """From parameters, named parameters or groups. PyTorch checks them."""
    listed = parameters if isinstance(parameters, torch.Tensor) else list(parameters)
    if isinstance(listed, list) and not listed:
        raise ArgumentError("model_parameters is empty; give it the parameters that may train")
    if isinstance(listed, list):
        listed = [dict(entry) if isinstance(entry, dict) else entry for entry in listed]
    groups: list[Group] = torch.optim.Optimizer(listed, {}).param_groups
    return groups


def _is_other_adamw(client: torch.optim.Optimizer) -> bool:
    names = _OTHER_ADAMWS.get(type(client).__module__.partition(".")[0])
    return names is not None and re.fullmatch(names, type(client).__name__) is not None


def _is_8bit_adamw(client: torch.optim.Optimizer) -> bool:
    n_bits = getattr(getattr(client, "args", None), "optim_bits", None)  # As in bitsandbytes.
    return _is_other_adamw(client) and (n_bits == 8 or type(client).__name__.endswith("8bit"))


def _decouples_decay(client: torch.optim.Optimizer, group: Group) -> bool:
    if type(client).__name__ in _OTHER_ADAMS:
        return bool(getattr(client, "adam_w_mode", True))
    is_adamw = isinstance(client, torch.optim.AdamW) or _is_other_adamw(client)
    return is_adamw or group.get("decoupled_weight_decay", False)


def check_client(client: Any) -> None:
    kind = type(client)
    steps = (torch.optim.Adam.step, torch.optim.AdamW.step)
    is_adam = isinstance(client, torch.optim.Adam | torch.optim.AdamW) and kind.step in steps
    if not is_adam and kind.__name__ not in _OTHER_ADAMS and not _is_other_adamw(client):
        raise UnsupportedError(
            f"the optimizer is {kind.__name__}, but czero trains with Adam; use torch.optim.AdamW"
        )
    for option in ("amsgrad", "maximize"):
        if any(group.get(option) for group in client.param_groups):
            raise UnsupportedError(f"czero's Adam has no {option}; switch it off")
    if any(client.state.values()):
        raise ArgumentError(
            "the optimizer already has moments, which would be lost; give initialize a new one, "
            "and resume with engine.load_checkpoint()"
        )


def fill_config(config: Config, client: torch.optim.Optimizer) -> None:
    """The user's optimizer decides. Its hyperparameters go to the engine before each step."""
    groups = client.param_groups
    first = groups[0]
    values = {key: float(first[key]) for key in ("eps", "weight_decay")}
    values["lr"] = max(float(group.get("initial_lr", group["lr"])) for group in groups)
    for key, value in {**values, "betas": list(map(float, first["betas"]))}.items():
        if config.get(f"optimizer.params.{key}") is None:
            config.fill(f"optimizer.params.{key}", value, "the optimizer")
    config.fill("optimizer.params.bias_correction", first.get("bias_correction", True), "Adam")
    if _is_8bit_adamw(client):
        config.fill("czero.optimizer_state", "8bit", "the optimizer")

    modes = {_decouples_decay(client, group) for group in groups if group["weight_decay"]}
    if len(modes) > 1:
        raise UnsupportedError("decoupled_weight_decay differs between groups; choose one")
    decouples = next(iter(modes), _decouples_decay(client, first))
    kind = config.get("optimizer.type")
    if kind is None or (modes and not decouples):
        config.fill("optimizer.type", "AdamW" if decouples else "Adam", "the optimizer")
    if kind is None or (modes and (kind.lower() == "adam" or not decouples)):
        config.fill("optimizer.params.adam_w_mode", decouples, "the optimizer")


def declare_groups(params: c_void_p, groups: list[Group], config: Config) -> None:
    schedule = config.get("scheduler.type")
    base = config.get("optimizer.params.lr") or _DEFAULT_RATE
    is_relative = schedule is not None and schedule.lower() not in _ABSOLUTE_SCHEDULES
    for group in groups:
        factor = float(group.get("lr", base)) / base if is_relative else 1
        _c.call(lib.cz_params_add_group, params, _c.cz_group(rate_factor=factor))


class ParameterOffload(torch.nn.Module):
    """DeepSpeed's hooks of stage 3, which TRL takes off while it generates, and then puts back.

    czero's hooks leave alone what GatheredParameters holds, so it has none to take off.
    """

    def __init__(self) -> None:
        super().__init__()
        self.forward_hooks: list[object] = []
        self.backward_hooks: list[object] = []

    @property
    def module(self) -> "ParameterOffload":
        """That of the hooks, whose parameters the caller resets. This one has none."""
        return self

    def ds_external_parameters(self) -> tuple[()]:
        return ()

    def _register_deepspeed_module(self, module: torch.nn.Module) -> None:
        if module is not self:
            raise UnsupportedError("czero hooks a model in initialize; give the module to that")


class Optimizer(torch.optim.Optimizer):
    """Its param_groups, which are those of the user's optimizer, say how the next step goes."""

    def __init__(
        self, native: Native, groups: list[Group], client: torch.optim.Optimizer | None
    ) -> None:
        self._native = native
        self._sizes: list[int] | None = None
        settings = native.config["optimizer"]["params"]
        defaults = {key: settings[key] for key in ("lr", "eps", "weight_decay")}
        super().__init__(groups, {**defaults, "betas": tuple(settings["betas"])})
        self._sizes = [len(group["params"]) for group in groups]
        self.optimizer = client or self
        self.overflow = False
        self.parameter_offload = ParameterOffload()
        self._guard = client.register_step_pre_hook(_refuse_step) if client else None
        if client:
            self.param_groups = client.param_groups

    @property
    def loss_scale(self) -> float:
        return float(self._native.info().loss_scale)

    cur_scale = loss_scale

    def step(self, closure: object = None) -> NoReturn:
        _refuse_step()

    def add_param_group(self, param_group: Group) -> None:
        if self._sizes is not None:
            self._refuse_regrouping()
        super().add_param_group(param_group)

    def _refuse_regrouping(self) -> NoReturn:
        raise UnsupportedError(
            "the optimizer's groups cannot change after initialize; give it every parameter that "
            "may ever train, and switch them with requires_grad"
        )

    def state_dict(self) -> NoReturn:
        raise UnsupportedError("the engine has the moments; save them with save_checkpoint()")

    def load_state_dict(self, state_dict: object) -> NoReturn:
        raise UnsupportedError("the engine has the moments; load them with load_checkpoint()")

    def group_settings(self) -> list[Group]:
        skipped = ("params", "param_names")
        return [{k: v for k, v in group.items() if k not in skipped} for group in self.param_groups]

    def send_hyperparameters(self) -> None:
        self.param_groups = self.optimizer.param_groups  # load_state_dict() replaces the list.
        if [len(group["params"]) for group in self.param_groups] != self._sizes:
            self._refuse_regrouping()
        for index, group in enumerate(self.param_groups):
            beta1, beta2 = map(float, group["betas"])
            hyperparameters = _c.cz_update_numbers(
                learning_rate=float(group["lr"]),
                weight_decay=float(group["weight_decay"]),
                beta1=beta1,
                beta2=beta2,
                eps=float(group["eps"]),
            )
            _c.call(lib.cz_engine_set_numbers, self._native.engine, index, hyperparameters)
        for optimizer in (self, self.optimizer):
            optimizer._opt_called = True  # PyTorch's schedulers look for it.

    def detach(self) -> None:
        if self._guard:
            self._guard.remove()


class ConfigScheduler:
    """The config's schedule. It moves with the engine's steps, and is saved with its state."""

    def __init__(self, native: Native, optimizer: Optimizer) -> None:
        self._native = native
        self.optimizer = optimizer
        self.step()

    def step(self, last_batch_iteration: int | None = None) -> None:
        """Puts the next step's rates into the groups, so calling it again changes nothing."""
        if last_batch_iteration is not None:
            raise ConfigError("the config's schedule cannot jump; resume with load_checkpoint()")
        schedule = self._native.config["scheduler"]
        hyperparameters = _c.cz_update_numbers()
        for index, group in enumerate(self.optimizer.param_groups):
            _c.call(lib.cz_engine_set_numbers, self._native.engine, index, None)
            _c.call(lib.cz_engine_get_numbers, self._native.engine, index, hyperparameters)
            group["lr"] = hyperparameters.learning_rate
            if schedule["params"].get("cycle_momentum"):
                group["betas"] = (hyperparameters.beta1, hyperparameters.beta2)

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    get_lr = get_last_lr

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.step()
