"""The jobs of the race. Weights and tokens are random, so nothing is downloaded."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

Json = dict[str, Any]

GPT2: Json = {
    "model_type": "gpt2",
    "architectures": ["GPT2LMHeadModel"],
    "n_positions": 1024,
    "resid_pdrop": 0,
    "embd_pdrop": 0,
    "attn_pdrop": 0,
}
LLAMA: Json = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-5,
}
MODELS: dict[str, Json] = {
    "tiny": {
        **LLAMA,
        "num_hidden_layers": 2,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "vocab_size": 512,
    },
    "gpt2": {**GPT2, "n_layer": 12, "n_embd": 768, "n_head": 12, "vocab_size": 50257},
    "biomedlm": {**GPT2, "n_layer": 32, "n_embd": 2560, "n_head": 20, "vocab_size": 28896},
    "biomedlm-small": {**GPT2, "n_layer": 4, "n_embd": 160, "n_head": 5, "vocab_size": 1806},
    "llama-1b": {
        **LLAMA,
        "num_hidden_layers": 16,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "tie_word_embeddings": True,
    },
    "llama-7b": {
        **LLAMA,
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_attention_heads": 32,
        "num_key_value_heads": 32,
        "vocab_size": 32000,
        "tie_word_embeddings": False,
    },
    "qwen3-0.6b": {
        "model_type": "qwen3",
        "architectures": ["Qwen3ForCausalLM"],
        "num_hidden_layers": 28,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 151936,
        "tie_word_embeddings": True,
    },
    "roberta": {
        "model_type": "roberta",
        "architectures": ["RobertaForSequenceClassification"],
        "num_hidden_layers": 12,
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_attention_heads": 12,
        "vocab_size": 50265,
        "max_position_embeddings": 514,
        "type_vocab_size": 1,
        "pad_token_id": 1,
        "num_labels": 2,
    },
}

LEARNING_RATE = 1e-5
MAX_GRAD_NORM = 1.0
FIRST_ORDINARY_ID = 4
SPARE_STEPS = 30  # Of rows, so that no contender gets to the end of its data.


@dataclass(frozen=True)
class Job:
    model: str
    rows: int
    """Of a micro-batch."""
    tokens: int
    accumulation: int = 1
    dtype: str = "bf16"
    stage: int = 2
    offload: str | None = None
    """The device that gets the optimizer state: "cpu" or "nvme"."""
    ratio: float | str = 1
    """The share of the state that is offloaded, or "auto"."""
    has_8bit_state: bool = False
    only: str | None = None
    """Only the parameters with this in their name train."""
    lora: int = 0
    """The rank of adapters on all linear layers."""
    ragged: bool = False
    """Rows have a label, and from an eighth of `tokens` to all of them."""
    steps: int = 12

    @property
    def model_config(self) -> Json:
        return MODELS[self.model]

    def zero_config(self, folder: Path, library: str = "czero") -> Json:
        """With "nvme", the state goes into the folder. DeepSpeed has that, and a ratio, only in
        stage 3."""
        offload: Json = {"device": self.offload, "pin_memory": True, "ratio": self.ratio}
        if self.offload == "nvme":
            offload["nvme_path"] = str(folder)
        needs_stage_3 = library == "deepspeed" and (self.offload == "nvme" or self.ratio != 1)
        zero: Json = {"stage": 3 if needs_stage_3 else self.stage}
        if self.offload:
            zero["offload_optimizer"] = offload
        own_keys = {"czero": {"optimizer_state": "8bit"}} if self.has_8bit_state else {}
        precision: Json = {"enabled": True}
        if self.dtype == "fp16":
            precision["initial_scale_power"] = 8
        return {
            "train_micro_batch_size_per_gpu": self.rows,
            "gradient_accumulation_steps": self.accumulation,
            "gradient_clipping": MAX_GRAD_NORM,
            "optimizer": {"type": "AdamW", "params": {"lr": LEARNING_RATE, "weight_decay": 0.0}},
            "zero_optimization": zero,
            self.dtype: precision,
            **own_keys,
        }

    def make_rows(self) -> Iterator[Json]:
        """The same ones each time."""
        draw = random.Random(1)
        vocabulary = self.model_config["vocab_size"]
        for _ in range(self.rows * self.accumulation * (self.steps + SPARE_STEPS)):
            length = draw.randint(self.tokens // 8, self.tokens) if self.ragged else self.tokens
            ids = [draw.randrange(FIRST_ORDINARY_ID, vocabulary) for _ in range(length)]
            label = {"label": draw.randrange(2)} if self.ragged else {}
            yield {"input_ids": ids, **label}


TINY = Job("tiny", rows=2, tokens=32, steps=5)
BIOMEDLM = Job(
    "biomedlm", rows=1, tokens=560, accumulation=2, dtype="fp16", stage=1, offload="cpu", steps=7
)

# For trying the race out, on the CPU or the simulator.
TINY_JOBS = {
    "tiny": TINY,
    "tiny-lora": replace(TINY, lora=4),
    "tiny-8bit": replace(TINY, has_8bit_state=True),
    "tiny-offload": replace(TINY, offload="cpu", accumulation=2),
    "tiny-offload-8bit": replace(TINY, offload="cpu", has_8bit_state=True),
    "tiny-offload-half": replace(TINY, offload="cpu", ratio=0.5),
    "tiny-offload-auto": replace(TINY, offload="cpu", ratio="auto"),
    "tiny-nvme": replace(TINY, offload="nvme"),
}
GPU_JOBS = {
    "gpt2": Job("gpt2", rows=16, tokens=1024),
    "gpt2-small-batch": Job("gpt2", rows=4, tokens=128, steps=30),
    "llama-1b": Job("llama-1b", rows=4, tokens=2048),
    "llama-1b-stage3": Job("llama-1b", rows=4, tokens=2048, stage=3),
    "llama-1b-long": Job("llama-1b", rows=1, tokens=8192, steps=8),
    "llama-1b-offload": Job("llama-1b", rows=4, tokens=2048, offload="cpu", steps=8),
    "llama-7b-embedding": Job("llama-7b", rows=1, tokens=512, only="embed_tokens", stage=3),
    "llama-7b-lora": Job("llama-7b", rows=2, tokens=2048, lora=16, steps=8),
    "qwen3-0.6b": Job("qwen3-0.6b", rows=4, tokens=2048),
    "roberta-classifier": Job("roberta", rows=32, tokens=256, ragged=True, steps=30),
    "biomedlm-offload": BIOMEDLM,
    "biomedlm-offload-8bit": replace(BIOMEDLM, has_8bit_state=True),
    "biomedlm-offload-half": replace(BIOMEDLM, ratio=0.5),
    "biomedlm-offload-auto": replace(BIOMEDLM, ratio="auto"),
    "biomedlm-8bit": Job("biomedlm", rows=1, tokens=560, stage=1, has_8bit_state=True),
}
# These run only when named: each step reads and writes 31 GB in TMPDIR.
DISK_JOBS = {"biomedlm-nvme": replace(BIOMEDLM, offload="nvme", steps=6)}
JOBS = TINY_JOBS | GPU_JOBS | DISK_JOBS
