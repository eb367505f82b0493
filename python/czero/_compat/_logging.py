"""The logger that scripts borrow from DeepSpeed. czero's own notices are warnings."""

import logging
import sys
from collections.abc import Container

import torch.distributed as dist

logger = logging.getLogger("DeepSpeed")
if not logger.handlers:
    logger.addHandler(logging.StreamHandler(sys.stdout))
    logger.setLevel(logging.WARNING)
    logger.propagate = False


def log_dist(message: str, ranks: Container[int] | None = None, level: int = logging.INFO) -> None:
    """Logs on those ranks, or with -1 among them on all."""
    rank = dist.get_rank() if dist.is_initialized() else -1
    if rank == -1 or (ranks is not None and (rank in ranks or -1 in ranks)):
        logger.log(level, "[Rank %d] %s", rank, message)
