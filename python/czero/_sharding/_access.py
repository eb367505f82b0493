"""Forbidding a storage, so that C++ code that reaches past a guard gets our message."""

import torch

# Only PyTorch's builds for GPUs have the first, and only its newer releases the second.
_forbid = getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None)
_allow = getattr(torch._C, "_clear_storage_data_ptr_access_error_msg", None)

CAN_MAKE_DECOYS = _forbid is not None


def forbid(storage: torch.UntypedStorage, message: str) -> None:
    """Does nothing where allow() could not undo it."""
    if _forbid and _allow:
        _forbid(storage._cdata, message)


def allow(storage: torch.UntypedStorage) -> None:
    if _allow:
        _allow(storage._cdata)


def make_decoy(values: torch.Tensor, message: str) -> torch.Tensor:
    """A tensor like the contiguous `values`, whose own storage is forbidden for good.

    That storage neither owns the memory nor counts as a user of the real one.
    """
    assert _forbid is not None
    storage = torch._C._construct_storage_from_data_pointer(
        values.data_ptr(), values.device, values.nbytes
    )
    decoy = values.new_empty(0).set_(storage, 0, values.shape)
    _forbid(storage._cdata, message)
    return decoy
