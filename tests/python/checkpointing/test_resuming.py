"""A resume that is asked for something new does it, or fails."""

import shutil
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch.optim.lr_scheduler import ExponentialLR, LambdaLR, MultiStepLR, OneCycleLR, SequentialLR
from trainers import make_rows, make_trainer, train

import czero
import training
from training import assert_equal, build, row_loss, start, token_loss, whole_state

SAVING = {"save_strategy": "steps", "save_steps": 2}


def start_with(scheduler=None, **numbers):
    model = build("mlp")
    optimizer = torch.optim.AdamW(model.parameters(), **training.ADAM | numbers)
    return czero.initialize(None, model, optimizer, lr_scheduler=scheduler, config={})[0]


def saved(engine, folder, loss=row_loss, **options):
    training.train(engine, loss, 2)
    engine.save_checkpoint(folder, **options)
    return engine


def resumed_group(folder, scheduler=None, **numbers):
    engine = start_with(scheduler, **numbers)
    engine.load_checkpoint(folder)
    return engine.optimizer.param_groups[0]


def resume_with_new_numbers(folder):
    first = start_with()
    first.optimizer.param_groups[0]["lr"] = 0.003
    saved(first, folder)
    group = resumed_group(folder, weight_decay=0.5)
    assert (group["lr"], group["weight_decay"]) == (0.003, 0.5)
    assert resumed_group(folder, lr=0.02)["lr"] == 0.02

    saved(start_with(lambda o: LambdaLR(o, lambda step: 1 - step / 2)), folder / "lambda")
    longer = resumed_group(folder / "lambda", lambda o: LambdaLR(o, lambda s: 1 - s / 4), lr=0.5)
    assert longer["lr"] == 0.25


def test_new_numbers_hold_and_the_others_are_restored(ranks, tmp_path):
    ranks(1).run(resume_with_new_numbers, tmp_path)


def resume_another_schedule(folder):
    saved(start_with(), folder / "none")
    saved(start_with(lambda o: ExponentialLR(o, 0.5)), folder / "half")
    for name, gamma, rate, message in (
        ("none", 0.5, 0.01, "no state for a scheduler"),
        ("half", 0.9, 0.01, "gamma is 0.9"),
        ("half", 0.5, 0.02, r"lrs is \[0.02\]"),
    ):
        engine = start_with(lambda o, gamma=gamma: ExponentialLR(o, gamma), lr=rate)
        with pytest.raises(czero.Error, match=message):
            engine.load_checkpoint(folder / name)
        assert engine.global_steps == 0
        engine.load_checkpoint(folder / name, load_lr_scheduler_states=False)
        assert (engine.global_steps, engine.get_lr()) == (2, [rate])


def test_a_schedule_that_cannot_go_on_is_an_error(ranks, tmp_path):
    ranks(2).run(resume_another_schedule, tmp_path)


class Decay:
    def __init__(self, length):
        self.length = length

    def __call__(self, step):
        return 1 - step / self.length


def resume_hidden_settings(folder):
    schedules = {
        "gamma": lambda n, o: SequentialLR(o, [ExponentialLR(o, 1), ExponentialLR(o, 1 / n)], [1]),
        "length": lambda n, o: LambdaLR(o, Decay(n)),
        "milestones": lambda n, o: MultiStepLR(o, [n]),
        "end_step": lambda n, o: OneCycleLR(o, 0.01, total_steps=20, pct_start=1 / n),
    }
    for setting, make in schedules.items():
        first = saved(start_with(partial(make, 4)), folder / setting)
        assert resumed_group(folder / setting, partial(make, 4))["lr"] == first.get_lr()[0]
        with pytest.raises(czero.Error, match=f"{setting} is"):
            resumed_group(folder / setting, partial(make, 5))


def test_no_setting_of_a_scheduler_is_undone(ranks, tmp_path):
    ranks(1).run(resume_hidden_settings, tmp_path)


def resume_with_another_batch(folder):
    def start_at(rows, length, is_in_config):
        config = training.config(0) | {"train_micro_batch_size_per_gpu": rows}
        if is_in_config:
            numbers = {"warmup_num_steps": 0, "total_num_steps": length}
            config["scheduler"] = {"type": "linear", "params": numbers}
        own = None if is_in_config else lambda o: LambdaLR(o, lambda step: 1 - step / length)
        return czero.initialize(model=build("mlp"), lr_scheduler=own, config=config)[0]

    for is_in_config in (True, False):
        run = folder / str(is_in_config)
        first = saved(start_at(4, 8, is_in_config), run)
        with pytest.raises(czero.Error, match="took 4 rows and now takes 8"):
            start_at(8, 4, is_in_config).load_checkpoint(run)
        for rows, length, share in ((8, 8, 1), (4, 4, 2 / 3)):
            engine = start_at(rows, length, is_in_config)
            engine.load_checkpoint(run)
            assert engine.get_lr()[0] == pytest.approx(first.get_lr()[0] * share)


