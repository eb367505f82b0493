#!/usr/bin/env python3
"""Trains tiny models with DeepSpeed on the CPU, and saves them as cases for the reader's tests.

    make_cases.py OUT ['z0-*']

The expected values come from the live engine, not from the files that it wrote.
"""

import fnmatch
import os
import shutil
import sys
import tempfile
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import torch
from safetensors.torch import save_file
from torch import nn

MOMENTS = ("exp_avg", "exp_avg_sq")
Tensors = dict[str, torch.Tensor]
# DeepSpeed has no type hints, and several unrelated classes for optimizers.
Engine: TypeAlias = Any
Optimizer: TypeAlias = Any


class Toy(nn.Module):
    """Has a tie, a buffer, a layer that is used twice, and sizes that no rank count divides."""

    def __init__(self) -> None:
        super().__init__()
        self.emb = nn.Embedding(11, 5)
        self.first = nn.Linear(5, 5)
        self.second = nn.Linear(5, 5)
        self.again = self.first
        self.head = nn.Linear(5, 11)
        self.head.weight = self.emb.weight
        self.register_buffer("positions", torch.arange(4))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.again(self.second(self.first(self.emb(tokens)).tanh()))
        return nn.functional.cross_entropy(self.head(hidden).float(), tokens)


@dataclass
class Case:
    name: str
    stage: int
    n_ranks: int = 2
    dtype: str = "fp32"
    optimizer: str = "AdamW"
    zero: dict[str, Any] = field(default_factory=dict)
    frozen: tuple[str, ...] = ()
    two_groups: bool = False
    lora: bool = False
    exclude_frozen: bool = False
    seed: int = 0
    saves: tuple[int, ...] = (3,)
    overflows: tuple[int, ...] = ()
    clamps: bool = False
    before_save: Callable[[Engine], None] | None = None
    rewrite: Callable[[Path], None] | None = None


def rewrite_as_release_0_4(tag: Path) -> None:
    """Release 0.4 needs a GPU, so its layout is made from today's, following its source."""
    shapes: dict[str, torch.Size] = OrderedDict()
    for path in tag.glob("*model_states.pt"):
        state = torch.load(path, weights_only=False)
        for group in state["param_shapes"]:
            shapes.update(group)
        if path.name.startswith("zero_pp"):
            ones: dict[int, torch.Tensor] = {}
            for name, tensor in state["module"].items():
                if name not in state["buffer_names"]:
                    storage = tensor.untyped_storage()._cdata
                    state["module"][name] = ones.setdefault(storage, torch.ones(1).half())
        kept = ("module", "buffer_names", "optimizer", "skipped_steps", "global_steps", "ds_config")
        state = {key: state[key] for key in (*kept, "dp_world_size", "mp_world_size")}
        save_unnamed({**state, "ds_version": "0.4.5"}, path)
    for path in tag.glob("*optim_states.pt"):
        state = torch.load(path, weights_only=False)
        for key in ("group_paddings", "param_alignment_paddings", "param_slice_mappings"):
            state["optimizer_state_dict"].pop(key, None)
        save_unnamed({**state, "param_shapes": shapes, "ds_version": "0.4.5"}, path)


def save_unnamed(state: dict[str, Any], path: Path) -> None:
    with path.open("wb") as file:
        torch.save(state, file)


def replace_weights(engine: Engine) -> None:
    for param in engine.module.parameters():
        param.data.mul_(0.5)


def vary_rates(engine: Engine) -> None:
    engine.optimizer.param_groups[0]["lr"] /= 1 + engine.global_rank


def count_as_apex(engine: Engine) -> None:
    """Apex needs a GPU. Its groups count each call, and stage 3 makes one for each sub-group."""
    for state in engine.optimizer.state.values():
        del state["step"]
    for group in engine.optimizer.param_groups:
        group["step"] = engine.global_steps * len(engine.optimizer.fp16_groups)


