"""Stage 3: gathers each unit when it is needed, and releases it afterwards."""

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from czero._ffi._c import CZ_PHASE_FORWARD, lib
from czero._ffi._native import Native
from czero._hooks import EagerHook, Hook
from czero._registry import ParameterRegistry, Unit, Weight
from czero._sharding import _guards, _views
from czero._sharding._allocator import Allocator
from czero._sharding._parameter import Link, link_of, point, unguarded
from czero._sharding._progress_thread import ProgressThread
from czero._sharding._weights import Weights
from czero.errors import ArgumentError


def _containers(registry: ParameterRegistry) -> list[nn.Module]:
    """The modules that have parameters of several units."""
    units = {id(weight.parameter): weight.unit for weight in registry.weights}
    return [
        module
        for module in registry.model.modules()
        if len({units[id(p)] for p in module.parameters() if id(p) in units}) > 1
    ]


class ShardedWeights(Weights):
    """A unit stays gathered until another is needed while nothing uses it."""

    parameter_class = _guards.ShardedParameter

    def __init__(self, native: Native, registry: ParameterRegistry, allocator: Allocator) -> None:
        super().__init__(native, registry, allocator)
        self._progress = ProgressThread(native, self.phases)
        weakref.finalize(self, self._progress.stop).atexit = False
        self._gathered: set[int] = set()
        # The reasons why a unit must stay:
        self._users: Counter[int] = Counter()  # Operations and modules that are running.
        self._user_gathers: Counter[int] = Counter()  # GatheredParameters.
        self._in_backward: set[int] = set()  # The operation that autograd has reached.
        self._in_graphs: set[int] = set()  # Nodes of a second derivative, which have no hooks.
        self._copies: weakref.WeakValueDictionary[tuple[int, int], torch.Tensor]
        self._copies = weakref.WeakValueDictionary()
        self._copy_versions: list[tuple[Weight, torch.Tensor]] = []  # Of writes into those copies.

        self._hooks = []
        for unit in registry.units:
            enter, leave = EagerHook(self._enter, unit.index), EagerHook(self._leave)
            for module in unit.modules:
                self._hooks.append(module.register_forward_pre_hook(enter))
                self._hooks.append(module.register_forward_hook(leave, always_call=True))
        for module in _containers(registry) if native.comm.world_size > 1 else ():
            begin, end = EagerHook(self._begin_forward), EagerHook(self._end_forward)
            self._hooks.append(module.register_forward_pre_hook(begin))
            self._hooks.append(module.register_forward_hook(end, always_call=True))
        self._running: list[tuple[nn.Module, int]] = []  # With their units.
        for module in registry.model.modules():
            if module._parameters:
                self._hooks.append(module._register_state_dict_hook(Hook(self._fill_state_dict)))

    def bind(self, units: Iterable[Unit]) -> None:
        units = list(units)
        for unit in units:
            self.allocator.forget(unit.index)
        super().bind(units)

    def guard(self, view: torch.Tensor, link: Link) -> torch.Tensor:
        if type(view) is torch.Tensor:
            view.__class__ = _guards.View
            view._czero = link
        return super().guard(view, link)

    def move_views(self, link: Link, values: torch.Tensor) -> None:
        if link.views():
            with self.using(link), unguarded():
                _views.move_tracked(link)

    def _gather(self, unit: int) -> None:
        if unit in self._gathered:
            return
        self.release_idle()
        self._request(lib.cz_engine_acquire, unit)
        self._gathered.add(unit)
        following = unit + (-1 if self._in_backward else 1)
        if self.native.device.type == "cuda" and 0 <= following < len(self.registry.units):
            self._request(lib.cz_engine_prefetch, following)

    def _request(self, function: Callable[..., int], unit: int) -> None:
        with self._progress.gathering():
            self.native.call(function, unit)

    def _synchronize_writes(self, weights: Iterable[Weight]) -> None:
        """A late rank must gather the old shards for its own write, and the new ones after it."""
        if written := self._take_written(weights):
            self.phases.suspend()
            with self.native.stopping_on_failure():
                self._progress.barrier_after_write(written[0].name)
                self._keep_writes(written)
                self._progress.barrier_after_write(written[0].name)

    def release_idle(self) -> None:
        for unit in sorted(self._gathered - self._in_backward - self._in_graphs):
            if not self._users[unit] and not self._user_gathers[unit]:
                self._keep_writes(self._take_written(self.registry.units[unit].weights))
                self._gathered.remove(unit)
                self.native.call(lib.cz_engine_release, unit)

    def forget_backward(self) -> None:
        self._in_backward, self._in_graphs = set(), set()

    def _unit_of(self, link: Link) -> int:
        if link_of(link.weight.parameter) is not link:
            raise ArgumentError(
                f'"{link.weight.name}" has moved since this view of it or this graph was made; '
                "change requires_grad before the forward pass, and take the view again"
            )
        return link.weight.unit

    @contextlib.contextmanager
    def using(self, link: Link) -> Iterator[None]:
        unit = self._unit_of(link)
        self._gather(unit)
        self._users[unit] += 1
        try:
            yield
        finally:
            self._users[unit] -= 1
        if not self._user_gathers[unit]:
            self._synchronize_writes([link.weight])

    def hold_for_backward(self, links: Sequence[Link]) -> None:
        """Until the next call. Autograd runs all nodes of one operation before the next one's."""
        self._in_backward = {self._unit_of(link) for link in links}
        if torch.is_grad_enabled():
            self._in_graphs |= self._in_backward
        for unit in sorted(self._in_backward):
            self._gather(unit)

    def _begin_forward(self, module: nn.Module, *_: object) -> None:
        self.phases.enter(CZ_PHASE_FORWARD, module)

    def _end_forward(self, module: nn.Module, *_: object) -> None:
        self.phases.leave(module)

    # A module's own unit stays for all of its forward pass, for kernels that take bare pointers.
    def _enter(self, unit: int, module: nn.Module, *_: object) -> None:
        self._gather(unit)
        self._users[unit] += 1
        self._running.append((module, unit))

    def _leave(self, module: nn.Module, *_: object) -> None:
        if self._running and self._running[-1][0] is module:  # Or a hook failed before _enter().
            self._users[self._running.pop()[1]] -= 1

    @contextlib.contextmanager
    def gathered(self, weights: Sequence[Weight]) -> Iterator[None]:
        units = Counter({weight.unit for weight in weights})
        self._user_gathers += units
        try:
            for unit in sorted(units):
                self._gather(unit)
            yield
        finally:
            self._user_gathers -= units
        self._synchronize_writes(weights)
        self.release_idle()

    def is_held(self, link: Link) -> bool:
        return bool(self._user_gathers[link.weight.unit] or self._users[link.weight.unit])

    def running_modules(self, link: Link) -> set[nn.Module]:
        return {module for module, unit in self._running if unit == link.weight.unit}

    def is_idle(self) -> bool:
        return not self._user_gathers and not self._running

    def settle(self) -> None:
        while self._running:  # KeyboardInterrupt skips a module's hooks.
            self._leave(self._running[-1][0])
        self.phases.leave_all()
        self.forget_backward()
        self.release_idle()
        self._refuse_lost_writes()

    def _refuse_lost_writes(self) -> None:
        """A copy that was changed and then loaded has had its effect."""
        versions, self._copy_versions = self._copy_versions, []
        for weight, counter in versions:
            if counter._version and weight.index not in self._written:
                raise ArgumentError(
                    f'the state dict\'s "{weight.name}" was changed in place, but in stage 3 that '
                    "is a copy; to change the model, call load_state_dict() with it, and "
                    "otherwise clone() it first"
                )

    def _copy(self, link: Link) -> torch.Tensor:
        with self.using(link), torch.inference_mode(False):
            copy = link.data.to("cpu", copy=True)
            counter = copy.detach()
            counter.data = copy.new_empty(0)  # It keeps the counter, and not the memory.
        self._copy_versions.append((link.weight, counter))
        return copy

    def check_idle(self, action: str) -> None:
        if self._user_gathers:
            raise ArgumentError(f"cannot {action} inside GatheredParameters; leave it first")

    def await_values(self) -> None:
        pass

    def _fill_state_dict(
        self, module: nn.Module, state: dict[str, Any], prefix: str, _metadata: object
    ) -> None:
        """Copies in RAM. Inside GatheredParameters, only of what that has gathered."""
        for name, parameter in module._parameters.items():
            link, key = link_of(parameter), prefix + name
            if link is None or key not in state or state[key] is parameter:
                continue
            if self._user_gathers[link.weight.unit] or not self._user_gathers:
                tie = (id(state), link.weight.index)
                copy = self._copies.get(tie)
                if copy is None or not any(copy is value for value in state.values()):
                    copy = self._copies[tie] = self._copy(link)
                state[key] = copy
            else:
                state[key] = parameter.data
                state[key].__class__ = _guards.Absent

    def unbind(self, keep_values: bool) -> None:
        """Without their values, the parameters stay guarded, and any use of one is an error."""
        for hook in self._hooks if keep_values else ():
            hook.remove()
        for unit in self.registry.units if keep_values else ():
            with self._acquired(unit), unguarded():
                for weight in unit.weights:
                    point(weight.parameter, weight.parameter._czero.data.clone())
                    self._unbind(weight)
        self._gathered.clear()
        self._progress.linger()
