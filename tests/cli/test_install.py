"""`devshim install`, with the real pip and small wheels."""

import functools
import hashlib
import http.server
import json
import os
import tarfile
import threading
from pathlib import Path

import pytest
from installing import Environment, write_wheel
from machines import ROCM_6_4, RX_7900
from packaging.requirements import Requirement

from devshim.cli.install import lists
from devshim.cli.install.policy import best_match, name_in_address
from devshim.cli.scan.command import rulebook
from devshim.core.options import Options
from devshim.errors import UsageError
from devshim.hardware.machine import Machine

pytestmark = pytest.mark.skipif(os.name != "posix", reason="Windows has no such files")
SETUP = """
    import torch
    from setuptools import setup
    from torch.utils.cpp_extension import CUDA_HOME, BuildExtension, CUDAExtension
    open("built_with.py", "w").write(f"facts = {torch.__version__, CUDA_HOME}")
    setup(
        name="raster", version="1", py_modules=["built_with"], install_requires=["torch==2.1"],
        ext_modules=[CUDAExtension("raster_cuda", ["raster.cu"])], cmdclass={"build_ext": BuildExtension},
    )
"""


@pytest.fixture
def env(tmp_path, project):
    return Environment(tmp_path / "environment", project)


@pytest.fixture
def index(tmp_path):
    """A server of the folder `index.folder`, which notes what it is asked for."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            server.asked.append(self.path)

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path / "index"))
    server.folder, server.asked, server.url = tmp_path / "index", [], f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def said(result):
    lines = [line.removeprefix("devshim: ") for line in result.stderr.splitlines() if line.startswith("devshim: ")]
    return [line for line in lines if not line.startswith("using ")]


def test_a_project_for_nvidia(env, project):
    env.has_torch("2.8.0+rocm6.4", "sympy>=1.13")
    env.has("sympy", "1.14")
    for offered in (
        ("torch", "2.1.0"),
        ("torchvision", "0.16.0", "torch==2.1.0"),
        ("torchvision", "0.23.0", "torch==2.8.0"),
        ("torchvision", "0.23.0+rocm6.4", "torch==2.8.0"),
        ("sympy", "1.12"),
        ("faiss-cpu", "1.9"),
        ("tqdm", "4"),
        ("trainer", "1", "torch<2.2", "nvidia-nccl-cu12", "xformers; extra == 'fast'", "cupy; extra == 'other'"),
        # The resolver tries this one first.
        ("trainer", "2", "tensorrt", "tqdm>=5"),
    ):
        env.offer(*offered)
    text = "torch==2.1.0+cu121  # café\r\ntorchvision==0.16.0\r\nflash_attn>=2\r\n-r more/base.txt\r\ntrainer[fast]\r\n"
    project.write("requirements.txt", text.encode("cp1252"))
    project.write("more/base.txt", "sympy==1.12\nfaiss-gpu==1.7.2\ntqdm\napex; python_version < '3'".encode("utf-16"))
    before, files = env.installed(), {path: path.read_bytes() for path in project.folder.rglob("*.txt")}
    changes = [
        "torch==2.1.0+cu121 is left out: it would replace torch 2.8.0+rocm6.4, which is kept",
        "torchvision==0.16.0 becomes torchvision==0.23.0+rocm6.4: it must be built for torch 2.8.0+rocm6.4",
        "flash_attn>=2 is left out: it needs CUDA, and devshim supplies what stands in for it",
        "sympy==1.12 is left out: it would break torch, which needs sympy>=1.13",
        "faiss-gpu==1.7.2 becomes faiss-cpu: it is the build for CUDA",
        "torch<2.2 (from trainer) is left out: it would replace torch 2.8.0+rocm6.4, which is kept",
        "nvidia-nccl-cu12 (from trainer) is left out: it is of use only with an NVIDIA GPU",
        "xformers (from trainer) is left out: it needs CUDA, and devshim supplies what stands in for it",
    ]
    assert sorted(said(env.install("--dry-run", "-r", "requirements.txt"))) == sorted(changes)
    assert env.installed() == before
    result = env.install("-r", "requirements.txt")
    assert sorted(said(result)) == sorted(changes) and "ERROR" not in result.stderr
    added = {"torchvision": "0.23.0+rocm6.4", "faiss-cpu": "1.9", "tqdm": "4", "trainer": "1"}
    assert env.installed() == before | added
    assert {path: path.read_bytes() for path in project.folder.rglob("*") if path.is_file()} == files


def test_no_option_and_no_file_replaces_torch(env, project):
    env.has_torch("2.8.0")
    env.has("torchvision", "0.23.0", "torch==2.8.0")
    env.offer("torchvision", "0.24.0", "torch==2.9.0")
    env.offer("timm", "1", "torch", "torchvision")
    project.write("constraints.txt", "torch==2.9.0")
    arguments = "--upgrade", "--upgrade-strategy=eager", "--force-reinstall", "-c", "constraints.txt"
    wheel = env.offer("torch", "2.9.0")
    result = env.install(*arguments, wheel, "torchvision", "timm", env={"PIP_PYTHON": str(env.python)})
    assert "torchvision is left out: it is installed, and is kept as it is" in said(result)
    assert env.installed() == {"torch": "2.8.0", "torchvision": "0.23.0", "timm": "1"}
    refused = env.install("--use-deprecated=legacy-resolver", "torch==2.9.0", check=False)
    assert refused.returncode and "could replace torch" in refused.stderr and "Traceback" not in refused.stderr


def test_a_cuda_index_gives_way_to_the_usual_one(env, project, index):
    env.has_torch("2.8.0")
    write_wheel(index.folder / "simple/scatter", "scatter", "2.1")
    write_wheel(index.folder / "whl/cu121/scatter", "scatter", "2.1+pt21cu121")
    secret = index.url.replace("//", "//me:secret@")
    project.write("requirements.txt", f"-i {secret}/whl/cu121\n-f {index.url}/pt%2Bcu121.html\nscatter==2.1+pt21cu121")
    result = env.install("-r", "requirements.txt", env={"PIP_NO_INDEX": None, "PIP_INDEX_URL": f"{index.url}/simple"})
    assert env.installed()["scatter"] == "2.1"
    assert not any("cu121" in path for path in index.asked)
    assert len(said(result)) == 3 and "secret" not in result.stderr


def test_a_companion_comes_from_the_index_of_its_torch(env, project, index):
    env.has_torch("2.13.0+rocm7.2")
    env.offer("tqdm", "4")
    write_wheel(index.folder / "amd/torchvision", "torchvision", "0.28.0+rocm7.2", "torch==2.13.0", "tqdm")
    write_wheel(index.folder / "simple/torchaudio", "torchaudio", "2.11.0")
    matrix = project.write("matrix.yaml", json.dumps({"wheels": {"rocm7.2": {"index": f"{index.url}/amd"}}}))
    variables = {"PIP_NO_INDEX": None, "PIP_INDEX_URL": f"{index.url}/simple", "DEVSHIM_MATRIX": str(matrix)}
    result = env.install("torchvision", "torchaudio", env=variables, check=False)
    # A torchaudio for CUDA would not load. The rest is installed all the same.
    assert env.installed() == {"torch": "2.13.0+rocm7.2", "torchvision": "0.28.0+rocm7.2", "tqdm": "4"}
    assert result.returncode == 1 and said(result)[-1].startswith("error: no torchaudio was found")
    assert index.asked.count("/amd/torchvision/") == 1


def test_a_lock_file_keeps_its_hashes(env, project):
    env.has_torch("2.8.0")
    digest = hashlib.sha256(env.offer("timm", "1", "torch==2.1").read_bytes()).hexdigest()
    lock = "torch==2.1 \\\n  --hash=sha256:00\nnvidia-cublas-cu12==12 --hash=sha256:00\ntimm==1 --hash=sha256:"
    assert "DO NOT MATCH" in env.install("-r", project.write("a.txt", lock + "0" * 64), check=False).stderr
    env.offer("faiss-cpu", "1.9")
    project.write("a.txt", lock + digest + "\nfaiss-gpu==1.7 --hash=sha256:00")
    assert 'first run `devshim install "faiss-cpu"`' in env.install("-r", "a.txt", check=False).stderr
    env.has("faiss-cpu", "1.9")
    env.install("-r", "a.txt")
    assert env.installed() == {"torch": "2.8.0", "timm": "1", "faiss-cpu": "1.9"}


def test_with_no_torch_pip_brings_one_that_works(env, machine):
    env.offer("torch", "1.13.0")
    env.offer("torch", "2.8.0", "nvidia-cublas-cu12==12.8")
    env.offer("nvidia-cublas-cu12", "12.8")
    machine.amd(RX_7900)
    refused = env.install("torch", prelude=machine.as_this_one(), env={"DEVSHIM_BACKEND": None}, check=False)
    assert refused.returncode and "first run `" in refused.stderr and "rocm" in refused.stderr.splitlines()[-1]
    assert env.installed() == {}
    env.install("torch==1.13.0", "nvidia-cublas-cu12==12.1")
    assert env.installed() == {"torch": "2.8.0", "nvidia-cublas-cu12": "12.8"}


def test_on_nvidia_it_is_plain_pip(env, machine):
    machine.nvidia("NVIDIA GeForce RTX 3090", 0x2204)
    machine.cuda_torch("2.8.0", "12.8", "sm_86")
    env.has_torch("2.8.0")
    env.offer("torch", "2.1.0")
    env.offer("flash-attn", "2")
    env.install("torch==2.1.0", "flash-attn", prelude=machine.as_this_one(True), env={"DEVSHIM_BACKEND": None})
    assert env.installed() == {"torch": "2.1.0", "flash-attn": "2"}


def test_a_build_gets_the_installed_torch_and_skips_cuda_with_no_compiler(env, project):
    env.has_torch("2.8.0")
    env.offer("torch", "2.1")
    env.offer_setuptools()
    project.write("raster-1/setup.py", SETUP)
    project.write("raster-1/pyproject.toml", '[build-system]\nrequires = ["setuptools", "torch==2.1"]')
    with tarfile.open(env.wheels / "raster-1.tar.gz", "w:gz") as archive:
        archive.add(project.folder / "raster-1", "raster-1")
    project.write("submodules/simple-knn/setup.py", "raise SystemExit('it was built')")
    result = env.install("raster", "./submodules/simple-knn", env={"CXX": "absent++"})
    assert env.installed() == {"torch": "2.8.0", "raster": "1"}
    assert (env.site / "built_with.py").read_text() == "facts = ('2.8.0', None)"
    assert "the extension raster_cuda is left out: it is CUDA C++, which cannot be built for the CPU" in result.stderr
    assert not list(env.wheels.parent.glob("pip-cache/**/*.whl"))
    recorded = "from devshim.cli.install import left_out; print(left_out.names())"
    assert project.command(env.python, "-c", recorded).stdout == "['raster_cuda']\n"


def test_an_old_setup_script_gets_a_setuptools_with_pkg_resources(env, project):
    wheel = write_wheel(project.folder / "made", "old", "1")
    backend = (
        f"import os, shutil\nbuild_wheel = lambda to, *rest, **more: os.path.basename(shutil.copy({str(wheel)!r}, to))"
    )
    env.offer("setuptools", "80", files={"backend.py": backend})
    env.offer("setuptools", "82")
    project.write("old/setup.py", "import pkg_resources")
    project.write("old/pyproject.toml", '[build-system]\nrequires = ["setuptools"]\nbuild-backend = "backend"')
    assert said(env.install("./old")) == ["old is built with setuptools<81: it imports pkg_resources"]
    assert env.installed() == {"old": "1"}


def test_a_build_that_insists_on_cuda_is_named_last(env, project):
    env.has_torch("2.8.0")
    project.write("ops/backend.py", "import torch\nraise NotImplementedError('Cuda is not available')")
    project.write(
        "ops/pyproject.toml", '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
    )
    result = env.install("./ops", check=False)
    assert result.returncode and "ops insists on CUDA" in result.stderr.splitlines()[-1]


def test_on_rocm_a_build_runs_under_devshim(env, project, machine):
    machine.amd(RX_7900).rocm_torch(*ROCM_6_4)
    env.has_torch("2.8.0+rocm6.4")
    wheel = write_wheel(project.folder / "made", "raster", "1")
    backend = f"""
        import importlib.util, os, shutil
        from devshim.core.state import state
        def build_wheel(folder, *arguments, **options):
            assert state.backend.name == "rocm" and importlib.util.find_spec("torch")
            assert "devshim" not in (shutil.which("nvidia-smi") or "").replace({str(project.folder.parent)!r}, "")
            return os.path.basename(shutil.copy({str(wheel)!r}, folder))
    """
    project.write("simple-knn/backend.py", backend)
    settings = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
    project.write("simple-knn/pyproject.toml", settings)
    env.install("./simple-knn", prelude=machine.as_this_one(True), env={"DEVSHIM_BACKEND": None})
    assert "raster" in env.installed()


def test_mistakes(env):
    assert "nothing to install" in env.install(check=False).stderr
    absent = env.install("-r", "absent.txt", check=False)
    assert absent.returncode == 1 and "Could not open requirements file" in absent.stderr
    (env.wheels.parent / "lent/pip").unlink()
    assert "-m ensurepip" in env.install("tqdm", check=False).stderr


@pytest.mark.parametrize(
    ("backend", "installed", "asked", "offered", "given"),
    [
        ("cpu", "", "onnxruntime-gpu==1.18", "1.20", "onnxruntime"),
        ("directml", "", "onnxruntime-gpu", "1.20", "onnxruntime-directml"),
        ("rocm", "", "onnxruntime-gpu", "1.20", "onnxruntime-migraphx"),
        ("cpu", "onnxruntime_directml-1.20", "onnxruntime", "1.20", None),
        ("cpu", "faiss_cpu-1.9", "faiss-gpu-cu12", "1.9", None),
        ("cpu", "", "spconv-cu120", "2.3", "spconv"),
        ("cpu", "", "bitsandbytes==0.41.1", "0.50", "bitsandbytes>=0.46"),
        ("cpu", "", "bitsandbytes>0.39,<0.47", "0.46", "bitsandbytes>0.39,<0.47"),
        ("directml", "", "transformers[torch]>=4.40", "4.57 5.0", "transformers[torch]<5,>=4.40"),
        ("cpu", "", "transformers", "5.0", "transformers"),
        ("cpu", "", "jax-cuda12-plugin", "0.5", None),
        ("cpu", "", "nvidia-ml-py", "12", "nvidia-ml-py"),
        ("cpu", "", "gsplat", "1.5", "gsplat"),
        ("rocm", "", "torchsparse", "2", "torchsparse"),
        ("rocm", "", "triton==3.0", "3.0", None),
        ("cpu", "torch-2.14.1", "torchaudio==2.3.1", "2.3.1 2.10.0 2.11.0", "torchaudio==2.11.0"),
        ("cpu", "torch-2.4.1", "torchvision", "0.19.0 0.19.1 0.19.1+cu121 0.20.0", "torchvision==0.19.1"),
        ("cpu", "torch-2.9.1+rocm7.10", "torchvision", "0.24.1 0.24.0+rocm7.10", "torchvision==0.24.0+rocm7.10"),
        (
            "cpu",
            "torch-2.10.0.dev5+cpu",
            "torchvision",
            "0.25.0.dev5+cpu 0.25.0.dev6+cpu",
            "torchvision==0.25.0.dev5+cpu",
        ),
    ],
)
def test_what_pip_is_given(tmp_path, backend, installed, asked, offered, given):
    (tmp_path / f"{installed}.dist-info").mkdir()
    policy = rulebook(Machine(str(tmp_path), str(tmp_path)), Options(backend=backend)).packages
    change = policy.change(Requirement(asked))
    matches = [best_match(change, each, offered.split()) for each in change.alternatives] if change else [asked]
    assert next(filter(None, matches), None) == given


@pytest.mark.parametrize(
    ("address", "name"),
    [
        ("git+https://example.com/NVIDIA/apex.git@release/23.05", "apex"),
        ("git+ssh://git@example.com/NVlabs/tiny-cuda-nn/#subdirectory=bindings/torch", "tiny-cuda-nn"),
        ("git+https://example.com/a/flash-attention#subdirectory=csrc/rotary", "flash-attn"),
        ("git+https://example.com/a/b#egg=mamba_ssm", "mamba-ssm"),
        ("https://example.com/flash_attn-2.7.4+cu12-cp311-cp311-linux_x86_64.whl", "flash-attn"),
        ("file:///home/me@work/submodules/simple-knn/", "simple-knn"),
    ],
)
def test_the_name_in_an_address(address, name):
    assert name_in_address(address) == name


def test_other_lists(project):
    assert lists.read(project.write("pyproject.toml", '[project]\ndependencies = ["a", "b>1"]')) == "a\nb>1"
    assert lists.read(project.write("a.txt", "a\u00a0>=1; os_name == \u201cnt\u201d")) == 'a >=1; os_name == "nt"'
    for name, text, error in [("pyproject.toml", "[tool.a]", "with -e"), ("e.yml", "dependencies:\n- a", "conda")]:
        with pytest.raises(UsageError, match=error):
            lists.read(project.write(name, text))


@pytest.mark.parametrize(
    ("asked", "added"),
    [(["flash_attn"], ["einops"]), (["trainer"], ["einops", "trainer"]), (["--no-deps", "flash_attn"], [])],
)
def test_what_a_supplied_package_depends_on_is_installed(env, asked, added):
    env.has_torch("2.8.0")
    env.offer("einops", "0.8")
    env.offer("trainer", "1", "flash-attn==2.5.0")
    before = env.installed()
    assert ("its dependency einops is installed" in env.install(*asked).stderr) == bool(added)
    assert sorted(env.installed().keys() - before.keys()) == added


def uv_lock(**packages):
    """Each package is its version, its source and its further lines. A trailing `_` tells two of one name apart."""
    entry = '[[package]]\nname = "{}"\nversion = "{}"\nsource = {{ {} }}\n{}\n'
    return "version = 1\n" + "".join(entry.format(name.rstrip("_"), *rest) for name, rest in packages.items())


def test_a_uv_lock_gives_its_releases_and_keeps_torch(env):
    env.has_torch("2.8.0")
    for name in ("tokens", "speed", "windows", "linter", "sympy"):
        env.offer(name, "1"), env.offer(name, "2"), env.offer(name, "3")
    pypi = 'registry = "https://pypi.org/simple"'
    needs = """dependencies = [
        { name = "tokens", version = "1", marker = "python_full_version < '3'" },
        { name = "tokens", version = "2", extra = ["fast"], marker = "extra != 'extra-3-app-cpu'" },
        { name = "windows", marker = "os_name == 'nt'" }, { name = "torch" },
    ]
    dev-dependencies = { dev = [{ name = "linter" }] }"""
    lock = uv_lock(
        app=("0", 'virtual = "."', needs),
        tokens=("1", pypi, ""),
        tokens_=("2", pypi, 'optional-dependencies = { fast = [{ name = "speed" }] }'),
        speed=("1", pypi, 'dependencies = [{ name = "tokens", version = "2", extra = ["fast"] }]'),
        torch=("2.6.0+cu124", 'registry = "https://example.com/cu124"', 'dependencies = [{ name = "sympy" }]'),
        **dict.fromkeys(["windows", "linter", "sympy"], ("1", pypi, "")),
    )
    env.project.write("uv.lock", lock)
    env.project.write("pyproject.toml", '[project]\ndependencies = ["tokens"]')
    assert "`devshim install -r uv.lock`" in env.install("--dry-run", "-r", "pyproject.toml").stderr
    env.install("-r", "uv.lock")
    assert env.installed() == {"torch": "2.8.0", "tokens": "2", "speed": "1"}


def test_the_sources_in_a_uv_lock(project):
    lock = uv_lock(
        app=("0", 'editable = "."', "dependencies = [" + "".join(f'{{ name = "{name}" }},' for name in "abcd") + "]"),
        a=("1", 'git = "https://example.com/a.git?subdirectory=py&rev=main#abc123"', ""),
        b=("1", 'url = "https://example.com/b.whl"', ""),
        c=("1", 'directory = "third party/c"', ""),
        d=("1", 'registry = "https://example.com/simple/"', ""),
    )
    folder = Path(project.write("app/uv.lock", lock)).resolve().parent
    assert lists.read(str(folder / "uv.lock")).splitlines() == [
        f"-e {folder.as_uri()}",
        "a @ git+https://example.com/a.git@abc123#subdirectory=py",
        "b @ https://example.com/b.whl",
        f"c @ {folder.as_uri()}/third%20party/c",
        "--extra-index-url https://example.com/simple",
        "d==1",
    ]
    with pytest.raises(UsageError, match="not a lock"):
        lists.read(project.write("uv.lock", "version = 9"))
