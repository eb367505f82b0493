"""What real models and loops do, each against one PyTorch process."""

import copy
import dataclasses
import time

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import czero
import training
from training import (
    Pair,
    assert_close,
    assert_equal,
    build,
    row_loss,
    rows,
    token_loss,
    tokens,
    whole_state,
)

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


@case
def mixed_requires_grad_in_a_layer(stage):
    model = build("gpt2")
    model.transformer.h[0].ln_1.weight.requires_grad = False
    model.transformer.h[1].attn.c_attn.bias.requires_grad = False
    Pair(model, token_loss, stage).train()


@case
def large_embeddings_with_sparse_gradients(stage):
    for tied in (True, False):
        config = copy.deepcopy(build("gpt2").config)
        config.update({"vocab_size": 1 << 16, "tie_word_embeddings": tied})
        model = transformers.GPT2LMHeadModel(config)
        pair = Pair(model, token_loss, stage, gradient_accumulation_steps=2)
        embedding, seen = model.transformer.wte, []
        embedding.register_forward_pre_hook(lambda module, _, to=seen: to.append(module.sparse))
        pair.train(1)
        assert seen == [embedding.weight.is_cpu] * 2
        assert not embedding.sparse


@case
def freezing_after_initialize(stage):
    pair = Pair(build("llama"), token_loss, stage)
    state_nbytes = [pair.engine.memory_nbytes()["state"]]

    def train():
        state_nbytes.append(pair.train().engine.memory_nbytes()["state"])

    pair.require_grad("layers.0.mlp", False)
    train()
    pair.require_grad("layers.0.mlp", True)
    pair.require_grad("layers.1", False)
    train()
    pair.require_grad("layers.1", True)  # It goes on with its moments.
    train()
    pair.require_grad("layers.1", False)
    pair.engine.release_frozen()
    train()
    for parameter in pair.twin.model.layers[1].parameters():
        del pair.twin_optimizer.state[parameter]
    pair.require_grad("layers.1", True)
    train()
    full, untrained, kept, _, released, again = state_nbytes
    assert released < untrained < full == kept == again


@case
def groups_with_an_empty_first_one(stage):
    def groups(model):
        named = list(model.named_parameters())
        return [
            {"params": []},
            {"params": [p for n, p in named if "bias" in n], "weight_decay": 0, "lr": 3e-3},
            {"params": [p for n, p in named if "bias" not in n and "wpe" not in n]},
        ]

    pair = Pair(build("gpt2"), token_loss, stage, groups)
    with pytest.warns(match="wpe.* none of the optimizer's groups"):
        pair.train()
    for optimizer in (pair.optimizer, pair.twin_optimizer):
        optimizer.param_groups[2]["lr"] = 0.05
    pair.train()


@case
def an_unused_pooler(stage):
    def loss(model, seed, rank):
        return model(input_ids=tokens(seed)).last_hidden_state[..., 0].square().mean()

    Pair(build("encoder"), loss, stage, accumulation=2).train()


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(5, 5) for _ in range(4))

    def forward(self, x, path):
        for index in path:
            x = self.layers[index](x).tanh()
        return x.square().mean()


@case
def a_branch_that_one_rank_takes_and_a_module_called_twice(stage):
    paths = [(0, 1, 3, 1), (0, 2, 3), ()]
    Pair(Branches(), lambda model, seed, rank: model(rows(seed), paths[rank]), stage).train()


@case
def two_forward_passes_and_a_penalty_outside_the_model(stage):
    def loss(model, seed, rank):
        penalty = sum(parameter.square().sum() for parameter in model.parameters())
        return (model(rows(seed)) * model(rows(seed + 99))).mean() + penalty / 100

    Pair(build("mlp"), loss, stage).train()


@case
def a_gradient_penalty(stage):
    def loss(model, seed, rank):
        x = rows(seed).requires_grad_()
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().mean()

    Pair(build("mlp"), loss, stage).train()


@dataclasses.dataclass
class Output:
    parts: dict


