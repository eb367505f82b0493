"""A model of step times on many H100s, under czero and under DeepSpeed. It measures nothing.

The models have Llama 2's shapes and train whole, in bf16, on 1,024 rows of 4,096 tokens a step.
czero's calls and bytes come from zero_plan, and DeepSpeed's from its default settings.

Both compute at one rate, so only their communication differs. A pass takes the longer of its
computation and its calls, and one call besides, which nothing hides. Slow ranks, congestion, the
cores that NCCL takes from the computation, launches and saving are left out.
"""

import argparse
import json
import math
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import GIB, ROOT, markdown_table, run_child

ROW_TOKENS = 4096
STEP_ROWS = 1024
VOCAB_SIZE = 32000
WEIGHT_BYTES = 2
GPUS_A_MACHINE = 8

# Measured on one H100: torch.compile's step of llama-1b in docs/performance.md, which is the
# fastest there, and the GPU's memory.
FLOP_RATE = 394e12
MEMORY_RATE = 3.0e12
UPDATE_BYTES = 34  # A parameter's gradient is read twice, and its state read and written.

# Assumed: 80% of the published speeds, with one 400 Gbit/s port for each GPU.
NVLINK_RATE = 0.8 * 450e9
PORT_RATE = 0.8 * 50e9
HOST_MESSAGE_SECONDS = 50e-6

# DeepSpeed 0.20.4's defaults, in parameters, from runtime/zero/config.py.
REDUCE_BUCKET = 5e8
PREFETCH_BUCKET = 5e7
PERSISTENCE_THRESHOLD = 1e5
REUSE_DISTANCE = 1e9


@dataclass(frozen=True)
class Protocol:
    """The ring's latencies in NCCL's src/graph/tuning.cc, and the payload's share of the bytes."""

    base: float
    nvlink_hop: float
    network_hop: float
    efficiency: float


PROTOCOLS = [Protocol(14e-6, 1.9e-6, 4e-6, 0.92), Protocol(8.4e-6, 3.4e-6, 14e-6, 1)]


@dataclass(frozen=True)
class Calls:
    """Of one kind, in a step, with the bytes that a GPU sends in all of them."""

    count: int = 0
    nbytes: float = 0


@dataclass(frozen=True)
class Traffic:
    gathers: Calls
    reductions: Calls
    between_stages: Calls = Calls()
    host_exchanges: int = 0
    sums_in_ring: bool = True
    hides_new_weights: bool = False  # Stage 1's all-gathers overlap with the next forward pass.

    def cells(self) -> list[str]:
        kinds = (self.gathers, self.reductions, self.between_stages)
        return [
            f"{sum(calls.count for calls in kinds):,}",
            f"{sum(calls.nbytes for calls in kinds) / GIB:,.0f}",
        ]


@dataclass(frozen=True)
class Llama:
    name: str
    n_layers: int
    width: int
    mlp_width: int
    n_heads: int
    n_kv_heads: int
    recomputes: bool

    def config(self) -> dict[str, Any]:
        return {
            "model_type": "llama",
            "vocab_size": VOCAB_SIZE,
            "max_position_embeddings": ROW_TOKENS,
            "num_hidden_layers": self.n_layers,
            "hidden_size": self.width,
            "intermediate_size": self.mlp_width,
            "num_attention_heads": self.n_heads,
            "num_key_value_heads": self.n_kv_heads,
            "torch_dtype": "bfloat16",
        }

    def tensors(self) -> list[int]:
        """Their sizes, in the order of the forward pass."""
        kv_width = self.width * self.n_kv_heads // self.n_heads
        layer = [1, self.width, kv_width, kv_width, self.width, 1, *3 * [self.mlp_width]]
        return [self.width * rows for rows in (VOCAB_SIZE, *self.n_layers * layer, 1, VOCAB_SIZE)]


@dataclass(frozen=True)
class Run:
    model: Llama
    n_gpus: int
    stage: int
    n_pipeline_stages: int = 1

    @property
    def n_replicas(self) -> int:
        return self.n_gpus // self.n_pipeline_stages

    @property
    def n_passes(self) -> int:
        return STEP_ROWS // self.n_replicas

    def name(self) -> str:
        pipeline = f", {self.n_pipeline_stages} stages" if self.n_pipeline_stages > 1 else ""
        return f"{self.model.name}, ZeRO {self.stage}{pipeline}"