ELASTIC = {"elastic_checkpoint": True}
SECOND = ("second.weight", "second.bias")
CASES = [
    Case("z0-fp32", 0, frozen=("second.weight",)),
    Case("z0-fp32-groups", 0, two_groups=True),
    Case("z0-bf16", 0, dtype="bf16", two_groups=True, frozen=("second.weight",)),
    Case("z0-fp16-fused", 0, dtype="fp16", optimizer="FusedAdam", two_groups=True, frozen=SECOND),
    Case("z1-sgd", 1, dtype="bf16", optimizer="SGD"),
    Case("z1-exclude-tied", 1, frozen=("emb.weight",), exclude_frozen=True),
    Case("z2-elastic", 2, dtype="bf16", zero=ELASTIC, two_groups=True),
    Case("z2-aligned", 2, dtype="bf16", zero={"parameter_alignment": True}),
    Case("z2-round-robin", 2, dtype="bf16", zero={"round_robin_gradients": True}),
    Case("z2-fp16-skipped", 2, dtype="fp16", saves=(5,), overflows=(2,)),
    Case("z2-unstepped", 2, saves=(0,)),
    Case("z2-clamped", 2, clamps=True),
    Case("z2-averaged", 2, dtype="bf16", before_save=replace_weights),
    Case("z3-own-rates", 3, before_save=vary_rates),
    Case("z3-apex", 3, two_groups=True, before_save=count_as_apex),
    Case("z2-lora", 2, dtype="bf16", lora=True, exclude_frozen=True),
    Case("z3-lora", 3, dtype="bf16", lora=True, exclude_frozen=True),
    Case("z3-exclude-tied", 3, frozen=("emb.weight",), exclude_frozen=True),
    Case("z3-two-steps", 3, frozen=SECOND, saves=(2, 3)),
    Case("v0.4-z2", 2, dtype="fp16", zero=ELASTIC, two_groups=True, rewrite=rewrite_as_release_0_4),
    Case("v0.4-z3", 3, dtype="fp16", two_groups=True, rewrite=rewrite_as_release_0_4),
    Case("z2-w3-two-steps", 2, 3, dtype="bf16", saves=(2, 3)),
    Case("z2-w3-other-seed", 2, 3, dtype="bf16", seed=1),
    Case("z3-w3-two-steps", 3, 3, frozen=SECOND, saves=(2, 3)),
]


def make_model(case: Case) -> nn.Module:
    torch.manual_seed(case.seed)
    model = Toy()
    for name in case.frozen:
        model.get_parameter(name).requires_grad_(False)
    if not case.lora:
        return model
    import peft

    return peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["second"]), model)


def make_engine(case: Case) -> Engine:
    import deepspeed
    from deepspeed.ops.adam import FusedAdam

    model = make_model(case)
    groups = [{"params": list(model.parameters())}]
    if case.two_groups:
        groups = [{"params": [p for p in model.parameters() if p.dim() == n]} for n in (1, 2)]
    make = FusedAdam if case.optimizer == "FusedAdam" else getattr(torch.optim, case.optimizer)
    config: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": 4,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": case.stage, "reduce_bucket_size": 1000, **case.zero},
    }
    if case.dtype == "bf16":
        config["bf16"] = {"enabled": True}
    if case.dtype == "fp16":
        config["fp16"] = {"enabled": True, "initial_scale_power": 4, "hysteresis": 1}
    return deepspeed.initialize(model=model, optimizer=make(groups, lr=0.01), config=config)[0]


def state_without_zero(optimizer: Optimizer, param: torch.Tensor) -> Tensors:
    if not hasattr(optimizer, "fp16_groups"):
        return {"weight": param, **optimizer.state[param]}
    for index, group in enumerate(optimizer.fp16_groups):
        start = 0
        for place, member in enumerate(group):
            if member is param and hasattr(optimizer, "fp32_groups"):
                master = optimizer.fp32_groups[index][place]
                return {"weight": master, **optimizer.state[master]}
            if member is param:
                master = optimizer.fp32_groups_flat[index]
                flats = {"weight": master, **{key: optimizer.state[master][key] for key in MOMENTS}}
                part = slice(start, start + param.numel())
                return {key: flat[part].view(param.shape) for key, flat in flats.items()}
            start += member.numel()
    raise KeyError("the optimizer lacks a parameter")


