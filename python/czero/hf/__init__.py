"""The Hugging Face Trainer on czero's engine. DeepSpeed need not be installed."""

# ruff: noqa: E402

from czero import _versions

_versions.require("torch")
_versions.require("transformers")

from czero.hf.arguments import Seq2SeqTrainingArguments, TrainingArguments, TrainingArgumentsMixin
from czero.hf.trainer import Seq2SeqTrainer, Trainer, TrainerMixin

__all__ = [
    "Seq2SeqTrainer",
    "Seq2SeqTrainingArguments",
    "Trainer",
    "TrainerMixin",
    "TrainingArguments",
    "TrainingArgumentsMixin",
]
