"""PyTorch's square matmuls, for limits.py. Usage: limits_peer.py SIDE"""

import sys
from functools import partial

import torch

from peer import serve

side = int(sys.argv[1])
matmuls = {}
for name, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
    a, b, out = torch.randn(3, side, side, dtype=dtype)
    matmuls[name] = partial(torch.mm, a, b, out=out)
serve(matmuls, f"PyTorch {torch.__version__}")
