"""Ranks that start once, and then run the functions that tests send them."""

import contextlib
import gc
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
import warnings
from multiprocessing import forkserver
from multiprocessing.connection import wait
from unittest import mock

from czero._run import _command

# Imported once, in the process from which all ranks are forked.
PRELOADED = [
    "peft",
    "transformers.trainer",
    *(f"transformers.models.{m}.modeling_{m}" for m in ("gpt2", "llama", "roberta", "t5")),
]


def serve(connection, rank, n_ranks, store, share_gpu):
    import torch

    import czero

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(n_ranks))
    os.environ.update(LOCAL_WORLD_SIZE=str(n_ranks), GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    if share_gpu:
        # NCCL lets ranks share a GPU if it takes them for different hosts.
        os.environ.update(LOCAL_RANK="0", NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo")
    elif torch.cuda.device_count() < n_ranks:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    czero.init_distributed(init_method=f"file://{store}")
    gc.freeze()
    while True:
        gc.collect()  # The last function's engines, with their threads and connections.
        function, args, kwargs = connection.recv()
        try:
            with warnings.catch_warnings():
                connection.send((function(*args, **kwargs), None))
        except BaseException:
            connection.send((None, f"on rank {rank}:\n{traceback.format_exc()}"))


class Workers:
    """They use GPUs if there is one for each, or with `share_gpu` all the first if there is any.

    After a failure, the next run starts new ones.
    """

    def __init__(self, n_ranks, share_gpu=False):
        self.n_ranks = n_ranks
        self.share_gpu = share_gpu
        self.processes = []

    def start(self):
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Imports must not start CUDA.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
        self.folder = tempfile.TemporaryDirectory()
        self.connections = []
        for rank in range(self.n_ranks):
            ours, theirs = context.Pipe()
            args = (theirs, rank, self.n_ranks, f"{self.folder.name}/store", self.share_gpu)
            self.processes.append(context.Process(target=serve, args=args))
            self.processes[-1].start()
            self.connections.append(ours)
            theirs.close()

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        if self.processes:
            self.folder.cleanup()
        self.processes = []

    def run(self, function, *args, timeout=120, **kwargs):
        """Calls a module's function on every rank, and returns their results in rank order."""
        if not self.processes:
            self.start()
        try:
            for connection in self.connections:
                connection.send((function, args, kwargs))
            return self.collect(time.monotonic() + timeout)
        except BaseException:
            self.stop()
            raise

    def collect(self, deadline):
        results = {}
        while waiting := [c for c in self.connections if c not in results]:
            ready = wait(waiting, deadline - time.monotonic())
            assert ready, f"ranks {[self.connections.index(c) for c in waiting]} did not finish"
            for connection in ready:
                results[connection], failure = connection.recv()
                if failure:
                    raise AssertionError(failure)
        return [results[connection] for connection in self.connections]


class WorkersUnderRun(Workers):
    """Ranks as `czero run` starts them: `deepspeed` is czero.

    Libraries look for DeepSpeed as they are imported, so these are forked from another process.
    """

    server = forkserver.ForkServer()
    server.set_forkserver_preload(PRELOADED)

    def start(self):
        connect = self.server.connect_to_new_process
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.dict(os.environ, _command.variables(os.environ)))
            stack.enter_context(mock.patch.object(sys, "path", [str(_command.PACKAGES), *sys.path]))
            stack.enter_context(mock.patch.object(forkserver, "connect_to_new_process", connect))
            super().start()