def test_a_schedule_rescaled_for_another_batch_is_an_error(ranks, tmp_path):
    ranks(1).run(resume_with_another_batch, tmp_path)


def resume_from_deepspeed(folder):
    trained = Path(__file__).parents[2] / "e2e"
    shutil.copytree(trained / "trainer" / "run" / "checkpoint-7", folder)
    file = folder / "global_step7" / "mp_rank_00_model_states.pt"
    schedule = {"gamma": 0.5, "base_lrs": [0.01], "last_epoch": 7, "_last_lr": [0.01 / 128]}
    extra = {"lr_scheduler": schedule, "epoch": 2, "best": torch.ones(1)}
    torch.save(torch.load(file, weights_only=True) | extra, file)

    model = transformers.AutoModelForCausalLM.from_pretrained(
        trained / "reference" / "gpt2-frozen-embedding" / "model"
    )
    engine, *_ = czero.initialize(
        model=model, lr_scheduler=lambda o: ExponentialLR(o, 0.5), config=training.config(2)
    )
    _, client_state = engine.load_checkpoint(folder)
    assert (engine.lr_scheduler.last_epoch, engine.get_lr()) == (7, [0.01 / 128])
    assert client_state["epoch"] == 2
    with pytest.raises(czero.Error, match="only plain data"):
        float(client_state["best"])


def test_deepspeeds_scheduler_and_client_state_are_restored(ranks, tmp_path):
    ranks(1).run(resume_from_deepspeed, tmp_path / "copy")


def load_a_model_as_a_checkpoint(folder):
    engine = start_with()
    engine.save_16bit_model(folder)
    for place in (folder, folder / "pytorch_model.bin"):
        with pytest.raises(czero.Error):
            engine.load_checkpoint(place)


def test_a_folder_of_weights_is_no_fresh_start(ranks, tmp_path):
    ranks(1).run(load_a_model_as_a_checkpoint, tmp_path)


def resume_on_bases(stage, has_adapter, folder):
    def start_on(name, seed, dtype=torch.float32):
        model = build("llama", seed).to(dtype)
        model.name_or_path = name
        model.model.layers.requires_grad_(False)
        model = peft.get_peft_model(model, peft.LoraConfig(r=2)) if has_adapter else model
        return start(model, stage, bf16={"enabled": True})

    first = saved(start_on("base", 0), folder, token_loss)
    for name in ["other", "base"] if has_adapter else ["other"]:
        other = start_on(name, 1)
        before = whole_state(other)
        with pytest.raises(czero.Error, match=r"another base.* start from base"):
            other.load_checkpoint(folder)
        assert_equal(whole_state(other), before)
    moved = start_on("copy of base", 0, torch.bfloat16)
    moved.load_checkpoint(folder)
    assert_equal(whole_state(moved), whole_state(first))


@pytest.mark.parametrize(("stage", "has_adapter"), [(3, True), (1, False)])
def test_another_base_is_an_error(ranks, tmp_path, stage, has_adapter):
    ranks(2).run(resume_on_bases, stage, has_adapter, tmp_path)


def resume_with_nothing_frozen(folder):
    def start_from(name):
        return start(transformers.AutoModelForCausalLM.from_pretrained(folder / name), 2)

    for name, seed in (("base", 0), ("copy", 0), ("run/other", 1)):
        build("llama", seed).save_pretrained(folder / name)
    first = start_from("base")
    training.train(first, token_loss, 1)
    first.save_pretrained(folder / "run")
    saved(first, folder / "run", token_loss).save_pretrained(folder / "export")
    for name in ("run", "export", "copy"):
        engine = start_from(name)
        engine.load_checkpoint(folder / "run")
        engine.save_checkpoint(folder / "run")
    with pytest.raises(czero.Error, match=r"another base.* start from .*/base,"):
        start_from("run/other").load_checkpoint(folder / "run")


def test_a_runs_own_output_is_not_another_base(ranks, tmp_path):
    ranks(1).run(resume_with_nothing_frozen, tmp_path)


def resume_on_a_replaced_base(has_adapter, name, row, folder):
    def start_anew(seed):
        torch.manual_seed(seed)  # For the head and the added tokens.
        model = transformers.AutoModelForSequenceClassification.from_pretrained(folder / "base")
        model.resize_token_embeddings(training.VOCABULARY + 2, mean_resizing=False)
        return start(peft.get_peft_model(model, peft.LoraConfig(r=2)) if has_adapter else model, 2)

    base = build("llama")
    base.save_pretrained(folder / "base")
    start_anew(0).save_checkpoint(folder / "run")
    start_anew(1).load_checkpoint(folder / "run")
    base.get_parameter(f"model.{name}.weight").data[row] += 0.01
    base.save_pretrained(folder / "base")
    with pytest.raises(czero.Error, match=f"another base.*{name}"):
        start_anew(0).load_checkpoint(folder / "run")


