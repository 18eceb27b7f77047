"""What torchtitan does with DTensors, on two ranks: random weights, and a whole step in a CUDA graph."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed import tensor as dtensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

dist.init_process_group("nccl")
rank, mesh = dist.get_rank(), init_device_mesh("cuda", (2,))


def of_each_rank(local):
    parts = [torch.empty_like(local) for _ in range(2)]
    dist.all_gather(parts, local)
    return parts


def check_random_tensors():
    torch.manual_seed(rank)  # The first draw takes rank 0's state.
    for placement, are_equal in ((dtensor.Replicate(), True), (dtensor.Shard(0), False)):
        ones = dtensor.ones(8, 8, device_mesh=mesh, placements=[placement])
        drawn = [
            nn.init.normal_(ones.clone()),
            nn.init.normal_(ones.clone()),
            nn.init.trunc_normal_(ones.clone()),
            ones.clone().bernoulli_(0.5),
            torch.rand_like(ones),
            dtensor.randn(8, 8, device_mesh=mesh, placements=[placement]),
        ]
        found = [torch.equal(*of_each_rank(each.to_local())) for each in drawn]
        assert found == [are_equal] * len(drawn), (placement, found)
        assert not torch.equal(drawn[0].to_local(), drawn[1].to_local())
    repeated = []
    for _ in range(2):
        torch.manual_seed(7)
        repeated.append(torch.rand_like(ones).to_local())
    assert torch.equal(*repeated)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(16, 48)

    def forward(self, x, mask):
        return flex_attention(*self.project(x).chunk(3, -1), block_mask=mask)


def check_a_step_in_a_graph():
    torch.manual_seed(0)
    plain = Attention().cuda()
    sharded = fully_shard(copy.deepcopy(plain), mesh=mesh, reshard_after_forward=True)
    mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, 8, 8, device="cuda")
    x = torch.zeros(1, 1, 8, 16, device="cuda")

    def step():
        loss = sharded(x, mask).square().mean()
        loss.backward()
        return functional.all_reduce(loss.detach(), "sum", mesh) / 2

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss = step()
    for _ in range(2):
        batch = torch.randn(2, 1, 8, 16, device="cuda")
        x.copy_(batch[rank])
        sharded.zero_grad(set_to_none=False)
        graph.replay()
        plain.zero_grad()
        expected = nn.functional.scaled_dot_product_attention(*plain.project(batch).chunk(3, -1), is_causal=True)
        expected.square().mean().backward()
        torch.testing.assert_close(loss, expected.square().mean())
        torch.testing.assert_close(sharded.project.weight.grad.full_tensor(), plain.project.weight.grad)


def check_an_exchange_in_a_graph():
    mine, theirs, total = (torch.ones(2, device="cuda") for _ in range(3))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for work in (dist.isend(mine, 1 - rank), dist.irecv(theirs, 1 - rank)):
            work.wait()
        dist.all_reduce(total)
        found = theirs + total
    assert total.tolist() == [1, 1]  # Capture runs nothing.
    mine.fill_(10 * rank)
    graph.replay()
    assert found.tolist() == [10 * (1 - rank) + 2] * 2


check_random_tensors()
check_an_exchange_in_a_graph()
check_a_step_in_a_graph()
print("ok\n", end="")
dist.destroy_process_group()
