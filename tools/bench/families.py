"""Steps of Qwen3, Gemma 3 and Phi-4 beside eager PyTorch, and beside the machine's limit.

The models have the blocks of Qwen3-0.6B, Gemma 3 1B and Phi-4-mini, but fewer of them, a smaller
vocabulary and random weights.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from safetensors import safe_open

import limits
import step
from harness import python, run_child
from race_jobs import MODELS, Json
from results import Row, Setting, share_of_speed, speed_up
from training import IDS

FAMILIES: dict[str, Json] = {
    "Qwen3": {**MODELS["qwen3-0.6b"], "num_hidden_layers": 9},
    "Gemma 3": {
        "model_type": "gemma3_text",
        "num_hidden_layers": 6,
        "hidden_size": 1152,
        "intermediate_size": 6912,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "sliding_window": 512,
    },
    "Phi-4": {
        "model_type": "phi3",
        "num_hidden_layers": 2,
        "num_attention_heads": 24,
        "num_key_value_heads": 8,
        "partial_rotary_factor": 0.75,
        "tie_word_embeddings": True,
    },
}
TOKENS = (128, 1024)


def write_model(config: Json, folder: Path) -> None:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({**config, "vocab_size": IDS.stop}))
    run_child(python("peers/random_model.py", folder))


def count_weights(folder: Path) -> int:
    """The models' embeddings are tied, so each stored weight is in one matmul of the forward."""
    with safe_open(folder / "model.safetensors", "numpy") as file:
        return sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())  # noqa: SIM118


def measure(setting: Setting, remark: str, *flags: str) -> Iterator[Row]:
    """The flags are for both sides."""
    has_lora = "--lora_r" in flags
    own_flags = [*flags, "--lora_target_modules", "all-linear"] if has_lora else flags
    for name, config in FAMILIES.items():
        folder = setting.folder / config["model_type"]
        if not folder.exists():
            write_model(config, folder)
        n_weights = count_weights(folder)
        n_trained = 0 if has_lora else n_weights
        for tokens in TOKENS:
            trainer = replace(step.distilgpt2(setting), model=str(folder), rows=1, tokens=tokens)
            flop = (4 * n_weights + 2 * n_trained) * tokens
            with limits.of_a_step(setting, step.DTYPE, flop, n_trained) as limit:
                ours = partial(trainer.sample, step.PEER_STEPS, *own_flags)
                peers = {"PyTorch": step.peer_command(trainer, *flags)}
                samples = step.race(setting, {"ours": ours, "limit": limit}, peers)
            work = f"{name}{remark}, 1 x {tokens:,}, {step.DTYPE}"
            yield speed_up(work, samples["ours"], "PyTorch", samples["PyTorch"], 1.5)
            yield share_of_speed("its speed", samples["ours"], "limit", samples["limit"], 0.75)


def whole(setting: Setting) -> Iterator[Row]:
    return measure(setting, "", *step.BF16)


def with_lora(setting: Setting) -> Iterator[Row]:
    return measure(setting, " with LoRA", *step.BF16, "--lora_r", "16")
