"""transformers' own path for stage 3, in which only rank 0 reads or draws values."""

import contextlib

import peft
import pretrained
import torch
import torch.distributed as dist
import transformers
from pretrained import assert_alike_on_all_ranks
from transformers.integrations import deepspeed as integration

import training
from training import assert_close, assert_equal

KINDS = ["llama", "gpt2", "t5", "neox", "qwen_moe", "mixtral", "llava"]


@contextlib.contextmanager
def stage_3():
    torch.manual_seed(100 + dist.get_rank())
    _kept = integration.HfDeepSpeedConfig({"zero_optimization": {"stage": 3}})
    try:
        yield
    finally:
        integration.unset_hf_deepspeed_config()


def loads(folder):
    for kind in KINDS:
        model_class = type(pretrained.build(kind))
        expected = model_class.from_pretrained(folder / kind)
        with stage_3():
            model = model_class.from_pretrained(folder / kind)
        assert_equal(model.state_dict(), expected.state_dict())
        assert len(list(model.parameters())) == len(list(expected.parameters()))
        assert_equal(dict(model.named_buffers()), dict(expected.named_buffers()))


def draws_and_resizes(folder):
    auto = transformers.AutoModelForCausalLM
    base = auto.from_pretrained(folder / "llama")
    with stage_3():
        fresh = auto.from_config(base.config)
        classifier = transformers.LlamaForSequenceClassification.from_pretrained(folder / "llama")
        resized = auto.from_pretrained(folder / "llama")
        resized.resize_token_embeddings(base.config.vocab_size + 5, mean_resizing=False)
        tied = auto.from_pretrained(folder / "gpt2")
        tied.resize_token_embeddings(60)
    for model in (fresh, classifier, resized, tied):
        assert_alike_on_all_ranks(model)
    for drawn in (fresh.lm_head.weight, classifier.score.weight, resized.lm_head.weight[-5:]):
        assert 0.1 < drawn.std() < 0.3
    assert tied.lm_head.weight is tied.transformer.wte.weight
    assert_close(
        pretrained.logits(resized.to(training.device()))[..., :-5],
        pretrained.logits(base.to(training.device())),
    )


def adapts_and_trains(folder):
    base = transformers.AutoModelForCausalLM.from_pretrained(folder / "llama")
    adapter = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights="pissa")
    with stage_3():
        model = peft.get_peft_model(type(base).from_pretrained(folder / "llama"), adapter)
    expected = pretrained.logits(base.to(training.device()))
    assert_close(pretrained.logits(training.start(model, 3)), expected)


def test_every_rank_gets_the_weights(run_ranks, tmp_path):
    for kind in KINDS:
        # Llama's embedding is large enough for a file.
        sizes = {"vocab_size": 1 << 14} if kind == "llama" else {}
        pretrained.build(kind, **sizes).save_pretrained(tmp_path / kind)
    for case in (loads, draws_and_resizes, adapts_and_trains):
        run_ranks(2).run(case, tmp_path)
