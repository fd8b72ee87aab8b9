"""DDP, tuned live. With a service running: torchrun --nproc-per-node 8 examples/ddp.py

Without GPUs it trains on gloo, and the hook finds no NCCL to tune.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from nccl_tuner import Hook

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=5000)
parser.add_argument("--width", type=int, default=2048)
parser.add_argument("--shadow", action="store_true", help="measure, and change nothing")
options = parser.parse_args()

hook = Hook("ddp-example", shadow=options.shadow)  # On every rank, before the process group.

device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

layers = [torch.nn.Linear(options.width, options.width) for _ in range(8)]
model = DistributedDataParallel(torch.nn.Sequential(*layers).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for _ in range(options.steps):
    loss = model(torch.randn(64, options.width, device=device)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    hook.step()

hook.close()
if dist.get_rank() == 0:
    print(f"trained for {options.steps} steps, to a loss of {loss.item():.3g}")
dist.destroy_process_group()
