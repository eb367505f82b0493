"""Steps of Qwen3, Gemma 3 and Phi-4 beside eager PyTorch.

The models have the blocks of Qwen3-0.6B, Gemma 3 1B and Phi-4-mini, but fewer of them, a smaller
vocabulary and random weights.
"""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import step
from harness import python, run_child
from race_jobs import MODELS, Json
from results import Row, Setting, speed_up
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


def measure(setting: Setting, remark: str, *flags: str) -> Iterator[Row]:
    """The flags are for both sides."""
    own_flags = [*flags, "--lora_target_modules", "all-linear"] if "--lora_r" in flags else flags
    for name, config in FAMILIES.items():
        folder = setting.folder / config["model_type"]
        if not folder.exists():
            write_model(config, folder)
        for tokens in TOKENS:
            trainer = replace(step.distilgpt2(setting), model=str(folder), rows=1, tokens=tokens)
            ours = {"ours": partial(trainer.sample, step.PEER_STEPS, *own_flags)}
            samples = step.race(setting, ours, {"PyTorch": step.peer_command(trainer, *flags)})
            work = f"{name}{remark}, 1 x {tokens:,}, {step.DTYPE}"
            yield speed_up(work, samples["ours"], "PyTorch", samples["PyTorch"], 1.5)


def whole(setting: Setting) -> Iterator[Row]:
    return measure(setting, "", *step.BF16)


def with_lora(setting: Setting) -> Iterator[Row]:
    return measure(setting, " with LoRA", *step.BF16, "--lora_r", "16")
