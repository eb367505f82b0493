"""Which GPU a rank takes, and where it looks for rank 0, under each launcher."""

import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import czero
from czero import _initialize, distributed
from czero._ffi._native import Native
from training import build, config

# Task 3 of 4, the second on the second of two nodes, in an allocation of 8 tasks a node.
SRUN = (
    "SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=4 SLURM_LOCALID=1 SLURM_STEP_NUM_NODES=2 "
    "SLURM_STEP_NODELIST=gpu[03-04] SLURM_NTASKS_PER_NODE=8 SLURM_JOB_ID=7 SLURM_STEP_ID=0"
)
# What a launcher's ranks inherit from its daemon, which Slurm started on that node.
DAEMON = (
    "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 SLURM_LOCALID=0 SLURM_STEP_NUM_NODES=1 "
    "SLURM_STEP_NODELIST=gpu04"
)
OPEN_MPI = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1"
PMI = "PMI_RANK=3 PMI_SIZE=4"


def connect(variables, n_gpus=4, **arguments):
    """Returns the environment that init_distributed leaves, with the GPU that it took."""
    with (
        mock.patch.dict(os.environ, (word.split("=") for word in variables.split()), clear=True),
        mock.patch.multiple(dist, is_initialized=lambda: False, init_process_group=mock.Mock()),
        mock.patch.multiple(torch.cuda, is_available=lambda: True, device_count=lambda: n_gpus),
        mock.patch.object(torch.cuda, "set_device") as set_device,
    ):
        czero.init_distributed(**arguments)
        return SimpleNamespace(**os.environ, gpu=set_device.call_args.args[0])


@pytest.mark.parametrize(
    ("variables", "address"),
    [
        (SRUN, "gpu03"),
        (f"{SRUN} {PMI}", "gpu03"),
        (f"{SRUN} RANK=3 WORLD_SIZE=4", "gpu03"),
        (f"{SRUN} SLURM_STEP_NUM_NODES=1 SLURM_NTASKS_PER_NODE=1", "127.0.0.1"),
        (f"{DAEMON} RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 MASTER_ADDR=given", "given"),
        (f"{DAEMON} {OPEN_MPI} OMPI_COMM_WORLD_LOCAL_SIZE=4", "127.0.0.1"),
        (f"{DAEMON} {PMI} MPI_LOCALRANKID=1 MPI_LOCALNRANKS=4", "127.0.0.1"),
        ("RANK=3 WORLD_SIZE=4 LOCAL_RANK=1", "127.0.0.1"),
    ],
)
def test_a_rank_finds_its_gpu_and_rank_0(variables, address):
    found = connect(variables)
    assert (found.RANK, found.WORLD_SIZE, found.LOCAL_RANK, found.gpu) == ("3", "4", "1", 1)
    assert address == found.MASTER_ADDR


@pytest.mark.parametrize(
    "variables",
    [f"{DAEMON} {OPEN_MPI} OMPI_COMM_WORLD_LOCAL_SIZE=2", f"{DAEMON} {PMI}", PMI],
)
def test_an_address_that_no_launcher_gives_is_not_guessed(variables):
    with pytest.raises(czero.errors.ConfigError, match="MASTER_ADDR is not set"):
        connect(variables)


@pytest.mark.parametrize(("n_visible", "gpu"), [(1, 0), (2, 1), (4, 3)])
def test_a_task_may_see_only_its_own_gpus(n_visible, gpu):
    assert connect(f"{SRUN} SLURM_LOCALID=3", n_visible).gpu == gpu


def test_each_of_slurms_steps_has_its_own_port():
    changes = ["", "SLURM_JOB_ID=8", "SLURM_STEP_ID=1"]
    ports = [connect(f"{SRUN} {change}").MASTER_PORT for change in changes]
    assert len(set(ports)) == len(changes)
    assert ports[0] == connect(f"{SRUN} SLURM_PROCID=0 SLURM_LOCALID=0").MASTER_PORT
    assert connect(f"{SRUN} MASTER_PORT=5").MASTER_PORT == "5"
    assert connect(SRUN, distributed_port=6).MASTER_PORT == "6"
    assert connect("RANK=0 WORLD_SIZE=2 LOCAL_RANK=0").MASTER_PORT == "29500"


def test_slurms_first_host():
    lists = ["a", "a1,b", "gpu[03-05,9],cpu1", "r[1,2]n[7-8]"]
    assert list(map(distributed.first_host, lists)) == ["a", "a1", "gpu03", "r1n7"]


def on_host(hosts):
    return mock.patch("socket.gethostname", return_value=hosts[dist.get_rank()])


def find_local_rank(hosts):
    with (
        on_host(hosts),
        mock.patch.dict(os.environ),
        mock.patch.multiple(dist, is_initialized=lambda: False, init_process_group=mock.Mock()),
    ):
        del os.environ["LOCAL_RANK"]
        czero.init_distributed("gloo")
        return os.environ["LOCAL_RANK"]


def test_ranks_count_themselves_if_no_launcher_does(ranks):
    assert ranks(3).run(find_local_rank, "aba") == ["0", "0", "1"]


def open_gpus(hosts, model_gpus, device):
    """Returns the GPU that initialize opens. The engine then runs on the CPU."""
    parameter = SimpleNamespace(is_cuda=True, device=f"cuda:{model_gpus[dist.get_rank()]}")
    on_gpu = SimpleNamespace(parameters=lambda: [parameter])
    choose = _initialize._choose_gpu
    with (
        on_host(hosts),
        mock.patch.object(_initialize, "_choose_gpu", lambda _, device: choose(on_gpu, device)),
        mock.patch.object(torch.cuda, "device_count", lambda: 4),
        mock.patch.object(torch.cuda, "get_device_properties", lambda i: SimpleNamespace(uuid=i)),
        mock.patch.object(Native, "open_gpu") as open_gpu,
    ):
        czero.initialize(model=build("mlp"), config=config(2), device=device)
    return open_gpu.call_args.args[0]


@pytest.mark.parametrize(
    ("hosts", "model_gpus", "device", "gpus"),
    [
        ("aaa", [0, 0, 0], None, [0, 1, 2]),  # model.cuda()
        ("aba", [0, 3, 0], None, [0, 3, 1]),
        ("aaa", [3, 2, 0], None, [3, 2, 0]),  # The script's own order.
        ("aaa", [0, 0, 0], "cuda:1", [1, 1, 1]),  # Which the library then refuses.
    ],
)
def test_models_on_one_gpu_move_apart(ranks, hosts, model_gpus, device, gpus):
    assert ranks(3).run(open_gpus, hosts, model_gpus, device) == gpus
