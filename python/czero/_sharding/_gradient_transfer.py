"""Gives gradients to the engine, which copies them or borrows their memory."""

from array import array
from collections.abc import Sequence
from ctypes import c_size_t, c_void_p

import torch

from czero._ffi import _c, _memory
from czero._ffi._c import lib
from czero._ffi._native import Native
from czero._registry import Weight

_N_OWN_USERS = 2  # Of a storage: its tensor, and its own Python object.


def _is_plain(gradient: torch.Tensor) -> bool:
    """Autograd may only mark a gradient as negated, and give one of zeros no memory."""
    is_dense = not gradient.is_sparse and gradient.is_contiguous()
    return is_dense and not gradient.is_neg() and gradient.data_ptr() != 0


def _owns_its_memory(gradient: torch.Tensor) -> bool:
    """Autograd may give two parameters views of one tensor, and a script's hook may keep one."""
    storage = gradient.untyped_storage()
    n_users = torch._C._storage_Use_Count(storage._cdata)
    return bool(n_users == _N_OWN_USERS and storage.nbytes() == gradient.nbytes)


class GradientTransfer:
    def __init__(self, native: Native) -> None:
        self._native = native
        self._is_borrowed: bool = native.info().borrows_gradients
        self._lent: dict[int, torch.Tensor] = {}  # By tensor. The engine works in these.
        # It may have borrowed these too, if an interrupt has cut their giving short.
        self._in_doubt: list[list[torch.Tensor]] = []

    def give(self, weights: Sequence[Weight], gradients: Sequence[torch.Tensor]) -> None:
        """The caller must not use the gradients again."""
        dtype = self._native.dtype
        tensors, dense = array("Q"), []
        for weight, gradient in zip(weights, gradients, strict=True):
            if gradient.is_sparse and not self._is_borrowed:
                self._add_rows(weight, gradient)
                continue
            is_fit = gradient.dtype is dtype and _is_plain(gradient)
            if self._is_borrowed:
                is_fit = is_fit and _owns_its_memory(gradient)
            tensors.append(weight.index)
            dense.append(gradient if is_fit else self._copy(gradient))
        if dense:
            self._give_dense(tensors, dense)

    def _copy(self, gradient: torch.Tensor) -> torch.Tensor:
        native = self._native
        copy = torch.empty(gradient.shape, dtype=native.dtype, device=native.device)
        return copy.copy_(gradient.detach().to_dense())

    def _give_dense(self, tensors: "array[int]", gradients: list[torch.Tensor]) -> None:
        addresses = array("Q", map(torch.Tensor.data_ptr, gradients))
        first_tensor, first_address = c_size_t.from_buffer(tensors), c_void_p.from_buffer(addresses)
        self._in_doubt.append(gradients)
        self._native.call(lib.cz_engine_give_gradients, first_tensor, first_address, len(tensors))
        if self._is_borrowed:
            given = zip(tensors, gradients, addresses, strict=True)
            self._lent.update((tensor, gradient) for tensor, gradient, kept in given if kept)
        self._in_doubt.pop()

    def _add_rows(self, weight: Weight, rows: torch.Tensor) -> None:
        native, place = self._native, _c.cz_gradient()
        native.call(lib.cz_engine_gradient, weight.index, place)
        if numel := weight.shape.numel():
            into = _memory.view(place.data, numel, native.dtype, native.device).view(weight.shape)
            (into if place.add else into.zero_()).add_(rows.detach())

    def take_back(self) -> None:
        """Frees what the engine has borrowed. Its step must have run."""
        self._lent.clear()
        self._in_doubt.clear()
