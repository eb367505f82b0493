"""Tiny models, and a run under czero beside the same run in one plain PyTorch process."""

import copy

import torch
import torch.distributed as dist
import transformers
from torch import nn

import czero

VOCABULARY = 53
# A larger eps than usual, or Adam would blow the rounding noise in a zero gradient up to lr.
ADAM = {"lr": 1e-2, "betas": (0.8, 0.95), "eps": 1e-4, "weight_decay": 0.1}
CLIPPING = 0.5
# PyTorch 2.6 breaks the graph at every subclass of Parameter, and cannot compile transformers 5.
COMPILES_WHOLE = torch.__version__ >= "2.7"


def device():
    on_gpu = torch.cuda.is_available()
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")


def build(kind, seed=0):
    torch.manual_seed(seed)
    t = transformers
    sizes = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 1}
    layers = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, **sizes}
    if kind == "gpt2":
        no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
        return t.GPT2LMHeadModel(t.GPT2Config(n_positions=32, **layers, **no_dropout))
    if kind == "llama":
        config = t.LlamaConfig(intermediate_size=23, num_key_value_heads=1, **layers)
        return t.LlamaForCausalLM(config)
    if kind == "neox":  # transformers renames its head on saving.
        return t.GPTNeoXForCausalLM(t.GPTNeoXConfig(intermediate_size=23, **layers))
    if kind in ("roberta", "encoder"):
        no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        config = t.RobertaConfig(intermediate_size=23, **layers, **no_dropout)
        return t.RobertaModel(config) if kind == "encoder" else t.RobertaForMaskedLM(config)
    if kind == "t5":
        shape = {"d_model": 16, "d_kv": 8, "d_ff": 23, "num_layers": 2, "num_heads": 2}
        config = t.T5Config(dropout_rate=0, decoder_start_token_id=0, **shape, **sizes)
        return t.T5ForConditionalGeneration(config)
    assert kind == "mlp"
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, 3))


def tokens(seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, VOCABULARY, (2, 6), generator=generator).to(device())


def rows(seed, *shape):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape or (4, 5), generator=generator).to(device())


def token_loss(model, seed, rank=0):
    return model(input_ids=tokens(seed), labels=tokens(seed)).loss


def row_loss(model, seed, rank=0):
    return model(rows(seed).to(next(model.parameters()).dtype)).float().square().mean()


def config(stage, accumulation=1, **more):
    zero = {"stage": stage, **more.pop("zero", {})}
    return {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": CLIPPING,
        "optimizer": {"type": "AdamW", "params": ADAM},
        "zero_optimization": zero,
        **more,
    }


def start(model, stage, **more):
    return czero.initialize(model=model, config=config(stage, **more))[0]


def train(engine, loss, n_steps):
    for _ in range(n_steps * engine.gradient_accumulation_steps()):
        seed = engine.micro_steps * engine.world_size + engine.global_rank
        engine.backward(loss(engine, seed, engine.global_rank))
        engine.step()


def whole_state(model):
    with czero.zero.GatheredParameters(model.parameters()):
        return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-5, check_device=False)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


class Pair:
    """A model under czero, and its twin, which sees every rank's batches in one process."""

    def __init__(self, model, loss, stage, groups=nn.Module.parameters, units=None, **more):
        self.model, self.loss = model, loss
        self.twin = copy.deepcopy(model).to(device())
        self.models = (self.model, self.twin)
        self.twin_optimizer = torch.optim.AdamW(groups(self.twin), **ADAM)
        self.engine, self.optimizer, _, _ = czero.initialize(
            model=model, model_parameters=groups(model), config=config(stage, **more), units=units
        )

    def step_twin(self):
        n_ranks = dist.get_world_size()
        n_batches = self.engine.gradient_accumulation_steps() * n_ranks
        first = self.engine.micro_steps * n_ranks
        for seed in range(first, first + n_batches):
            loss = self.loss(self.twin, seed, seed % n_ranks) / n_batches
            if loss.requires_grad:
                loss.backward()
        trained = [p for group in self.twin_optimizer.param_groups for p in group["params"]]
        norm = nn.utils.clip_grad_norm_(trained, CLIPPING)
        self.twin_optimizer.step()
        self.twin.zero_grad()
        return norm.item()

    def train(self, n_steps=2):
        for _ in range(n_steps):
            norm = self.step_twin()
            train(self.engine, self.loss, 1)
            assert_close(self.engine.get_global_grad_norm(), norm)
        self.check()
        return self

    def check(self):
        assert_close(whole_state(self.model), self.twin.state_dict())

    def require_grad(self, part, required):
        for model in self.models:
            for name, parameter in model.named_parameters():
                if part in name:
                    parameter.requires_grad = required
