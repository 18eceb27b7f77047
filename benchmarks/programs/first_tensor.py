"""Prints a line as soon as it has a tensor on the device, and then waits."""

import sys

import torch

print(torch.ones(1).cuda().item(), flush=True)
sys.stdin.read()
