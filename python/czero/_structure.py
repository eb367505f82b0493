"""Tells quickly that a model still has the same modules and parameters."""

from itertools import chain
from operator import is_

from torch import nn


class ModelStructure:
    def __init__(self, model: nn.Module) -> None:
        self._modules = list(model.modules())
        self._members = self._list_members()

    def _list_members(self) -> list[object]:
        parameters = [module._parameters.values() for module in self._modules]
        children = [module._modules.values() for module in self._modules]
        return list(chain(*parameters, *children))

    def is_current(self) -> bool:
        members = self._list_members()
        return len(members) == len(self._members) and all(map(is_, members, self._members))
