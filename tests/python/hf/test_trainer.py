"""czero.hf's Trainer against the plain one, in one process on the same batches."""

import contextlib
import functools
import inspect
import math

import numpy
import pytest
import torch
import transformers
from trainers import (
    assert_same,
    make_arguments,
    make_model,
    make_rows,
    make_trainer,
    outcome,
    train,
)

import czero.hf

AUTO_ADAM = dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")
OPTIMIZER = {"optimizer": {"type": "AdamW", "params": AUTO_ADAM}}
AUTO_WARMUP = ("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps")
SCHEDULE = {"warmup_type": "linear", **dict.fromkeys(AUTO_WARMUP, "auto")}
SCHEDULER = {"scheduler": {"type": "WarmupDecayLR", "params": SCHEDULE}}


@pytest.fixture(scope="module")
def plain(ranks):
    return functools.cache(lambda *args, **kwargs: ranks(1).run(train, None, *args, **kwargs)[0])


@pytest.mark.parametrize("n_ranks", [1, 2, 3])
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_unequal_token_counts_and_short_last_steps(ranks, plain, stage, n_ranks):
    assert len(plain()["loss"]) == 6
    for result in ranks(n_ranks).run(train, stage):
        assert_same(result, plain())


@pytest.mark.parametrize(
    ("stage", "model", "changes"),
    [
        (3, "llama", {"gradient_checkpointing": True}),
        (2, "llama", {"max_grad_norm": 0}),
        (3, "lora", {"gradient_checkpointing": True}),
        (1, "lora", {}),
        (3, "gpt2", {"label_smoothing_factor": 0.1, "include_num_input_tokens_seen": "all"}),
        (3, "gpt2", {"eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True}),
    ],
)
def test_options(ranks, plain, stage, model, changes):
    smoothing = inspect.signature(transformers.trainer_pt_utils.LabelSmoother.__call__)
    if "label_smoothing_factor" in changes and "num_items_in_batch" not in smoothing.parameters:
        pytest.skip("this release of transformers scales a smoothed loss by the number of ranks")
    assert_same(ranks(2).run(train, stage, model, **changes)[1], plain(model, **changes))


def train_with_objects(stage, has_one_group, has_ramp, config=()):
    """Makes by hand what the config's blocks stand for."""
    model = make_model("gpt2")
    optimizer = scheduler = None
    if has_one_group:
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-4, weight_decay=0.1)
    trainer = make_trainer(stage, model, {"optimizers": (optimizer, scheduler)}, config=config)
    if has_ramp:
        shares = [0, 0, 0.5, 1, 0.75, 0.5, 0.25]
        trainer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(
            trainer.create_optimizer(), lambda step: shares[step]
        )
    trainer.train()
    return outcome(trainer)


@pytest.mark.parametrize("blocks", [OPTIMIZER, SCHEDULER, OPTIMIZER | SCHEDULER], ids="+".join)
def test_blocks_are_filled_and_followed(ranks, blocks):
    (expected,) = ranks(1).run(
        train_with_objects, None, "optimizer" in blocks, "scheduler" in blocks
    )
    assert_same(ranks(2).run(train, 2, config=blocks)[0], expected)


def test_objects_win_over_blocks(ranks):
    (expected,) = ranks(1).run(train_with_objects, None, True, True)
    config = {"optimizer": {"type": "Adam"}, "scheduler": {"type": "WarmupLR"}}
    assert_same(ranks(2).run(train_with_objects, 3, True, True, config)[0], expected)


def test_block_can_spare_biases_and_norms(ranks, plain):
    config = {**OPTIMIZER, "czero": {"decay_biases_and_norms": False}}
    assert_same(ranks(2).run(train, 1, config=config)[0], plain())


@pytest.mark.parametrize(
    ("precision", "stage", "tolerance"), [("bf16", 3, 2e-2), ("fp16", 2, 2e-3)]
)
def test_16_bits_follow_fp32(ranks, plain, precision, stage, tolerance):
    config = {"fp16": {"enabled": "auto", "initial_scale_power": 8}}
    result = ranks(2).run(train, stage, config=config, **{precision: True})[0]
    assert result["loss"] != plain()["loss"]
    for key in ("loss", "grad_norm", "learning_rate"):
        assert result[key] == pytest.approx(plain()[key], rel=tolerance)


def test_overflow_holds_the_schedule(ranks, plain):
    config = {"fp16": {"enabled": True, "initial_scale_power": 20, "hysteresis": 1}}
    result = ranks(2).run(train, 2, config=config, fp16=True)[0]
    steps = list(zip(result["grad_norm"], result["learning_rate"], strict=True))
    applied = [rate for norm, rate in steps if math.isfinite(norm)]
    assert 0 < len(applied) < len(steps)
    assert applied == plain()["learning_rate"][: len(applied)]


class Regressor(torch.nn.Module):
    """Takes floats, and knows nothing of transformers or of token counts."""

    def __init__(self):
        super().__init__()
        self.net = make_model("mlp")

    def forward(self, x, labels):
        return {"loss": (self.net(x) - labels).float().square().mean()}


def train_regressor(stage, **changes):
    model = Regressor()
    rows = [{"x": row[:5], "labels": row[5:]} for row in torch.randn(30, 8)]
    return train(stage, model, {"train_dataset": rows, "data_collator": None}, **changes)


def test_any_module_with_float_inputs(ranks):
    (expected,) = ranks(1).run(train_regressor, None)
    assert_same(ranks(3).run(train_regressor, 3)[0], expected)
    halved = ranks(2).run(train_regressor, 2, bf16=True)[0]
    assert halved["loss"] == pytest.approx(expected["loss"], rel=2e-2)


def predict_labels_in_bf16(problem_type):
    config = make_model("llama").config
    config.num_labels, config.problem_type = 2, problem_type
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    labels = torch.rand(6, 2)
    rows = [{"input_ids": [3, 4, 5], "labels": row.tolist()} for row in labels]
    parts = {"train_dataset": rows, "data_collator": None}
    trainer = make_trainer(2, model, parts, max_steps=1, bf16=True)
    trainer.train()
    assert trainer.predict(rows).label_ids.tolist() == labels.tolist()


@pytest.mark.parametrize("problem_type", ["regression", "multi_label_classification"])
def test_16_bits_do_not_round_labels(ranks, problem_type):
    ranks(1).run(predict_labels_in_bf16, problem_type)


class Scorer(torch.nn.Module):
    """Its floats have names that tell nothing of their use."""

    def __init__(self):
        super().__init__()
        self.net, self.side, self.seen = make_model("mlp"), torch.nn.Linear(2, 3), []

    def forward(self, x, extra, scores):
        self.seen += scores.tolist()
        return {"loss": (self.net(x) + self.side(extra) - scores).square().mean()}


def score_in_bf16(stage):
    model = Scorer()
    rows = [{"x": row[:5], "extra": row[5:7], "scores": row[7:]} for row in torch.randn(6, 10)]
    train(stage, model, {"train_dataset": rows, "data_collator": None}, max_steps=1, bf16=True)
    assert sorted(model.seen) == sorted(row["scores"].tolist() for row in rows)


@pytest.mark.parametrize("stage", [0, 3])
def test_16_bits_round_only_what_enters_a_layer(ranks, stage):
    ranks(1).run(score_in_bf16, stage)


class Mixer(torch.nn.Module):
    """Its later floats meet 16 bits in products, by keyword, and after they were promoted."""

    def __init__(self):
        super().__init__()
        self.attention = torch.nn.MultiheadAttention(2, 1, batch_first=True)
        self.norm = torch.nn.LayerNorm(2)
        self.head = torch.nn.Parameter(torch.ones(2))

    def forward(self, x, memory, edges, labels):
        hidden = self.attention(query=x, key=memory, value=self.norm(input=labels))[0]
        hidden = torch.utils.checkpoint.checkpoint(torch.bmm, edges, hidden, use_reentrant=False)
        return {"loss": ((hidden + memory) @ self.head).float().square().mean()}


def mix(stage, bf16):
    torch.manual_seed(0)
    names = ("x", "memory", "edges", "labels")
    rows = [dict(zip(names, row, strict=True)) for row in torch.randn(12, 4, 2, 2)]
    parts = {"train_dataset": rows, "data_collator": None}
    return train(stage, Mixer(), parts, max_steps=2, bf16=bf16)["loss"]


@pytest.mark.parametrize("stage", [0, 3])
def test_16_bits_take_any_number_of_float_inputs(ranks, stage):
    (expected,) = ranks(1).run(mix, None, False)
    assert ranks(1).run(mix, stage, True)[0] == pytest.approx(expected, rel=2e-2)


def forecast_in_bf16(kind, name, target):
    sizes = {"d_model": 8, "ffn_dim": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.PatchTSTConfig(context_length=8, prediction_length=1, **sizes)
    model, seen = getattr(transformers, kind)(config), []
    model.register_forward_pre_hook(lambda *call: seen.append(call[2][name]), with_kwargs=True)
    rows = [{"past_values": row, name: torch.tensor(target)} for row in torch.randn(6, 8, 1)]
    train(2, model, {"train_dataset": rows, "data_collator": None}, max_steps=1, bf16=True)
    assert seen[0].tolist() == [target] * 6


def test_16_bits_do_not_round_the_targets_of_a_time_series(ranks):
    ranks(1).run(forecast_in_bf16, "PatchTSTForRegression", "target_values", [1001.0])
    ranks(1).run(forecast_in_bf16, "PatchTSTForPrediction", "future_values", [[1001.0]])


class Clipper(transformers.TrainerCallback):
    def __init__(self):
        self.norms = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        norm = self.accelerator.clip_grad_norm_(model.transformer.h.parameters(), 0.05)
        self.norms.append(norm.item())


def train_with_clipper(stage):
    clipper = Clipper()
    trainer = make_trainer(stage, parts={"callbacks": [clipper]}, max_steps=3)
    clipper.accelerator = trainer.accelerator
    trainer.train()
    return {**outcome(trainer), "norms": clipper.norms}


def test_a_callback_clips_as_under_the_plain_trainer(ranks):
    (expected,) = ranks(1).run(train_with_clipper, None)
    assert_same(ranks(2).run(train_with_clipper, 1)[0], expected)


def skip_every_step():
    with pytest.raises(czero.Error, match="all 2 steps were skipped"):
        train(2, max_steps=2, fp16=True, config={"fp16": {"initial_scale_power": 40}})


def test_a_run_without_an_update_is_an_error(ranks):
    ranks(1).run(skip_every_step)


class Recorder(transformers.TrainerCallback):
    """Notes a weight on both sides of each update, freezes it for the fourth, and stops early."""

    def __init__(self):
        self.seen = []

    def on_pre_optimizer_step(self, args, state, control, model, optimizer, **_):
        weight = model.transformer.h[0].mlp.c_fc.weight
        with czero.zero.GatheredParameters(weight):
            self.seen += [weight.sum().item(), optimizer.param_groups[0]["lr"]]

    on_optimizer_step = on_pre_optimizer_step

    def on_step_end(self, args, state, control, model, **_):
        model.transformer.h[0].requires_grad_(state.global_step != 3)
        control.should_training_stop = state.global_step == 5


def train_with_callback(stage):
    recorder = Recorder()
    return {**train(stage, parts={"callbacks": [recorder]}), "seen": recorder.seen}


@pytest.mark.parametrize("stage", [1, 3])
def test_callbacks(ranks, stage):
    (expected,) = ranks(1).run(train_with_callback, None)
    assert_same(ranks(2).run(train_with_callback, stage)[0], expected)


def train_twice(stage):
    trainer = make_trainer(stage)
    trainer.train()
    trainer.optimizer = None if stage is None else trainer.optimizer
    trainer.train()
    return outcome(trainer)


def test_second_train_keeps_the_weights(ranks):
    assert_same(ranks(2).run(train_twice, 3)[0], ranks(1).run(train_twice, None)[0])


def evaluate(stage):
    n_ranks = torch.distributed.get_world_size()
    trainer = make_trainer(stage, per_device_eval_batch_size=6 // n_ranks)
    before = trainer.evaluate(make_rows(12, 1))["eval_loss"]
    trainer.train()
    after = trainer.evaluate(make_rows(12, 1))["eval_loss"]
    predicted = trainer.predict(make_rows(7, 1))
    logits = predicted.predictions[predicted.label_ids >= 0]
    return {"losses": [before, after], "logits": logits.tolist()}


@pytest.mark.parametrize(("stage", "n_ranks"), [(2, 2), (3, 3)])
def test_evaluate_and_predict(ranks, stage, n_ranks):
    assert_same(ranks(n_ranks).run(evaluate, stage)[0], ranks(1).run(evaluate, None)[0])


class Generating(transformers.Seq2SeqTrainer):
    def prediction_step(self, model, inputs, *args, **_):
        """Makes as many tokens as the row has, so that the ranks finish at different times."""
        count = inputs["input_ids"].shape[1]
        return super().prediction_step(
            model, inputs, *args, min_new_tokens=count, max_new_tokens=count
        )


class ShardedGenerating(czero.hf.TrainerMixin, Generating):
    pass


def generate(stage):
    kind = Generating if stage is None else ShardedGenerating
    changes = {"predict_with_generate": True, "per_device_eval_batch_size": 1, "max_steps": 2}
    trainer = make_trainer(stage, "t5", trainer_class=kind, seq2seq=True, **changes)
    trainer.train()
    return trainer.predict(make_rows(4, 1)).predictions


def test_mixin_generates_unevenly_in_stage_3(ranks):
    numpy.testing.assert_equal(ranks(2).run(generate, 3)[0], ranks(1).run(generate, None)[0])


def refuse(message, stage=2, **changes):
    with pytest.raises(czero.Error, match=message):
        train(stage, **changes)


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("fsdp does not work", {"fsdp": True}),
        ("auto_find_batch_size does not work", {"auto_find_batch_size": True}),
        ('optim is "adafactor"', {"optim": "adafactor"}),
        ("is SGD", {"parts": {"optimizer_cls_and_kwargs": (torch.optim.SGD, {})}}),
        ("Lamb", {"config": {"optimizer": {"type": "Lamb"}}}),
        ("use czero.hf.TrainingArguments", {"stage": None, "trainer_class": czero.hf.Trainer}),
        ("no-such.json", {"deepspeed": "no-such.json"}),
        (
            "(?s)train_batch_size is 5.* 12.*gradient_clipping is 2.*max_grad_norm",
            {"config": {"train_batch_size": 5, "gradient_clipping": 2}},
        ),
        (
            "total_num_steps is 9.* 6",
            {"config": {"scheduler": {"type": "linear", "params": {"total_num_steps": 9}}}},
        ),
    ],
)
def test_what_cannot_work_is_refused(ranks, message, changes):
    ranks(2).run(refuse, message, **changes)


def under_launcher(variables, **changes):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(f"ACCELERATE_{name}", value)
        trainer = make_trainer(2, max_steps=1, **changes)
        trainer.train()
        patch.setenv("ACCELERATE_USE_FSDP", "true")
        with pytest.raises(czero.Error, match="ACCELERATE_USE_FSDP"):
            make_arguments(2)
    return trainer.engine.zero_optimization_stage(), trainer.engine.bfloat16_enabled()


def test_launchers_config_and_precision(ranks, tmp_path):
    file = tmp_path / "ds.json"
    file.write_text("{zero_optimization: {stage: 1},  // Not strict JSON.\n}")
    variables = {"USE_DEEPSPEED": "true", "DEEPSPEED_CONFIG_FILE": str(file)}
    variables["MIXED_PRECISION"] = "bf16"
    assert ranks(2).run(under_launcher, variables, deepspeed=None)[0] == (1, True)
    assert ranks(2).run(under_launcher, {}, deepspeed=None)[0] == (2, False)
    assert ranks(2).run(under_launcher, {}, deepspeed=file)[0] == (1, False)


def resolve_offload(folder):
    offload = {"device": "nvme", "nvme_path": str(folder), "ratio": "auto"}
    zero = {"zero_optimization": {"stage": 2, "offload_optimizer": offload}}
    trainer = make_trainer(2, max_steps=1, config=zero)
    trainer.train()
    engine = trainer.engine
    assert engine.config["zero_optimization"]["offload_optimizer"] == offload
    assert engine.zero_nvme_offload_optimizer()
    assert engine.zero_use_cpu_optimizer()
    assert not engine.zero_cpu_offload()


def test_the_trainer_leaves_the_ratio_auto(ranks, tmp_path):
    ranks(1).run(resolve_offload, tmp_path)


class Comparing(transformers.Trainer):
    def __init__(self, model, reference=None, args=None):
        super().__init__(model, args)
        self.reference = reference


class ShardedComparing(czero.hf.TrainerMixin, Comparing):
    pass


def place_default_arguments(folder):
    model, reference = make_model("gpt2"), object()
    with contextlib.chdir(folder):
        for trainer in (
            ShardedComparing(model, reference),
            ShardedComparing(model, reference, None),
        ):
            assert trainer.reference is reference
            assert isinstance(trainer.args, czero.hf.TrainingArguments)


def test_mixin_gives_default_arguments_where_the_trainer_takes_them(ranks, tmp_path):
    ranks(1).run(place_default_arguments, tmp_path)
