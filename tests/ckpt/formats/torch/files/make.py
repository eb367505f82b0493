"""Writes the files beside it with PyTorch. The tests know what each one holds."""

import collections
import dataclasses
import enum
import io
import zipfile
from pathlib import Path
from typing import Any

import numpy
import torch

HERE = Path(__file__).parent


class Stage(enum.IntEnum):
    WEIGHTS = 3


class Options(dict[str, Any]):
    pass


class Tagged(torch.Tensor):
    pass


@dataclasses.dataclass
class Scaler:
    scale: float


@dataclasses.dataclass(slots=True)
class Address:
    start: int


def state_dict() -> dict[str, Any]:
    """Each element is its own offset in its storage."""
    grid = torch.arange(24, dtype=torch.float32).reshape(4, 6)
    with_state = torch.nn.Parameter(torch.arange(3.0))
    vars(with_state)["note"] = "kept"
    return collections.OrderedDict(
        transposed=grid.t(),
        half=torch.arange(5, dtype=torch.float16),
        grid=grid,
        epoch=7,
        tied=grid.detach(),
        sliced=grid[1:3, 1::2],
        expanded=grid[1, :2].expand(3, 2),
        scalar=grid[2, 3],
        empty=grid[4:],
        brain=torch.arange(4, dtype=torch.bfloat16),
        counts=torch.arange(3),
        parameter=torch.nn.Parameter(torch.arange(2.0)),
        with_state=with_state,
        subclass=torch.arange(4.0).as_subclass(Tagged),
    )


def client_state() -> dict[str, Any]:
    cycle: list[Any] = []
    cycle.append(cycle)
    shared = [1, 2]
    return {
        "numbers": [None, True, 255, 65535, -2, 2**40, -(2**63), 2**64, 0.1],
        "text": "plain",
        "bytes": b"\x00\xff" * 20,
        "size": torch.Size([2, 3]),
        "set": {5},
        "frozen": frozenset([6]),
        "default": collections.defaultdict(list, a=1),
        "counter": collections.Counter(a=2),
        "options": Options(a=3),
        "scaler": Scaler(8.0),
        "stage": Stage.WEIGHTS,
        "dtype": torch.float16,
        "numpy": [numpy.float32(1), numpy.arange(3)],
        "cycle": cycle,
        "shared": [shared, shared],
    }


def refused() -> dict[str, Any]:
    return {
        "meta": torch.empty(2, device="meta"),
        "sparse": torch.eye(2).to_sparse(),
        "quantized": torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8),
        "complex": torch.ones(2, dtype=torch.complex64),
        "fp8": torch.ones(2).to(torch.float8_e4m3fn),
        "negated": torch.ones(2)._neg_view(),
        "deep": torch.ones([1] * 9),
        "plain": torch.arange(2.0),
    }


def save(name: str, value: object, *, protocol: int = 2) -> None:
    torch.save(
        value,
        HERE / name,
        pickle_protocol=protocol,
        _use_new_zipfile_serialization=name.startswith("zip"),
    )


def main() -> None:
    save("zip-weights.pt", state_dict())
    save("legacy-weights.pt", state_dict())
    save("legacy-weights-5.pt", state_dict(), protocol=5)
    save("zip-weights-wrapped.pt", {"rng": torch.ones(1), "model": state_dict()}, protocol=4)
    save("zip-refused.pt", refused())
    save("legacy-refused.pt", refused())
    for protocol in range(6):
        slots = {"slots": Address(9)} if protocol >= 2 else {}
        save(f"legacy-state-{protocol}.pt", client_state() | slots, protocol=protocol)

    torch.serialization.set_crc32_options(False)
    save("zip-weights-unchecked.pt", state_dict())

    packed = io.BytesIO()
    with (
        zipfile.ZipFile(HERE / "zip-weights.pt") as source,
        zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as target,
    ):
        target.comment = b"zipped again"
        target.mkdir("my weights")
        for name in reversed(source.namelist()):
            target.writestr("my " + name, source.read(name))
    (HERE / "zip-weights-deflated.pt").write_bytes(packed.getvalue())


if __name__ == "__main__":
    main()