class Tangle(nn.Module):
    """Uses weights outside their modules, and lets a result out by a side door."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(training.VOCABULARY, 8)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))
        self.scale = nn.Parameter(torch.tensor(0.5))
        self.nothing = nn.Parameter(torch.empty(0, 3))

    def forward(self, ids):
        head, early = self.table.weight.T, self.layers[2].weight[:4]
        x = self.table(ids).to(self.layers[1].weight.dtype)
        x = self.layers[0](self.attention(x, x, x)[0]).relu_()
        self.aside = nn.functional.linear(self.layers[1](x), early).relu_().mean()
        x = checkpoint(lambda x: self.layers[2](self.layers[1](x)), x, use_reentrant=False)
        return Output({"logits": [x @ head * self.scale + self.nothing.sum()]})


@case
def weights_used_outside_their_modules(stage):
    def loss(model, seed, rank):
        return model(tokens(seed)).parts["logits"][0].square().mean() + model.aside

    Pair(Tangle(), loss, stage).train()


class Product(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        return gradient @ weight.T, x.T @ gradient


@case
def a_custom_function_that_saves_weights(stage):
    def loss(model, seed, rank):
        x = rows(seed)
        for layer in model.layers:
            x = Product.apply(Product.apply(x, layer.weight.T), layer.weight).tanh()
        return x.square().mean()

    Pair(Branches(), loss, stage).train()


@case
def activation_checkpointing(stage):
    for kind, reentrant in [("gpt2", True), ("t5", True), ("llama", False)]:
        model = build(kind)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        Pair(model, token_loss, stage).train()


@case
def evaluation_and_generation_of_unequal_lengths(stage):
    pair = Pair(build("gpt2"), token_loss, stage).train(1)
    n_tokens = {"min_new_tokens": 1 + dist.get_rank(), "max_new_tokens": 1 + dist.get_rank()}
    with torch.inference_mode():
        assert_close(token_loss(pair.engine, 7), token_loss(pair.twin, 7))
    assert_equal(*(m.generate(tokens(8), **n_tokens) for m in (pair.engine, pair.twin)))
    dist.barrier()
    pair.train(1)


@case
def lora(stage):
    adapter = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    pair = Pair(peft.get_peft_model(build("llama"), adapter), token_loss, stage).train()
    with pair.model.disable_adapter(), pair.twin.disable_adapter(), torch.no_grad():
        assert_close(token_loss(pair.engine, 7), token_loss(pair.twin, 7))
    pair.train(1)


@case
def named_units(stage):
    for units in (["*.mlp", "LlamaAttention"], [nn.Linear]):
        Pair(build("llama"), token_loss, stage, units=units).train()


@case
def offload(stage):
    zero = {"offload_optimizer": {"device": "cpu"}}
    if stage == 3:
        zero["offload_param"] = {"device": "cpu"}
    Pair(build("gpt2"), token_loss, max(stage, 1), zero=zero, accumulation=2).train()


@case
def writes_into_weights(stage):
    pair = Pair(build("mlp"), row_loss, stage).train(1)
    time.sleep(0.8 * (stage == 3) * dist.get_rank())  # The others must not see its old shares.
    for model in pair.models:
        model.load_state_dict(build("mlp", seed=1).state_dict())
        model[0].weight.data.clamp_(-0.1, 0.1)
        # Nor must a late rank gather what the others have added, and add to that again.
        time.sleep(0.8 * (stage == 3 and model is pair.model and dist.get_rank() == 1))
        model[2].bias.data += 1
        backup, model[2].weight.data = model[2].weight.data, torch.ones_like(model[2].weight)
        model[2].weight.data = backup + model[2].weight.data / 8
    pair.check()
    with czero.zero.GatheredParameters(pair.model[4].weight, modifier_rank=1):
        pair.model[4].weight.data.fill_(dist.get_rank())
    nn.init.ones_(pair.twin[4].weight)
    pair.train()


@case
def copies_are_plain_and_stay_valid(stage):
    pair = Pair(build("gpt2"), token_loss, stage).train(1)
    duplicate, expected = copy.deepcopy(pair.model), copy.deepcopy(pair.twin)
    array = pair.model.lm_head.weight.detach().cpu().numpy().copy()
    pair.train(1)
    assert {type(parameter) for parameter in duplicate.parameters()} == {nn.Parameter}
    assert_close(token_loss(duplicate, 1), token_loss(expected, 1))
    assert_close(torch.from_numpy(array), expected.lm_head.weight.data)
    assert [(n, p.shape) for n, p in pair.model.named_parameters()] == [
        (n, p.shape) for n, p in pair.twin.named_parameters()
    ]
    pair.engine.destroy(keep_weights=True)
    assert_close(pair.model.state_dict(), pair.twin.state_dict())
    token_loss(pair.model, 1).backward()


def run_case(name, stage):
    CASES[name](stage)


@pytest.mark.parametrize(("n_ranks", "stage"), [(2, 0), (2, 1), (3, 2), (2, 3), (3, 3)])
@pytest.mark.parametrize("name", CASES)
def test_case(ranks, name, n_ranks, stage):
    ranks(n_ranks).run(run_case, name, stage)


def batch_norm(stage):
    torch.manual_seed(dist.get_rank())  # Both must start from rank 0's weights.
    layers = [nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(36, 3)]
    model = nn.Sequential(*layers)
    twin = nn.parallel.DistributedDataParallel(copy.deepcopy(model).to(training.device()))
    optimizer = torch.optim.AdamW(twin.parameters(), **training.ADAM)
    engine = training.start(model, stage, gradient_clipping=0)
    for step in range(3):
        images = rows(10 * step + dist.get_rank(), 4, 2, 5, 5)
        engine.backward(engine(images).square().mean())
        engine.step()
        twin(images).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        assert_close(engine.eval()(images), twin.eval()(images))
    assert_close(whole_state(model), twin.module.state_dict())


@pytest.mark.parametrize("stage", range(4))
def test_batch_norm_matches_ddp(ranks, stage):
    ranks(2).run(batch_norm, stage)


def few_units_are_whole():
    model = nn.Sequential(*(nn.Linear(5, 5) for _ in range(6)))
    engine = training.start(model, 3)
    counts = []

    def count(*_):
        with torch._C.DisableTorchFunctionSubclass():
            counts.append(sum(m.weight.untyped_storage().nbytes() > 0 for m in model))

    for layer in model:
        layer.register_forward_hook(count)
        layer.weight.register_hook(count)
    training.train(engine, row_loss, 1)
    assert max(counts) == 1 + torch.cuda.is_available()
    count()
    assert counts[-1] == 0
    assert all(parameter.grad is None for parameter in model.parameters())


def test_stage_3_holds_one_unit_at_a_time(ranks):
    ranks(2).run(few_units_are_whole)
