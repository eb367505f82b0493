"""Assigning to .data. PyTorch moves the parameter; ours must stay, so its views move instead."""

import torch

from czero._sharding._parameter import Link, set_data
from czero.errors import UnsupportedError

# The parameter, its link, and the storage's own Python object.
_N_OWN_USERS = 3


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
    """For a parameter that has a storage of its own, whose users PyTorch counts."""
    storage = link.data.untyped_storage()
    n_views = torch._C._storage_Use_Count(storage._cdata) - _N_OWN_USERS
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
