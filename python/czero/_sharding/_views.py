"""What else shares a parameter's memory, and what assigning to .data does to that.

PyTorch moves the parameter; ours must stay, so its views move instead.
"""

import sys

import torch

from czero._sharding._parameter import Link, set_data
from czero.errors import UnsupportedError

# The parameter, its link, and the storage's own Python object.
_N_OWN_USERS = 3


def count(link: Link) -> int:
    """Of a parameter that has a storage of its own, whose users PyTorch counts."""
    storage = link.data.untyped_storage()  # Older releases count it only while Python holds it.
    return int(torch._C._storage_Use_Count(storage._cdata)) - _N_OWN_USERS


def _count_storage_references(tensor: torch.Tensor) -> int:
    return sys.getrefcount(tensor.untyped_storage())


_N_OWN_REFERENCES = _count_storage_references(torch.empty(0, device="cpu"))


def is_storage_kept(link: Link) -> bool:
    """Whether the script holds the storage's Python object, which is one user however often."""
    return _count_storage_references(link.data) > _N_OWN_REFERENCES


def is_held_natively(link: Link) -> bool:
    """Whether C++ holds the parameter itself, as a graph or TorchScript does. Call it unguarded.

    The node that accumulates its gradient does not count: it reads no values.
    """
    parameter = link.weight.parameter
    n_holders = parameter._use_count() - 1  # Python is one.
    if n_holders != 1 or not parameter.requires_grad:
        return bool(n_holders)
    with torch.inference_mode(False):
        _edge = torch.autograd.graph.get_gradient_edge(parameter)  # Now that node is one of them.
    return bool(parameter._use_count() > 2)


def move_tracked(link: Link) -> None:
    """Moves the views that the link knows to a copy of the values. Call it unguarded."""
    old = link.data.clone()
    begin = link.data.storage_offset() * old.itemsize
    for view in link.views():
        offset = view.storage_offset() - begin // view.itemsize
        moved = old.new_empty(0, dtype=view.dtype)
        moved.set_(old.untyped_storage(), offset, view.shape, view.stride())
        view.__class__ = torch.Tensor
        view.__dict__.pop("_czero", None)
        set_data(view, moved)
    link.forget_views()


def move_by_storage(link: Link, values: torch.Tensor) -> None:
    """For a parameter that has a storage of its own."""
    storage = link.data.untyped_storage()
    n_views = count(link)
    if n_views <= 0 or storage.nbytes() == 0:
        return
    if hasattr(storage, "_swap_data_ptr_"):
        engines = storage.clone()
        storage._swap_data_ptr_(engines)
        place = link.data.new_empty(0).set_(engines, 0, link.data.shape)
        set_data(link.weight.parameter, place)
        set_data(link.data, place)
        link.forget_views()
        return

    if torch._C._is_alias_of(values, link.data):
        link.track(values)
    if n_views > len(link.views()):
        raise UnsupportedError(
            f'cannot assign to the .data of "{link.weight.name}" on this release of PyTorch, since '
            "a view of it or a graph would lose the old values; clone() or delete that view, or "
            "write with copy_() if it should follow"
        )
    move_tracked(link)
