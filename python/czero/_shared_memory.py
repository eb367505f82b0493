"""Tensors that share memory. The engine gives each parameter its own, which would untie them."""

from collections.abc import Iterator, Mapping

import torch

from czero.errors import UnsupportedError


def _end(tensor: torch.Tensor) -> int:
    """The address past its last byte."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    numel = 1 + sum((size - 1) * stride for size, stride in steps)
    return int(tensor.data_ptr() + numel * tensor.itemsize)


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """`second` begins inside `first`, and may still lie in its gaps, as other columns do."""
    if first.is_contiguous():
        return True
    begin = first.data_ptr()
    marks = torch.zeros(max(_end(first), _end(second)) - begin, dtype=torch.bool, device="cpu")

    def marks_of(tensor: torch.Tensor) -> torch.Tensor:
        strides = [stride * tensor.itemsize for stride in tensor.stride()]
        shape = (*tensor.shape, tensor.itemsize)
        return marks.as_strided(shape, (*strides, 1), tensor.data_ptr() - begin)

    marks_of(first).fill_(True)
    return bool(marks_of(second).any())


def find_pairs(tensors: Mapping[str, torch.Tensor]) -> Iterator[tuple[str, str]]:
    """The names of each two that have an element in common."""
    real = {
        name: tensor
        for name, tensor in tensors.items()
        if tensor.layout == torch.strided and not tensor.is_meta and tensor.numel() > 0
    }
    earlier: list[str] = []
    for name in sorted(real, key=lambda name: real[name].data_ptr()):
        tensor = real[name]
        earlier = [other for other in earlier if _end(real[other]) > tensor.data_ptr()]
        for other in earlier:
            if real[other].device == tensor.device and _overlap(real[other], tensor):
                yield other, name
        earlier.append(name)


def refusal(name: str, other: str) -> Exception:
    return UnsupportedError(
        f'"{name}" shares its memory with "{other}", and training it in czero would part them; to '
        "tie them, use one Parameter in both places, and transpose or slice it in forward(); to "
        "part them, clone() one before initialize"
    )
