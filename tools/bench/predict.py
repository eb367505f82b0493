"""Estimates step times on many H100s, from zero_plan's bytes and published speeds.

It is a model, and measures nothing. It needs only a build.

The models have Llama 2's shapes and train whole, in bf16. Compute runs at 40% of a GPU's peak, and
links at 80% of theirs: NVLink within a machine, and eight 400 Gbit/s ports between machines. A step
takes from the larger of the two times, if they overlap fully, to their sum. Latency, slow ranks,
saving and the update are left out.
"""

import argparse
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

from harness import GIB, ROOT, markdown_table, run_child

ROW_TOKENS = 4096
STEP_ROWS = 1024
GPUS_A_MACHINE = 8
FLOP_RATE = 0.4 * 989e12
NVLINK_RATE = 0.8 * 450e9
NETWORK_RATE = 0.8 * GPUS_A_MACHINE * 50e9


@dataclass(frozen=True)
class Llama:
    name: str
    n_layers: int
    width: int
    mlp_width: int
    n_heads: int
    n_kv_heads: int

    def config_text(self) -> str:
        return json.dumps(
            {
                "model_type": "llama",
                "max_position_embeddings": ROW_TOKENS,
                "num_hidden_layers": self.n_layers,
                "hidden_size": self.width,
                "intermediate_size": self.mlp_width,
                "num_attention_heads": self.n_heads,
                "num_key_value_heads": self.n_kv_heads,
                "torch_dtype": "bfloat16",
            }
        )


SMALL = Llama("7B", 32, 4096, 11008, 32, 32)
LARGE = Llama("70B", 80, 8192, 28672, 64, 8)

# The model, the GPUs, the ZeRO stage and the pipeline stages.
CASES = [
    *((SMALL, n_gpus, stage, 1) for stage in (1, 3) for n_gpus in (8, 64, 512)),
    *((LARGE, n_gpus, 3, 1) for n_gpus in (8, 32, 128, 512)),
    *((LARGE, n_gpus, 1, 16) for n_gpus in (128, 512)),
]


def predict(
    program: Path, config: Path, model: Llama, n_gpus: int, stage: int, n_stages: int
) -> list[str]:
    n_replicas = n_gpus // n_stages
    recomputes = model is LARGE
    config.write_text(model.config_text())
    flags = {
        "config_name": config,
        "ranks": n_gpus,
        "zero_stage": stage,
        "pipeline_stages": n_stages,
        "max_seq_length": ROW_TOKENS,
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": STEP_ROWS // n_replicas,
        "gradient_checkpointing": recomputes,
        "gpu_memory": "78GiB",
    }
    words = [f"--{name}={value}" for name, value in flags.items()]
    plan = json.loads(run_child([program, "--json", "--bf16", *words]).output)
    layout = next(layout for layout in plan["layouts"] if layout["chosen"])
    name = f"{model.name} on {n_gpus}, ZeRO {stage}" + (
        f", {n_stages} stages" if n_stages > 1 else ""
    )
    size = f"{layout['device_bytes'] / GIB:.0f} GiB"
    if not layout["fits"]:
        return [name, size, "", "", "", "does not fit"]

    forward_flop = 2 * (plan["parameters"] + model.n_layers * model.width * ROW_TOKENS)
    flop = (3 + recomputes) * forward_flop * ROW_TOKENS * STEP_ROWS
    compute = flop / n_gpus / FLOP_RATE / (1 - plan["idle_share"])
    link = layout["sent_bytes"] / (NVLINK_RATE if n_gpus <= GPUS_A_MACHINE else NETWORK_RATE)
    sent = f"{layout['sent_bytes'] / GIB:,.0f} GiB"
    step = f"{max(compute, link):.1f} to {compute + link:.1f} s"
    return [name, size, sent, f"{compute:.1f} s", f"{link:.1f} s", step]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, default=ROOT / "build" / "bin")
    program = parser.parse_args().bin / "zero_plan"
    with tempfile.TemporaryDirectory() as folder:
        rows = [predict(program, Path(folder) / "config.json", *case) for case in CASES]
    print(
        markdown_table(
            ["Model and GPUs", "A GPU holds", "It sends", "Compute", "Links", "Step"], rows
        )
    )


if __name__ == "__main__":
    main()
