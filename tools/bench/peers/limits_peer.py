"""PyTorch's square matrix products, for limits.py. Usage: limits_peer.py SIDE"""

import sys
from functools import partial

import torch

from peer import serve

side = int(sys.argv[1])
products = {}
for name, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
    a, b, out = torch.randn(3, side, side, dtype=dtype)
    products[name] = partial(torch.mm, a, b, out=out)
serve(products, f"PyTorch {torch.__version__}")
