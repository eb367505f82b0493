"""Parameters that the optimizer has and the model has not, as a loss's own."""

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from torch import nn

import czero
from training import (
    ADAM,
    CLIPPING,
    VOCABULARY,
    assert_close,
    assert_equal,
    build,
    config,
    device,
    token_loss,
    tokens,
    train,
    whole_state,
)


class Run:
    def __init__(self, stage=None, seed=0):
        self.model, self.head = build("llama", seed).to(device()), nn.Linear(VOCABULARY, 2)
        self.scale = torch.ones((), device=device(), requires_grad=True)  # Not even a Parameter.
        self.parameters = [*self.head.to(device()).parameters(), *self.model.parameters()]
        self.parameters.append(self.scale)
        self.optimizer = torch.optim.AdamW(self.parameters, **ADAM)
        if stage is not None:
            self.engine = czero.initialize(None, self.model, self.optimizer, config=config(stage))[
                0
            ]

    def loss(self, model, seed, rank=0):
        return self.head(model(input_ids=tokens(seed)).logits * self.scale).cos().mean()

    def state(self):
        return whole_state(nn.ModuleList([self.model, self.head])) | {"scale": self.scale + 0}


def train_and_resume(stage, folder):
    plain, first = Run(), Run(stage)
    n_ranks = dist.get_world_size()
    for step in range(3):
        for seed in range(step * n_ranks, (step + 1) * n_ranks):
            (plain.loss(plain.model, seed) / n_ranks).backward()
        nn.utils.clip_grad_norm_(plain.parameters, CLIPPING)
        plain.optimizer.step()
        plain.optimizer.zero_grad()
    train(first.engine, first.loss, 2)
    first.engine.save_checkpoint(folder / "run")
    first.engine.save_16bit_model(folder)
    saved = whole_state(first.model)
    resumed = Run(stage, seed=1)
    resumed.engine.load_checkpoint(folder / "run")
    for run in (first, resumed):
        train(run.engine, run.loss, 1)
    assert_close(first.state(), plain.state())
    assert_equal(resumed.state(), first.state())
    return {name: tensor.cpu().numpy() for name, tensor in saved.items()}


@pytest.mark.parametrize("stage", [2, 3])
def test_they_train_and_resume_and_stay_out_of_exports(ranks, tmp_path, stage):
    arrays = ranks(2).run(train_and_resume, stage, tmp_path)[0]
    saved = {name: torch.tensor(array) for name, array in arrays.items()}
    assert_equal(torch.load(tmp_path / "pytorch_model.bin"), saved)
    assert_equal(czero.get_fp32_state_dict_from_zero_checkpoint(tmp_path / "run"), saved)
    czero.convert_zero_checkpoint_to_fp32_state_dict(tmp_path / "run", tmp_path / "out")
    model, notes = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert not notes["unexpected_keys"]
    assert_equal(model.state_dict(), saved)


def unfrozen_late():
    model, late = build("llama"), torch.ones(3)
    parameters = [*model.parameters(), late]
    engine = czero.initialize(model=model, model_parameters=parameters, config=config(2))[0]
    late.requires_grad = True
    with pytest.raises(czero.Error, match="frozen at initialize"):
        train(engine, token_loss, 1)


def test_one_that_the_engine_lacks_cannot_start_to_train(ranks):
    ranks(2).run(unfrozen_late)


def in_two_engines():
    first, model = Run(3), build("mlp")
    before = first.state()["1.weight"]
    arguments = {"model": model, "config": config(3)}
    parameters = [*model.parameters(), *first.head.parameters()]
    with pytest.raises(czero.Error, match="another engine holds"):
        czero.initialize(model_parameters=parameters, **arguments)
    first.engine.destroy(keep_weights=True)
    czero.initialize(model_parameters=parameters, **arguments)
    assert_equal(whole_state(first.head)["weight"], before)


def test_they_pass_to_another_engine_only_when_theirs_has_ended(ranks):
    ranks(2).run(in_two_engines)


def save_with_adapter(folder):
    model = peft.get_peft_model(build("llama"), peft.LoraConfig(target_modules=["q_proj"]))
    parameters = [*model.parameters(), nn.Parameter(torch.ones(3))]
    engine = czero.initialize(model=model, model_parameters=parameters, config=config(3))[0]
    engine.save_checkpoint(folder)
    return set(peft.get_peft_model_state_dict(model))


def test_they_stay_out_of_an_adapter(ranks, tmp_path):
    names = ranks(2).run(save_with_adapter, tmp_path / "run")[0]
    czero.convert_zero_checkpoint_to_fp32_state_dict(
        tmp_path / "run", tmp_path / "out", safe_serialization=True
    )
    assert load_file(tmp_path / "out/adapter_model.safetensors").keys() == names
