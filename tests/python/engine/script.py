"""A user's script, for the launchers to start. It fits a line, and rank 0 alone saves it."""

import argparse
import os

import torch

import czero

parser = czero.add_config_arguments(argparse.ArgumentParser())
parser.add_argument("out")
args = parser.parse_args()

torch.manual_seed(0)
model = torch.nn.Linear(2, 1)
engine, optimizer, _, _ = czero.initialize(args=args, model=model, device="cpu")
torch.manual_seed(engine.global_rank)
for step in range(60):
    optimizer.param_groups[0].update(lr=0.3 * (1 - step / 60), weight_decay=0)
    x = torch.randn(32, 2)
    engine.backward((engine(x) - x @ torch.tensor([[2.0], [-3.0]])).square().mean())
    engine.step()
print(f"rank {engine.global_rank} is local rank {os.environ['LOCAL_RANK']}")
if engine.global_rank == 0:
    torch.save({"n_ranks": engine.world_size, "model": model.state_dict()}, args.out)