SMALL = Llama("7B", 32, 4096, 11008, 32, 32, recomputes=False)
LARGE = Llama("70B", 80, 8192, 28672, 64, 8, recomputes=True)

RUNS = [
    *(Run(SMALL, n_gpus, stage) for stage in (1, 3) for n_gpus in (8, 64, 512)),
    *(Run(LARGE, n_gpus, 3) for n_gpus in (64, 512)),
    Run(LARGE, 512, 1, n_pipeline_stages=16),
]


def collective_seconds(calls: Calls, n_gpus: int, *, is_ring: bool) -> float:
    """A ring crosses between machines on all of their ports. In a pairwise exchange each GPU sends
    through its own. NCCL has no model of that one's latency, so it gets the ring's."""
    n_machines = math.ceil(n_gpus / GPUS_A_MACHINE)
    if n_machines == 1:
        seconds = calls.nbytes / NVLINK_RATE
    elif is_ring:
        seconds = calls.nbytes / min(NVLINK_RATE, GPUS_A_MACHINE * PORT_RATE)
    else:
        seconds = calls.nbytes * (n_gpus - GPUS_A_MACHINE) / (n_gpus - 1) / PORT_RATE
    if not is_ring:
        seconds += calls.nbytes / MEMORY_RATE  # The owner sums what has arrived.
    return min(
        calls.count
        * (p.base + (n_gpus - n_machines) * p.nvlink_hop + (n_machines - 1) * p.network_hop)
        + seconds / p.efficiency
        for p in PROTOCOLS
    )


def compute_seconds(run: Run) -> tuple[float, float]:
    """Of one micro-batch's forward and backward pass, on one pipeline stage."""
    model = run.model
    flop = 2 * (sum(model.tensors()) + model.n_layers * model.width * ROW_TOKENS) * ROW_TOKENS
    forward = flop / run.n_pipeline_stages / FLOP_RATE
    return forward, (2 + model.recomputes) * forward


def overlapped(compute: float, *kinds: tuple[float, float]) -> float:
    """A pass, with the seconds and the number of each kind of call in it."""
    unhidden = sum(seconds / max(count, 1) for seconds, count in kinds)
    return max(compute + unhidden, sum(seconds for seconds, _ in kinds))


def step_seconds(run: Run, traffic: Traffic, idle_share: float = 0) -> float:
    forward, backward = compute_seconds(run)
    n_passes = run.n_passes
    gathers = collective_seconds(traffic.gathers, run.n_replicas, is_ring=True)
    reductions = collective_seconds(
        traffic.reductions, run.n_replicas, is_ring=traffic.sums_in_ring
    )
    if run.stage == 3:
        # The all-gathers are taken to be spread evenly over the passes.
        gathering = (gathers / (2 * n_passes), traffic.gathers.count / (2 * n_passes))
        reducing = (reductions / n_passes, traffic.reductions.count / n_passes)
        passes = n_passes * (
            overlapped(forward, gathering) + overlapped(backward, gathering, reducing)
        )
    else:
        passes = (n_passes - 1) * (forward + backward)
        passes += overlapped(backward, (reductions, traffic.reductions.count))
        passes += overlapped(
            forward, (gathers, traffic.gathers.count if traffic.hides_new_weights else 1)
        )
    idle = n_passes * (forward + backward) * idle_share / (1 - idle_share)
    simple = PROTOCOLS[-1]
    handovers = traffic.between_stages.count * (simple.base + simple.network_hop)
    handovers += traffic.between_stages.nbytes / PORT_RATE
    exchanges = traffic.host_exchanges * math.log2(run.n_gpus) * HOST_MESSAGE_SECONDS
    update = sum(run.model.tensors()) / run.n_gpus * UPDATE_BYTES / MEMORY_RATE
    return passes + idle + handovers + exchanges + update


def count_buckets(tensors: list[int], is_full: Callable[[int, int], bool]) -> int:
    """`is_full` gets the bucket's size and the next tensor's."""
    count, numel = 1, 0
    for tensor in tensors:
        if numel > 0 and is_full(numel, tensor):
            count, numel = count + 1, 0
        numel += tensor
    return count