def state_in_flat_group(optimizer: Optimizer, param: torch.Tensor) -> Tensors:
    """DeepSpeed's own accessors go wrong with round robin, so this goes by the weight's address."""
    index = next(i for i, g in enumerate(optimizer.bit16_groups) if any(p is param for p in g))
    master = optimizer.single_partition_of_fp32_groups[index]
    own = {"weight": master, **optimizer.optimizer.state.get(master, {})}
    state = {}
    for key in sorted(own.keys() & {"weight", *MOMENTS}):
        shares = [torch.empty_like(master) for _ in range(torch.distributed.get_world_size())]
        torch.distributed.all_gather(shares, own[key].detach())
        whole = torch.cat(shares)
        state[key] = whole[param.storage_offset() :][: param.numel()].view(param.shape)
    return state


def live_state(engine: Engine, case: Case, param: torch.Tensor) -> Tensors:
    import deepspeed
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    if not param.requires_grad:
        with deepspeed.zero.GatheredParameters([param]):
            return {"weight": param.clone()}
    if case.stage == 0:
        return state_without_zero(engine.optimizer, param)
    if case.stage == 3:
        moments = {key: safe_get_full_optimizer_state(param, key) for key in MOMENTS}
        return {"weight": safe_get_full_fp32_param(param), **moments}
    state = state_in_flat_group(engine.optimizer, param)
    if engine.global_steps == 0:
        state.update({key: torch.zeros(param.shape) for key in MOMENTS})
    return state


def save_expected(engine: Engine, case: Case, folder: Path) -> None:
    weights = dict(engine.module.named_buffers())
    for name, param in engine.module.named_parameters(remove_duplicate=False):
        weights[name] = live_state(engine, case, param)["weight"]
    moments = {}
    for name, param in engine.module.named_parameters():
        state = live_state(engine, case, param)
        moments.update({f"{name}.{key}": state[key] for key in MOMENTS if key in state})
    for name, tensors in (("expected", weights), ("expected_optimizer", moments)):
        if engine.global_rank == 0:
            copies = {key: tensor.detach().float().clone() for key, tensor in tensors.items()}
            save_file(copies, folder / f"{name}.safetensors")


def run_case(case: Case, folder: Path) -> None:
    engine = make_engine(case)
    rows = torch.Generator().manual_seed(engine.global_rank)
    for step in range(max(case.saves) + 1):
        if step > 0:
            loss = engine(torch.randint(11, (4,), generator=rows))
            engine.backward(loss * (1e30 if step in case.overflows else 1))
            engine.step()
        if case.clamps:
            engine.module.second.bias.data.clamp_(-0.01, 0.01)
        if step in case.saves:
            if case.before_save:
                case.before_save(engine)
            engine.save_checkpoint(
                str(folder / "checkpoint"), exclude_frozen_parameters=case.exclude_frozen
            )
    save_expected(engine, case, folder)
    if engine.global_rank == 0:
        for script in folder.glob("checkpoint/*.py"):
            script.unlink()
        if case.rewrite:
            case.rewrite(folder / "checkpoint" / f"global_step{engine.global_steps}")


def run_rank(rank: int, cases: list[Case], out: Path, store: str) -> None:
    n_ranks = cases[0].n_ranks
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(n_ranks))
    os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo", TORCHDYNAMO_DISABLE="1")
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=n_ranks)
    from deepspeed.accelerator import get_accelerator

    # DeepSpeed asks for fp16 instructions, which PyTorch can do without.
    get_accelerator().is_fp16_supported = lambda: True
    for case in cases:
        run_case(case, out / case.name)


def main() -> None:
    out = Path(sys.argv[1])
    pattern = sys.argv[2] if len(sys.argv) > 2 else "*"
    chosen = [case for case in CASES if fnmatch.fnmatch(case.name, pattern)]
    for case in chosen:
        shutil.rmtree(out / case.name, ignore_errors=True)
    for n_ranks in sorted({case.n_ranks for case in chosen}):
        cases = [case for case in chosen if case.n_ranks == n_ranks]
        with tempfile.TemporaryDirectory() as scratch:
            torch.multiprocessing.spawn(run_rank, (cases, out, f"{scratch}/store"), n_ranks)


if __name__ == "__main__":
    main()
