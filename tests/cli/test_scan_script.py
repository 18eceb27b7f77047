"""`devshim scan train.py` gives the verdict for that script, with what it imports."""

import pytest
from scanning import notebook

NEEDS_CUDA = "def build():\n    import pycuda\n"
RUNS_IT = "def plain(): pass\n" + NEEDS_CUDA + "if __name__ == '__main__':\n    import tensorrt\n"


@pytest.mark.parametrize(
    ("script", "blocks"),
    [
        ("import nets.big", False),
        ("from nets.big import plain\nplain()", False),
        ("from nets.big import build\nbuild()", True),
        ("import nets\nnets.make()", True),
        ("from nets import big\ngetattr(big, name)()", True),
        ("import nets\nnets.__dict__[name]()", True),
        ("import importlib\nimportlib.import_module('export')", True),
        ("import export", True),
        ("def main():\n    import export\nmain()", True),
        ("try:\n    import export\nexcept ImportError:\n    pass", False),
        ("import registered", True),
        ("import layers\nlayers.Plain()(x)", False),
        ("import layers\nlayers.Fused().run(x)", True),
        ("import layers\nlayers.Fused().other(x)", False),
        ("import layers\nlayers.Plain().run(x)", False),
        ("import layers\ntrainer.fit(layers.Lit())", True),
        ("import sys, os\nsys.path.append(os.path.join(here, 'third_party', 'lib'))\nimport vendored", True),
        ("import space.inner.deep", True),
        ("import library", True),
    ],
)
def test_only_what_the_script_reaches_blocks(scan, script, blocks):
    files = {
        "train.py": script,
        "export.py": "import tensorrt",
        "nets/__init__.py": "from .big import build as make",
        "nets/big.py": RUNS_IT,
        "registered.py": "from hub import register\n@register\n" + NEEDS_CUDA,
        "layers.py": "class Plain: pass\nclass Fused:\n    def run(self, x):\n        import pycuda\n"
        "class Lit(LightningModule):\n    def training_step(self):\n        import pycuda",
        "third_party/lib/vendored.py": "import pycuda",
        "space/inner/deep.py": "from ..other import *",
        "space/other.py": "import pycuda",
        "src/library/__init__.py": "import pycuda",
    }
    assert (scan(files, path="train.py")["verdict"] == "blocks") == blocks
    assert scan({})["verdict"] == "blocks"


def test_a_script_in_a_folder_imports_from_the_top_of_its_project(scan, monkeypatch):
    monkeypatch.setenv("CXX", "absent++")
    files = {
        "pyproject.toml": "",
        "scripts/train.py": "import helper, model.net\nimport importlib; importlib.import_module(name)",
        "scripts/helper.py": "import train\nx.cuda()",
        "model/net.py": "import roi\nimport model.broken",
        "model/broken.py": "(",
        "model/unused.py": "import pycuda",
        "setup.py": "from torch.utils.cpp_extension import CUDAExtension\nCUDAExtension('roi', ['roi.cu'])",
    }
    found = scan(files, path="scripts/train.py")
    assert (found.places("blocks"), found.places("works")) == (["model/net.py:1"], ["scripts/helper.py:2"])
    assert found["files"] == 3 and found.skipped.keys() == {"model/broken.py", "scripts/train.py"}


@pytest.mark.parametrize(("call", "is_off"), [("load()", True), ("load(use_unsloth=True)", False)])
def test_an_option_that_is_off_by_default_asks_nothing_of_the_user(scan, call, is_off):
    engine = """
        class Engine:
            def speed_up(self):
                import unsloth

        def load(use_unsloth=False):
            engine = Engine()
            if not use_unsloth or small:
                return engine
            engine.speed_up()
    """
    found = scan({"engine.py": engine, "train.py": f"import engine\nengine.{call}"}, path="train.py").at(3, "engine.py")
    assert (found["grade"], found["fix"] is None) == ("changes", is_off)
    assert ("`use_unsloth`, which is off by default" in found["message"]) == is_off


def test_a_notebook_is_a_script_too(scan):
    found = scan({"a.ipynb": notebook("%time import ops"), "ops.py": "import pycuda"}, path="a.ipynb")
    assert found.places("blocks") == ["ops.py:1"]


@pytest.mark.parametrize(
    ("name", "text", "fix"),
    [
        ("my deps/requirements.txt", "cupy", "install with `devshim install -r 'my deps/requirements.txt'`"),
        ("pyproject.toml", '[project]\ndependencies = ["cupy"]', "install with `devshim install -r pyproject.toml`"),
        ("pyproject.toml", '[build-system]\nrequires = ["cupy"]', "install with `devshim install -e .`"),
        ("go.sh", "pip install cupy", "run `devshim install` in place of this installer"),
        ("environment.yml", "dependencies:\n- paddlepaddle-gpu", "install paddlepaddle"),
    ],
)
def test_the_advice_for_a_requirement_can_be_typed(scan, monkeypatch, name, text, fix):
    monkeypatch.chdir(scan.folder)
    assert [each["fix"] for each in scan({name: text})["findings"]] == [fix]


def test_a_build_that_only_the_user_can_fetch_stays_their_task(scan):
    (found,) = scan({"requirements.txt": "vllm"}, backend="rocm")["findings"]
    assert found["fix"] == "install that build in place of the one for CUDA"


@pytest.mark.parametrize(
    "chain",
    [
        "match args.backend:\n case 'torch': {plain}\n case 'vllm': import vllm\n case _: raise ValueError",
        "match args.backend:\n case 'vllm': import vllm\n case _: {plain}",
        "if args.backend == 'torch': {plain}\nelif args.backend == 'vllm': import vllm\nelse: raise ValueError",
        "if args.backend == 'vllm': import vllm\nelse: {plain}",
    ],
)
@pytest.mark.parametrize(
    ("default", "plain", "verdict"),
    [("torch", "pass", "unedited"), ("vllm", "pass", "1 change for you"), ("torch", "import pycuda", "blocked")],
)
def test_a_backend_that_an_option_chooses_is_graded_by_the_default(scan, chain, default, plain, verdict):
    option = f"parser.add_argument('-b', '--backend', default='{default}', choices=['torch', 'vllm'])\n"
    assert verdict in scan({"train.py": option + chain.format(plain=plain)}, path="train.py")["summary"]


def test_the_advice_for_a_project_with_a_lock_names_the_lock(scan, monkeypatch):
    monkeypatch.chdir(scan.folder)
    found = scan({"pyproject.toml": '[project]\ndependencies = ["cupy"]', "uv.lock": "version = 1"})
    assert [each["fix"] for each in found["findings"]] == ["install with `devshim install -r uv.lock`"]
