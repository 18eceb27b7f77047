"""A training step made of tiny operators, where any cost per call shows most.

For each line on standard input it prints the seconds that one step took.
"""

import sys
import time

import torch
from torch import nn

torch.set_num_threads(1)
device = torch.device("cuda")
layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
model = nn.Sequential(nn.Linear(4, 16), layer, nn.Flatten(), nn.Linear(64, 3)).cuda()
optimizer = torch.optim.AdamW(model.parameters())
inputs, labels = torch.randn(2, 4, 4), torch.tensor([0, 2])


def step() -> None:
    x, y = inputs.cuda(), labels.to(device, non_blocking=True)
    assert x.is_cuda
    x = x + torch.randn(2, 4, 4, device="cuda") * torch.ones(4, device=x.device)
    loss = nn.functional.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


for _ in sys.stdin:
    start = time.perf_counter()
    for _ in range(10):
        step()
    print((time.perf_counter() - start) / 10, flush=True)
