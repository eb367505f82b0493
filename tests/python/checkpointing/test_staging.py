"""Models that are made in zero.Init, in the time before an engine has them."""

import copy
import socket
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn

import czero
import training
from czero import _staging
from czero._mapped_files import find_place
from czero.zero import GatheredParameters, Init
from training import assert_equal


def make(seed):
    torch.manual_seed(seed)
    wide = nn.Linear(600, 600)
    return nn.Sequential(nn.Linear(5, 600), wide, copy.deepcopy(wide))


def mapped_files(folder):
    """The inodes of this rank's files in the folder."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if str(folder) in line}


def written_on_one_rank(folder, machines, source):
    rank = dist.get_rank()
    with Init(folder=folder):
        model = make(seed=rank)
    parameters = list(model.parameters())
    with (
        mock.patch.object(socket, "gethostname", lambda: machines[rank]),
        GatheredParameters([None, *parameters[:: -1 if rank else 1]], modifier_rank=source),
    ):
        if rank == source:
            with GatheredParameters(parameters[2], modifier_rank=source):
                model.load_state_dict(make(seed=7).state_dict())
    assert_equal(model.state_dict(), make(seed=7).state_dict())
    files = mapped_files(folder)

    dist.barrier()
    model[1].weight.data += rank + 1  # Stays on this rank, until initialize takes rank 0's.
    dist.barrier()
    expected = make(seed=7)
    assert_equal(model[1].weight.data, expected[1].weight.data + (rank + 1))
    expected[1].weight.data += 1
    engine = training.start(model, 3)
    assert_equal(engine.module.state_dict(), expected.state_dict())
    assert not mapped_files(folder)
    return files


@pytest.mark.parametrize(("machines", "source"), [("aaa", 0), ("aaa", 1), ("abb", 2)])
def test_a_write_reaches_all_ranks_through_one_file_a_machine(ranks, tmp_path, machines, source):
    files = ranks(3).run(written_on_one_rank, tmp_path, machines, source)
    assert [len(each) for each in files] == [2, 2, 2]
    assert files[1] == files[2]
    assert (files[0] == files[1]) == (machines[0] == machines[1])
    assert not list(tmp_path.iterdir())


def loaded_from_a_file(folder, change):
    """Returns the names of the files that the large weights lie in, and the later writes."""
    rank, stored, expected = dist.get_rank(), folder / "model.safetensors", make(seed=7)
    with Init(folder=folder):
        model = make(seed=rank)
    with GatheredParameters(model.parameters(), modifier_rank=0):
        if rank == 0:
            state = load_file(stored)
            state["1.weight"][-1, -1] += change == "before the copy"
            model.load_state_dict(state)
            model[1].weight.data[-1, -1] += change == "in the block"
    expected[1].weight.data[-1, -1] += change in ("before the copy", "in the block")
    assert_equal(model.state_dict(), expected.state_dict())
    places = [find_place(model[index].weight) for index in (1, 2)]
    assert model[2].weight.untyped_storage().nbytes() == model[2].weight.nbytes

    if change == f"later on rank {rank}":
        model[1].weight.data[-1, -1] += 1
    expected[1].weight.data[-1, -1] += change == "later on rank 0"
    with mock.patch.object(_staging, "_write", wraps=_staging._write) as write:
        engine = training.start(model, 3)
    assert_equal(engine.module.state_dict(), expected.state_dict())
    assert_equal(load_file(stored), make(seed=7).state_dict())
    return [place and Path(place.path).name for place in places], write.call_count


@pytest.mark.parametrize(
    "change", ["none", "before the copy", "in the block", "later on rank 0", "later on rank 1"]
)
def test_only_what_differs_from_its_file_is_written(ranks, tmp_path, change):
    save_file(make(seed=7).state_dict(), tmp_path / "model.safetensors")
    first = None if change in ("before the copy", "in the block") else "model.safetensors"
    names = [first, "model.safetensors"]
    n_writes = int(change == "later on rank 0")
    assert ranks(2).run(loaded_from_a_file, tmp_path, change) == [(names, n_writes), (names, 0)]


def private_memory_nbytes():
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["RssAnon"].split()[0]) << 10


def loaded_as_by_transformers(folder):
    with Init(folder=folder), mock.patch.object(_staging, "_is_filled_later", lambda: True):
        weights = nn.ParameterList(nn.Parameter(torch.empty(10 << 20)) for _ in range(4))
    state, before = weights.state_dict(), private_memory_nbytes()
    for weight in weights:
        with GatheredParameters(weight, modifier_rank=0), torch.no_grad():
            weight.copy_(torch.ones(()).expand(weight.shape))
    assert private_memory_nbytes() - before < state["0"].nbytes
    assert all(weight[-1] == 1 for weight in weights)


def test_a_state_dict_from_before_the_load_keeps_no_weight_in_ram(ranks, tmp_path):
    ranks(2).run(loaded_as_by_transformers, tmp_path)


def unusual_blocks(folder):
    rank = dist.get_rank()
    (folder := folder / str(rank)).mkdir()
    with Init(folder=folder):
        model = make(seed=rank)
    unlike = GatheredParameters(model[rank].weight, modifier_rank=0)
    with pytest.raises(czero.Error, match="same parameters on all ranks"), unlike:
        pass
    alike = GatheredParameters(model[0].weight, modifier_rank=0)
    with pytest.raises(Exception, match="division by zero"), alike:
        model[0].weight.data *= rank / rank

    folder.rmdir()
    with pytest.warns(match="set TMPDIR"), GatheredParameters(model[1].weight, modifier_rank=0):
        pass
    assert_equal(model[1].weight.data, make(seed=0)[1].weight.data)

    plain = make(seed=rank)
    with GatheredParameters(plain.parameters(), modifier_rank=0):
        pass
    assert_equal(plain.state_dict(), make(seed=rank).state_dict())


def test_failures_reach_all_ranks_and_ram_stands_in_for_a_file(ranks, tmp_path):
    ranks(2).run(unusual_blocks, tmp_path)
