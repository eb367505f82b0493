"""What scripts use to manage DeepSpeed's stage 3."""

import enum

from torch import nn


class ZeroParamStatus(enum.Enum):
    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


def register_external_parameter(module: nn.Module, parameter: nn.Parameter) -> None:
    """Has nothing to do: any operation gathers a parameter, in whichever module it runs."""


# transformers replaces this for a while, to keep zero.Init from changing what torch.arange makes.
# czero's Init wraps no such function.
zero_wrapper_for_fp_tensor_constructor = None
