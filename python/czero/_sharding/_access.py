"""Forbidding a storage, so that C++ code that reaches past a guard gets our message."""

import torch

_forbid = getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None)
_allow = getattr(torch._C, "_clear_storage_data_ptr_access_error_msg", None)

# Some releases have only the first, which would forbid a storage for good.
CAN_FORBID = _forbid is not None and _allow is not None


def forbid(storage: torch.UntypedStorage, message: str) -> None:
    if _forbid and CAN_FORBID:
        _forbid(storage._cdata, message)


def allow(storage: torch.UntypedStorage) -> None:
    if _allow and CAN_FORBID:
        _allow(storage._cdata)