def deepspeed_traffic(run: Run) -> Traffic:
    """Where there is a choice, DeepSpeed gets the better one: it overlaps its reductions, fills
    every prefetch bucket, and in stage 1 does not send twice as much by an all-reduce."""
    tensors = run.model.tensors()
    sent_bytes = WEIGHT_BYTES * (run.n_gpus - 1) / run.n_gpus
    n_buckets = count_buckets(tensors[::-1], lambda held, more: held + more > REDUCE_BUCKET)
    if run.stage == 1:
        return Traffic(
            Calls(1, sum(tensors) * sent_bytes), Calls(n_buckets, sum(tensors) * sent_bytes)
        )

    # Small tensors are gathered once a step. The last ones stay from the forward pass to the
    # backward pass, if the way there and back is within the reuse distance.
    forward = [tensor for tensor in tensors if tensor > PERSISTENCE_THRESHOLD]
    backward = [t for i, t in enumerate(forward) if 2 * sum(forward[i + 1 :]) >= REUSE_DISTANCE]
    n_gathers = sum(
        count_buckets(order, lambda held, _: held >= PREFETCH_BUCKET)
        for order in (forward, backward[::-1])
    )
    gathered = run.n_passes * (sum(forward) + sum(backward)) + sum(tensors) - sum(forward)
    return Traffic(
        Calls(run.n_passes * n_gathers + 1, gathered * sent_bytes),
        Calls(run.n_passes * n_buckets, run.n_passes * sum(tensors) * sent_bytes),
    )


def czero_traffic(program: Path, run: Run, *, sums_in_ring: bool) -> tuple[Traffic, float]:
    """With the share of the time that a pipeline idles."""
    with tempfile.TemporaryDirectory() as folder:
        model, config = Path(folder, "config.json"), Path(folder, "ds.json")
        model.write_text(json.dumps(run.model.config()))
        config.write_text(json.dumps({"communication_data_type": "bf16"} if sums_in_ring else {}))
        flags = {
            "config_name": model,
            "deepspeed": config,
            "ranks": run.n_gpus,
            "zero_stage": run.stage,
            "pipeline_stages": run.n_pipeline_stages,
            "max_seq_length": ROW_TOKENS,
            "per_device_train_batch_size": 1,
            "gradient_accumulation_steps": run.n_passes,
            "gradient_checkpointing": run.model.recomputes,
            "gpu_memory": "78GiB",
        }
        words = [f"--{name}={value}" for name, value in flags.items()]
        plan = json.loads(run_child([program, "--json", "--bf16", *words]).output)
    layout = next(layout for layout in plan["layouts"] if layout["chosen"])
    if not layout["fits"]:
        raise SystemExit(f"{run.name()} does not fit on {run.n_gpus} GPUs")
    gathers, reductions, between_stages = (
        Calls(layout[kind]["calls"], layout[kind]["sent_bytes"])
        for kind in ("all_gathers", "reduce_scatters", "between_stages")
    )
    exchanges = layout["host_exchanges"]
    traffic = Traffic(
        gathers, reductions, between_stages, exchanges, sums_in_ring, hides_new_weights=True
    )
    return traffic, plan["idle_share"]


def predict(program: Path, run: Run) -> list[str]:
    pairwise, idle_share = czero_traffic(program, run, sums_in_ring=False)
    ring, _ = czero_traffic(program, run, sums_in_ring=True)
    cells = [run.name(), str(run.n_gpus), f"{run.n_passes * sum(compute_seconds(run)):.2f}"]
    cells += pairwise.cells()
    cells += [f"{step_seconds(run, traffic, idle_share):.2f}" for traffic in (pairwise, ring)]
    if run.n_pipeline_stages > 1:
        return [*cells, "", "", ""]
    deepspeed = deepspeed_traffic(run)
    return [*cells, *deepspeed.cells(), f"{step_seconds(run, deepspeed):.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, default=ROOT / "build" / "bin")
    program = parser.parse_args().bin / "zero_plan"
    headings = ["Run", "GPUs", "Compute, s", "czero: calls", "GiB", "Step, s", "With ring, s"]
    headings += ["DeepSpeed: calls", "GiB", "Step, s"]
    print("A model, not a measurement. Calls and GiB are a GPU's in a step.\n")
    print(markdown_table(headings, [predict(program, run) for run in RUNS]))


if __name__ == "__main__":
    main()
