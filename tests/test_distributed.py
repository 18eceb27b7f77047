import re

import pytest
from conftest import cpu_backend

TWO_RANKS = """
import copy, os, torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

rank = int(os.environ["LOCAL_RANK"])
assert torch.cuda.is_available() and dist.is_nccl_available()
torch.cuda.set_device(rank)
dist.init_process_group(backend="nccl", device_id=torch.device("cuda", rank))
torch.manual_seed(0)
whole = nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.ReLU(), nn.Flatten(), nn.Linear(12, 1)).cuda()
x = torch.randn(8, 2, 5, device="cuda") + 3
model = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(whole))
model = nn.parallel.DistributedDataParallel(model.to(rank), device_ids=[rank], output_device=rank)

# The ranks' batches differ in size. DDP averages over ranks, so each sums and divides by half of 8.
(model(x.split([3, 5])[rank]).square().sum() / 4).backward()
whole(x).square().mean().backward()
torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in whole.parameters()])
torch.testing.assert_close(model.module.state_dict(), whole.state_dict())
torch.testing.assert_close(model.eval()(x), whole.eval()(x))

group = dist.new_group([0, 1], backend=dist.Backend.NCCL)
dist.barrier(device_ids=[rank])
mine = torch.full((2,), float(rank), device="cuda")

def filled(shape, collective, *arguments, **options):
    out = torch.empty(shape, device="cuda")
    collective(out, *arguments, **options)
    return out.tolist()

assert filled(4, dist.all_gather_into_tensor, mine) == [0, 0, 1, 1]
assert filled((2, 2), dist.all_gather_into_tensor, mine) == [[0, 0], [1, 1]]
assert filled(1, dist.reduce_scatter_tensor, mine) == [1]
assert filled(1, dist.reduce_scatter_tensor, mine, op=dist.ReduceOp.AVG) == [0.5]
assert filled(1, dist.reduce_scatter, list(mine.split(1))) == [1]
assert filled(2, dist.all_to_all_single, mine) == [0, 1]
assert filled(2, lambda out: dist.all_to_all(list(out.split(1)), list(mine.split(1)))) == [0, 1]
dist.all_reduce(mine, op=dist.ReduceOp.AVG, group=group, async_op=True).wait()
assert mine.tolist() == [0.5, 0.5]
assert filled(2, dist.reduce_scatter_tensor, torch.stack([mine, mine])) == [1, 1]
assert filled(3, lambda out: dist.all_gather(list(out.split([1, 2])), mine[: rank + 1] + 1)) == [1.5, 1.5, 1.5]
gathered = [None, None]
dist.all_gather_object(gathered, rank)
assert gathered == [0, 1] and torch.cuda.current_device() == rank
assert dist.device_mesh.init_device_mesh("cuda", (2,)).size() == 2

def line(**options):
    layer = nn.Linear(1, 1, bias=False).cuda()
    nn.init.ones_(layer.weight)
    return nn.parallel.DistributedDataParallel(layer, device_ids=[rank], **options)

def summing_hook(calls, bucket):
    calls.append([gradient.shape for gradient in bucket.gradients()])
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0] + mine[:1])

calls = []
for state, hook, expected in ((None, default_hooks.fp16_compress_hook, 1.5), (calls, summing_hook, 3.5)):
    model = line()
    model.register_comm_hook(state, hook)
    model(torch.tensor([rank + 1.0])).backward()  # DDP moves its inputs.
    assert model.module.weight.grad.item() == expected
assert calls == [[(1, 1)]]

for by_all, expected in ((True, 1.5 + 1), (False, 1.5 + 2)):
    model = line()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    with model.join(divide_by_initial_world_size=by_all):
        for _ in range(rank + 1):
            optimizer.zero_grad()
            model(torch.tensor([rank + 1.0]).cuda()).backward()
            optimizer.step()
    assert model.module.weight.item() == 1 - expected
os.write(1, b"ok\\n")
dist.all_reduce(torch.ones(1).cuda())
"""
LOOPBACK = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]


def test_two_ranks_give_the_gradients_of_one_process(project):
    project.write("train.py", TWO_RANKS)
    result = project.run("torchrun", *LOOPBACK, "--nproc-per-node", "2", "train.py")
    assert result.stdout == "ok\nok\n"
    assert result.stderr.count("nccl needs NVIDIA GPUs") == 2


def test_torchrun_counts_devshims_devices(project):
    project.write("train.py", "import os; print(os.environ['WORLD_SIZE'])")
    assert project.run("torchrun", *LOOPBACK, "--nproc-per-node", "gpu", "train.py").stdout == "1\n"


@pytest.mark.parametrize("backend", ["NCCL", "cuda:nccl,cpu:gloo"])
def test_a_program_that_spawns_one_worker_for_each_gpu(project, backend):
    result = project.script(f"""
        import pathlib, torch, torch.distributed as dist

        def worker(gpu):
            dist.init_process_group("{backend}", pathlib.Path("store").absolute().as_uri(), rank=gpu, world_size=1)
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.SyncBatchNorm(2).cuda(gpu), [gpu])
            print(model(torch.tensor([[1.0, 5], [3, 9]]).cuda(gpu)).round().tolist())
            dist.destroy_process_group()

        if __name__ == "__main__":
            torch.multiprocessing.spawn(worker, nprocs=torch.cuda.device_count())
    """)
    assert result.stdout == "[[-1.0, -1.0], [1.0, 1.0]]\n"


FSDP = """
import copy, torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

torch.distributed.init_process_group("nccl")
torch.manual_seed(0)
start, x = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1)), torch.randn(8, 3, device="cuda")

def train(model, clip, scaler):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(3):
        optimizer.zero_grad()
        scaler.scale(model(x).float().square().mean()).backward()
        scaler.unscale_(optimizer)
        clip(0.2)
        scaler.step(optimizer)
        scaler.update()

whole = copy.deepcopy(start).cuda()
train(whole, lambda most: nn.utils.clip_grad_norm_(whole.parameters(), most), torch.amp.GradScaler(enabled=False))
for tolerance, options in (
    (1e-6, dict(auto_wrap_policy=ModuleWrapPolicy([nn.Linear]))),
    (1e-6, dict(device_id=torch.cuda.current_device(), sync_module_states=True, use_orig_params=True)),
    (1e-6, dict(device_id=torch.device("cuda:0"), cpu_offload=fsdp.CPUOffload(offload_params=True))),
    (1e-3, dict(mixed_precision=fsdp.MixedPrecision(torch.float16))),
):
    model = fsdp.FullyShardedDataParallel(copy.deepcopy(start).cuda(), **options)
    train(model, model.clip_grad_norm_, ShardedGradScaler(init_scale=256))
    to_host = fsdp.FullStateDictConfig(offload_to_cpu=True, rank0_only=True)
    with model.state_dict_type(model, fsdp.StateDictType.FULL_STATE_DICT, to_host):
        snapshot = model.state_dict()
    model.load_state_dict(start.state_dict())
    torch.testing.assert_close(dict(snapshot), dict(whole.state_dict()), atol=tolerance, rtol=0)
print("ok")
"""


@cpu_backend
def test_the_first_fsdp_trains_on_one_rank_and_refuses_more(project):
    project.write("train.py", FSDP)
    assert project.run("torchrun", *LOOPBACK, "--nproc-per-node", "gpu", "train.py").stdout == "ok\n"
    error = project.run("torchrun", *LOOPBACK, "--nproc-per-node", "2", "train.py", check=False).stderr
    assert re.search(r"train.py:\d+: FullyShardedDataParallel cannot shard between ranks .*; start one process", error)
