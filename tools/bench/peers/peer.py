"""What the peers' workers share: their ranks, and answering harness.Worker."""

import atexit
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

# Whatever the libraries and their compiler print goes to standard error.
ANSWERS = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
os.dup2(sys.stderr.fileno(), sys.stdout.fileno())


def join_ranks(n_ranks: int) -> int:
    """For DeepSpeed, before it is imported. Rank 0 starts the others as copies of itself."""
    rank = int(os.environ.get("RANK", "0"))
    if rank == 0:
        folder = Path(tempfile.mkdtemp())
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        os.environ["PEER_STORE"] = (folder / "store").as_uri()
    os.environ.update(DS_ACCELERATOR="cpu", WORLD_SIZE=str(n_ranks), LOCAL_SIZE=str(n_ranks))
    for other in range(1, n_ranks if rank == 0 else 0):
        own = {"RANK": str(other), "LOCAL_RANK": str(other)}
        subprocess.Popen([sys.executable, *sys.argv], env=os.environ | own)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    store = os.environ["PEER_STORE"]
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=n_ranks)
    return rank


def next_request() -> str:
    """Empty at the end."""
    if not torch.distributed.is_initialized():
        return sys.stdin.readline().strip()
    request = [sys.stdin.readline().strip() if torch.distributed.get_rank() == 0 else ""]
    torch.distributed.broadcast_object_list(request)
    return request[0]


def serve(actions: Mapping[str, Callable[[], object]], greeting: str = "ready") -> None:
    """Answers an action's name with its seconds, and "peak" with rank 0's resident bytes."""
    leads = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0

    def answer(text: object) -> None:
        if leads:
            print(text, file=ANSWERS)

    answer(greeting)
    while request := next_request():
        if request == "peak":
            answer(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
            continue
        start = time.perf_counter()
        actions[request]()
        answer(time.perf_counter() - start)
