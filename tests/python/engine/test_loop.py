"""The rest of DeepSpeed's surface: optimizers, schedules, loaders, boundaries and launchers."""

import copy
import gc
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import czero
from training import ADAM, Pair, assert_close, build, config, device, row_loss, start, train


def client_optimizer(kind):
    model = build("mlp")
    twin = copy.deepcopy(model).to(device())
    optimizers = [kind(m.parameters(), **ADAM) for m in (model, twin)]
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(o, 0.05, total_steps=9) for o in optimizers]
    settings = {"gradient_clipping": 0, "zero_optimization": {"stage": 2}}
    engine = czero.initialize(
        None, model, optimizers[0], lr_scheduler=schedulers[0], config=settings
    )[0]
    for step in range(4):
        engine.backward(row_loss(engine, step))
        engine.step()
        row_loss(twin, step).backward()
        optimizers[1].step()
        schedulers[1].step()
        twin.zero_grad()
    assert_close(model.state_dict(), twin.state_dict())
    with pytest.raises(czero.Error, match=r"engine\.step"):
        optimizers[0].step()


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_the_users_optimizer_and_scheduler_decide(ranks, kind):
    ranks(2).run(client_optimizer, kind)


def config_schedule():
    def groups(model):
        return [{"params": model[0].parameters(), "lr": 0.04}, {"params": model[2:].parameters()}]

    schedule = {"type": "linear", "params": {"total_num_steps": 4}}
    pair = Pair(build("mlp"), row_loss, 1, groups, scheduler=schedule)
    scheduler = torch.optim.lr_scheduler.LambdaLR(pair.twin_optimizer, lambda n: 1 - n / 4)
    for _ in range(3):
        assert pair.engine.lr_scheduler.get_last_lr() == pytest.approx(scheduler.get_last_lr())
        pair.train(1)
        scheduler.step()


def test_the_configs_schedule_scales_each_groups_rate(ranks):
    ranks(2).run(config_schedule)


def boundaries():
    pair = Pair(build("mlp"), row_loss, 2, accumulation=3)
    engine, seen = pair.engine, []
    for seed in range(dist.get_rank(), 6, 2):
        engine.backward(row_loss(engine, seed) / 3, scale_wrt_gas=False)
        seen.append(engine.is_gradient_accumulation_boundary())
        if seed < 2:
            pair.step_twin()
        engine.step()
        assert engine.was_step_applied() == seen[-1]
    pair.check()
    assert seen == [False, False, True]
    engine.set_gradient_accumulation_boundary(True)
    engine.backward(row_loss(engine, 0))
    engine.step()
    assert (engine.global_steps, engine.micro_steps, engine.train_batch_size()) == (2, 4, 12)


def test_accumulation_boundaries(ranks):
    ranks(2).run(boundaries)


def load_rows():
    model = build("mlp")
    return list(
        czero.initialize(model=model, config=config(0), training_data=range(8), collate_fn=list)[2]
    )


def test_training_data_is_divided_among_the_ranks(ranks):
    batches = [batch for rank in ranks(2).run(load_rows) for batch in rank]
    assert {len(batch) for batch in batches} == {2}
    assert sorted(row for batch in batches for row in batch) == list(range(8))


def batch_sizes(drops):
    settings = config(0, dataloader_drop_last=drops)
    loader = czero.initialize(model=build("mlp"), config=settings, training_data=range(5))[2]
    return [len(batch) for batch in loader]


@pytest.mark.parametrize(("drops", "sizes"), [(True, [2, 2]), (False, [2, 2, 1])])
def test_a_short_last_batch_is_dropped_if_the_config_says_so(ranks, drops, sizes):
    assert ranks(1).run(batch_sizes, drops) == [sizes]


def lifetimes(stage):
    pair = Pair(build("mlp"), row_loss, stage).train(1)
    engine = start(pair.model, stage)  # It takes the model over.
    pair.check()
    train(engine, row_loss, 1)
    native = weakref.ref(engine._native)
    del pair, engine
    for _ in range(3):
        gc.collect()
    assert native() is None


@pytest.mark.parametrize("stage", [1, 3])
def test_an_engine_can_be_replaced_and_is_freed(ranks, stage):
    ranks(2).run(lifetimes, stage)


def train_without_allowing():
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(torch._C, "_clear_storage_data_ptr_access_error_msg", raising=False)
        Pair(build("mlp"), row_loss, 3).train()


def test_stage_3_on_a_pytorch_that_cannot_allow_a_storage_again(ranks):
    ranks(2).run(train_without_allowing)


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return str(listener.getsockname()[1])


LAUNCHERS = {
    "python": "PYTHON",
    "torchrun": "PYTHON -m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 "
    "--master-port PORT",
    "accelerate": "PYTHON -m accelerate.commands.launch --multi_gpu --gpu_ids 0,1 "
    "--num_processes 2 --main_process_ip 127.0.0.1 --main_process_port PORT",
    "mpirun": "mpirun --allow-run-as-root --oversubscribe --bind-to none -n 2 PYTHON",
}


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_script_starts_under(launcher, tmp_path):
    values = {"PYTHON": sys.executable, "PORT": free_port()}
    command = [values.get(word, word) for word in LAUNCHERS[launcher].split()]
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    (tmp_path / "config.json").write_text(json.dumps(config(3)))
    command += [Path(__file__).with_name("script.py"), tmp_path / "out.pt"]
    command += ["--deepspeed", "--deepspeed_config", tmp_path / "config.json"]
    env = {**os.environ, "MASTER_PORT": values["PORT"], "GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen(command, env=env, start_new_session=True) as process:
        try:
            assert process.wait(180) == 0
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGTERM)
    saved = torch.load(tmp_path / "out.pt")
    assert saved["n_ranks"] == (1 if launcher == "python" else 2)
    torch.testing.assert_close(
        saved["model"]["weight"], torch.tensor([[2.0, -3.0]]), rtol=0, atol=0.05
    )
