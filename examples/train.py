"""A small classifier written for an NVIDIA GPU, with no fallback. Run it with `devshim run`."""

import torch
from torch import nn

assert torch.cuda.is_available(), "this program needs an NVIDIA GPU"
torch.manual_seed(0)
torch.cuda.manual_seed_all(0)
print("training on", torch.cuda.get_device_name(0))


def spirals(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Points on three interleaved arms, each labelled with its arm."""
    arm = torch.randint(3, (count,), device="cuda")
    radius = torch.rand(count, device="cuda")
    angle = 5 * radius + arm * 2 * torch.pi / 3 + 0.15 * torch.randn(count, device="cuda")
    return radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1), arm


model = nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 3)).cuda()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
test_points, test_arms = spirals(2000)
start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

start.record()
for step in range(301):
    points, arms = spirals(256)
    assert points.is_cuda
    loss = nn.functional.cross_entropy(model(points), arms)
    if step % 60 == 0:
        accuracy = (model(test_points).argmax(dim=1) == test_arms).float().mean().item()
        print(f"step {step:3}  loss {loss.item():.3f}  accuracy {accuracy:.0%}")
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
end.record()
torch.cuda.synchronize()
print(f"done in {start.elapsed_time(end) / 1000:.1f} s")
