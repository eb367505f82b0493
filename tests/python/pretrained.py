"""Tiny models whose tensors transformers renames or fuses as it loads them."""

import torch
import torch.distributed as dist
import transformers

import training

SIZES = {
    "vocab_size": training.VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
}


def build(kind, seed=0, **sizes):
    torch.manual_seed(seed)
    t, sizes = transformers, SIZES | sizes
    if kind == "qwen_moe":  # The experts are fused.
        experts = {"num_experts": 11, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
        return t.Qwen3MoeForCausalLM(t.Qwen3MoeConfig(head_dim=8, **experts, **sizes))
    if kind == "mixtral":  # They are also renamed.
        return t.MixtralForCausalLM(t.MixtralConfig(num_local_experts=3, **sizes))
    if kind == "gpt_oss":  # Its experts lie transposed.
        experts = {"num_local_experts": 3, "num_experts_per_tok": 2}
        return t.GptOssForCausalLM(t.GptOssConfig(head_dim=8, **experts, **sizes))
    if kind == "llava":  # The towers are moved.
        vision = t.CLIPVisionConfig(
            hidden_size=8,
            intermediate_size=8,
            num_hidden_layers=1,
            num_attention_heads=2,
            image_size=8,
            patch_size=4,
        )
        config = t.LlavaConfig(vision_config=vision, text_config=t.LlamaConfig(**sizes))
        return t.LlavaForConditionalGeneration(config)
    if kind == "nomic":  # One matrix is split into the queries', keys' and values'.
        return t.NomicBertForMaskedLM(t.NomicBertConfig(**sizes))
    if kind == "llama":
        return t.LlamaForCausalLM(t.LlamaConfig(**sizes))
    return training.build(kind, seed)


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=training.tokens(99)).logits


def assert_alike_on_all_ranks(model):
    states = [None] * dist.get_world_size()
    dist.all_gather_object(states, model.state_dict())
    training.assert_equal(states[0], states[1])
