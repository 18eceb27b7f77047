import sys
from importlib.util import find_spec

import pytest
import torch
from conftest import ROOT, cpu_backend
from ranks import LOOPBACK, TWO_RANKS


def test_two_ranks_give_the_gradients_of_one_process(project):
    project.write("train.py", TWO_RANKS)
    result = project.run("torchrun", *LOOPBACK, "--nproc-per-node", "2", "train.py")
    assert result.stdout == "ok\nok\n"
    assert result.stderr.count("nccl needs NVIDIA GPUs") == (1 if sys.platform == "linux" else 2)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere each rank speaks for itself")
@pytest.mark.parametrize("variable", ["RANK", "MASTER_PORT"])
def test_the_progress_of_a_compilation_is_shown_once_for_a_job(project, variable):
    rank = """
        import os, sys
        from devshim.compile import progress
        progress.PATIENCE_SECONDS = 0
        with progress.Progress("f") as shown:
            shown._timer.join()
        if not sys.argv[1:]:
            assert os.spawnv(os.P_WAIT, sys.executable, [*sys.orig_argv, "second"]) == 0
    """
    result = project.command(sys.executable, project.write("rank.py", rank), env={variable: "1"})
    assert result.stderr == "devshim: choosing an engine for f: reading it\n"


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


@cpu_backend
@pytest.mark.parametrize("ranks", ["gpu", "2"])
def test_the_first_fsdp_gives_the_weights_of_one_process(project, ranks):
    result = project.run("torchrun", *LOOPBACK, "--nproc-per-node", ranks, ROOT / "tests/programs/fsdp_ranks.py")
    assert result.stdout == "ok\n" * (2 if ranks == "2" else 1)


@cpu_backend
@pytest.mark.skipif(torch.__version__ < "2.6", reason="it uses the later names of DTensor and fully_shard")
def test_random_shards_differ_and_a_sharded_step_is_replayed(project):
    result = project.run("torchrun", *LOOPBACK, "--nproc-per-node", "2", ROOT / "tests/programs/sharded_ranks.py")
    assert result.stdout == "ok\n" * 2


@cpu_backend
@pytest.mark.slow
@pytest.mark.skipif(not find_spec("accelerate"), reason="it needs the libraries of the test extra")
def test_trainer_with_the_first_fsdp_gives_the_weights_of_one_process(project):
    import torch
    from safetensors.torch import load_file

    program = ROOT / "tests/programs/trainer_ranks.py"
    project.run(program, "one")
    project.run("torchrun", *LOOPBACK, "--nproc-per-node", "2", program, "two")
    torch.testing.assert_close(*(load_file(project.folder / name / "model.safetensors") for name in ("one", "two")))


@cpu_backend
@pytest.mark.skipif(not find_spec("deepspeed"), reason="it needs deepspeed")
def test_deepspeed_gives_the_weights_of_one_process(project):
    result = project.run("torchrun", *LOOPBACK, "--nproc-per-node", "2", ROOT / "tests/programs/deepspeed_ranks.py")
    assert result.stdout.count("ok\n") == 2