@pytest.mark.parametrize(
    ("has_adapter", "name", "row"),
    [(False, "norm", 0), (True, "layers.0.self_attn.v_proj", -1), (True, "embed_tokens", -4)],
)
def test_one_other_tensor_makes_another_base(ranks, tmp_path, has_adapter, name, row):
    ranks(1).run(resume_on_a_replaced_base, has_adapter, name, row, tmp_path)


def resume_in_the_same_trainer(folder):
    build("llama").save_pretrained(folder / "base")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "base")
    trainer = make_trainer(2, model, output_dir=str(folder / "run"), max_steps=3, **SAVING)
    trainer.train()
    whole = whole_state(trainer.engine)
    trainer.train(str(folder / "run" / "checkpoint-2"))
    assert_equal(whole_state(trainer.engine), whole)


def test_a_model_that_the_run_has_trained_is_not_another_base(ranks, tmp_path):
    ranks(1).run(resume_in_the_same_trainer, tmp_path)


def refuses(message, folder, **changes):
    with pytest.raises(czero.Error, match=message):
        train(2, resume=str(folder), **changes)


def resume_the_trainer(run):
    whole = train(2, output_dir=str(run), **SAVING)
    middle, end = run / "checkpoint-2", run / "checkpoint-6"
    new_rows = {"train_dataset": make_rows(seed=5)}
    refuses("took 12 rows, and now takes 6", middle, gradient_accumulation_steps=1)
    refuses("had 30 rows, and now has 12", middle, parts={"train_dataset": make_rows(12)})
    refuses("other rows", middle, parts=new_rows)
    refuses("seed 42", middle, seed=1)
    refuses("none would follow", end, learning_rate=0.5)
    refuses("none would follow", end, weight_decay=0.5)
    refuses("none would follow", end, num_train_epochs=1)
    refuses("none would follow", end, parts=new_rows, ignore_data_skip=True)

    assert train(2, resume=str(end)) == whole
    assert len(train(2, resume=str(middle), max_steps=2)["loss"]) == 2
    anew = train(2, resume=str(end), parts=new_rows, ignore_data_skip=True, max_steps=7)
    assert len(anew["loss"]) == 7
    longer = {"num_train_epochs": 3, "learning_rate": 0.05}
    rates = train(2, resume=str(end), **longer)["learning_rate"]
    assert rates[6:] == train(None, **longer)["learning_rate"][6:]


def test_the_trainer_follows_new_settings_or_fails(ranks, tmp_path):
    ranks(1).run(resume_the_trainer, tmp_path)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(make_rows())


def resume_unproven_requests(folder):
    def own_rate(rate):
        model = build("gpt2")
        optimizer = torch.optim.AdamW(model.parameters(), lr=rate)
        return {"model": model, "parts": {"optimizers": (optimizer, None)}}

    rows = make_rows(512)
    unsampled = [rows[0], rows[0], *rows[2:]]
    runs = {
        "stream": [{"parts": {"train_dataset": Stream()}}] * 2,
        "rate": [own_rate(0.01), own_rate(0.02)],
        "row": [{"parts": {"train_dataset": data}} for data in (rows, unsampled)],
    }
    for name, (first, second) in runs.items():
        train(2, output_dir=str(folder / name), max_steps=2, **SAVING, **first)
        refuses("none would follow", folder / name / "checkpoint-2", max_steps=2, **second)


def test_a_finished_run_resumes_only_for_the_same_request(ranks, tmp_path):
    ranks(1).run(resume_unproven_requests, tmp_path)


class CountedRows(list):
    n_read = 0

    def __getitem__(self, index):
        self.n_read += 1
        return super().__getitem__(index)


def count_rows_read(stage):
    rows = CountedRows(make_rows())
    train(stage, parts={"train_dataset": rows}, max_steps=1)
    return rows.n_read


def test_the_trainer_reads_no_extra_rows(ranks):
    assert ranks(1).run(count_rows_read, 2) == ranks(1).run(count_rows_read, None)


def resume_without_moments(run):
    train(None, output_dir=str(run / "plain"), max_steps=2, **SAVING)
    refuses(r"optimizer\.pt", run / "plain" / "checkpoint-2")
    train(2, output_dir=str(run), max_steps=2, save_only_model=True, **SAVING)
    refuses("only weights", run / "checkpoint-2")


def test_the_trainer_drops_no_moments(ranks, tmp_path):
    ranks(1).run(resume_without_moments, tmp_path)


def resume_a_moved_run(folder):
    best = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 2, **SAVING}
    best |= {"metric_for_best_model": "score"}
    scores = iter([3, 2, 1, 1])
    best["parts"] = {"compute_metrics": lambda _: {"score": next(scores)}}
    whole = train(2, output_dir=str(folder / "run"), **best)
    run = (folder / "run").rename(folder / "moved")
    assert train(2, resume=str(run / "checkpoint-4"), output_dir=str(run), **best) == whole
    shutil.rmtree(run / "checkpoint-2")
    refuses("best checkpoint", run / "checkpoint-4", output_dir=str(run), **best)


def test_the_best_model_survives_a_resume(ranks, tmp_path):
    ranks(1).run(resume_a_moved_run, tmp_path)
