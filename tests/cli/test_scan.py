"""`devshim scan` as a command: which files it reads, and what it prints."""

import json
import os
import subprocess
import sys

import pytest
from conftest import DEVSHIM
from scanning import notebook

from devshim.cli.scan import files, project

MOVE = "import torch\nx = torch.ones(1).cuda()\n"
BLOCKER = "import pycuda\n"
posix = pytest.mark.skipif(os.name != "posix", reason="Windows has no such files")


def test_the_verdict_and_the_blockers_come_first(scan, monkeypatch):
    monkeypatch.chdir(scan.folder)
    scan.write(
        {
            "train.py": """
                import torch
                model = torch.nn.Linear(1, 1).cuda()
                torch.distributed.init_process_group("nccl")
                print(torch.cuda.temperature())
            """,
            "requirements.txt": "numpy\ncupy\n",
        }
    )
    start = """\
Verdict: blocked on cpu, by 1 dependence in train.py (2 files read).

Blocks (1)
  torch.cuda.temperature: reads NVIDIA's own sensors
    To do: remove the call
    train.py:4

Works with a change that `devshim install` makes (1)
  To do: install with `devshim install -r requirements.txt`
    requirements.txt:2  cupy: is of use only with an NVIDIA GPU

"""
    brief = "Works: 1 as is, 1 with a change that devshim makes; --verbose lists them.\n"
    whole = """\
Works with a change that devshim makes (1)
  "nccl": process groups use gloo in place of nccl
    train.py:3

Works as is (1)
  .cuda(): refers to devshim's device
    train.py:2
"""
    assert scan.command() == (1, start + brief, "")
    assert scan.command("--verbose") == (1, start + whole, "")


def test_json(scan):
    assert scan({"a/b.py": MOVE, "bad.py": b"\ndef\n"}) == {
        "schema": 1,
        "path": str(scan.folder),
        "backend": "cpu",
        "verdict": "works",
        "summary": "runs on cpu under devshim, unedited (1 file read, 1 not read).",
        "files": 1,
        "counts": {"works": 1, "changes": 0, "blocks": 0},
        "findings": [
            {
                "file": "a/b.py",
                "cell": None,
                "line": 2,
                "subject": ".cuda()",
                "grade": "works",
                "message": "refers to devshim's device",
                "fix": None,
            }
        ],
        "skipped": [
            {
                "file": "bad.py",
                "cell": None,
                "line": 2,
                "reason": f"Python {sys.version.split()[0]} cannot parse it: invalid syntax",
            }
        ],
    }


@pytest.mark.parametrize(
    ("content", "status", "verdict"),
    [
        ({"a.py": "print(1)"}, 0, "runs on cpu under devshim, unedited; nothing depends on CUDA"),
        ({"a.py": MOVE}, 0, "runs on cpu under devshim, unedited (1 file read)"),
        ({"requirements.txt": "nvidia-cublas-cu12\nnvidia-nccl-cu12"}, 0, "unedited, after `devshim install`"),
        ({"environment.yml": "dependencies: [cudnn, nccl]"}, 0, "with 1 change for you to make"),
        ({"a.py": BLOCKER}, 1, "blocked on cpu"),
        ({"README.md": "cuda"}, 0, "unknown"),
        ({"a.py": "print 'cuda'"}, 0, "unknown"),
    ],
)
def test_the_verdict_is_the_first_line(scan, content, status, verdict):
    scan.write(content)
    result, out, _ = scan.command()
    assert result == status
    assert verdict in out.splitlines()[0]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"path": "absent.py"}, "there is no file or folder"),
        ({"path": "weights.bin"}, "is not Python, a notebook"),
        ({"backend": "tpu"}, "there is no backend 'tpu'; choose from"),
    ],
)
def test_bad_input_is_an_error_of_its_own(scan, options, error):
    scan.write({"weights.bin": "x"})
    status, out, err = scan.command(**options)
    assert (status, out) == (2, "")
    assert error in err


@pytest.mark.parametrize("backend", [None, "cpu", "directml", "rocm", "cuda"])
def test_it_imports_no_torch_and_runs_nothing(project, backend):
    project.write("app/main.py", MOVE + "import flash_attn, triton\nopen('ran', 'w')")
    project.write("app/setup.py", "open('ran', 'w')")
    project.write("app/a.ipynb", notebook("open('ran', 'w')", "!touch ran"))
    project.write("shadow/torch.py", "open('ran', 'w')")
    flags = ["--backend", backend] if backend else []
    code = "import sys, devshim.cli; devshim.cli.main(sys.argv[1:]); assert 'torch' not in sys.modules"
    before = set(project.folder.rglob("*"))
    shadow = {"PYTHONPATH": str(project.folder / "shadow")} if backend == "cpu" else {}
    assert "3 files read" in project.python("-c", code, "scan", "app", *flags, env=shadow).stdout
    assert set(project.folder.rglob("*")) == before


def test_with_no_backend_it_grades_for_the_machine(machine, tmp_path):
    (tmp_path / "main.py").write_text(BLOCKER)
    assert json.loads(machine.devshim("scan", tmp_path / "main.py", "--json").stdout)["backend"] == "cpu"
    machine.nvidia("NVIDIA GeForce RTX 3090", 0x2204)
    machine.cuda_torch("2.8.0", "12.8", "sm_86")
    result = machine.devshim("scan", tmp_path / "main.py", "--json")
    assert (result.returncode, json.loads(result.stdout)["backend"]) == (0, "cuda")


def test_gitignore(scan):
    names = "a.py build/b.py gen_c.py gen_keep.py top.py src/top.py src/d.py src/gen_e.py other/d.py deep/x/y/f.py"
    ignores = {
        ".gitignore": b"\xef\xbb\xbfbuild/\r\n# a.py\r\ngen_*.py\r\n!gen_keep.py\r\n/top.py\r\ndeep/**/f.py\r\n!\r\n",
        "src/.gitignore": "d.py\n!gen_e.py\n",
        "build/.gitignore": "!b.py\n",
    }
    found = scan(dict.fromkeys(names.split(), MOVE) | ignores)
    assert found.places() == ["a.py:2", "gen_keep.py:2", "other/d.py:2", "src/gen_e.py:2", "src/top.py:2"]


def test_gitignore_above_the_folder_holds_unless_that_is_what_was_asked_for(scan):
    scan.write({".git/HEAD": "", ".gitignore": "old.py\nout/", "src/old.py": MOVE, "src/new.py": MOVE})
    assert scan({}, path="src").places() == ["new.py:2"]
    assert scan({}, path="src/old.py").places() == ["old.py:2"]
    assert scan({"out/a.py": MOVE}, path="out").places() == ["a.py:2"]


def test_environments_and_leftovers_are_not_the_project(scan):
    names = "env/lib/a.py .ipynb_checkpoints/a.py lib/site-packages/a.py __MACOSX/a.py ._a.py"
    assert scan(dict.fromkeys(names.split(), BLOCKER) | {"env/pyvenv.cfg": "", "a.py": MOVE}).places() == ["a.py:2"]


def test_a_file_that_cannot_be_read_is_reported_and_the_rest_go_on(scan):
    bad = {
        "python2.py": ("print 'x'", "cannot parse it"),
        "binary.py": (b"\x7fELF\x01\0\0\0\xff", "cannot parse it"),
        "deep.py": ("x = " + "(" * 5000 + ")" * 5000, "cannot parse it"),
        "large.py": (b"#" * (files.MAX_BYTES + 100_000), "it has 2.1 MB, over the limit of 2 MB"),
        "cut.ipynb": ('{"cells": [', "it is not JSON"),
        "empty.ipynb": ("", "it is empty"),
        "list.ipynb": ("[1]", "is not a valid notebook"),
        "pyproject.toml": ("[project", "it is not TOML"),
        "environment.yml": ("a: [", "it is not YAML"),
        "setup.cfg": ("no section", "it is not a setup.cfg"),
    }
    found = scan({name: content for name, (content, _) in bad.items()} | {"z.py": BLOCKER})
    assert found.places("blocks") == ["z.py:1"]
    assert found.skipped.keys() == bad.keys()
    for name, (_, reason) in bad.items():
        assert reason in found.skipped[name]
    assert "Not read (10)" in scan.command()[1]


def test_long_chains_are_read(scan):
    branches = "".join(f"elif n == {n}:\n    x = x.cuda()\n" for n in range(150))
    found = scan({"a.py": "if n:\n    pass\n" + branches, "b.py": "x = x.cuda()" + " + x" * 400})
    assert (len(found["findings"]), found.skipped) == (151, {})


@posix
def test_links_and_pipes(scan):
    scan.write({"src/a.py": MOVE})
    (scan.folder / "src/up").symlink_to(scan.folder)
    (scan.folder / "again").symlink_to(scan.folder / "src")
    (scan.folder / "broken.py").symlink_to("absent")
    os.mkfifo(scan.folder / "pipe.py")
    found = scan({})
    assert found.places() == ["src/a.py:2"]
    assert found.skipped == {"broken.py": "No such file or directory", "pipe.py": "it is not a regular file"}


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252", "gbk"])
def test_files_as_people_save_them(scan, encoding, newline):
    def saved(text):
        return text.replace("\n", newline).encode(encoding)

    found = scan({"a.py": saved("x = 1  # café\x0c\n" + BLOCKER), "requirements.txt": saved("# café\ncupy\n")})
    assert (found.places(), found.skipped) == (["a.py:2", "requirements.txt:2"], {})


def test_a_declared_encoding(scan):
    assert scan({"a.py": "# coding: shift_jis\n名前 = '表'\nimport pycuda".encode("shift_jis")}).places() == ["a.py:3"]


@posix
@pytest.mark.parametrize("terminal", [False, True])
def test_names_and_text_stay_text(scan, monkeypatch, terminal):
    monkeypatch.setattr("rich.console.Console.is_terminal", terminal)
    names = ["[bold]a:smile:.py", "b\x1b[2J\nVerdict: fine.py", "c\u202e.py", os.fsdecode(b"d\xff.py")]
    scan.write(dict.fromkeys(names, MOVE) | {"e.py": "x = 'cuda:\\x1b]0;[/red]\\x07'"})
    out = scan.command("--verbose")[1]
    for text in (
        "[bold]a:smile:.py",
        r"b\x1b[2J\nVerdict: fine.py",
        r"c\u202e.py",
        r"d\udcff.py",
        r"\x1b]0;[/red]\x07",
    ):
        assert text in out
    assert not any(code in out for code in ("\x1b[2J", "\x1b]", "\x07", "\u202e"))
    assert {each["file"] for each in scan({})["findings"]} == {*names, "e.py"}


def test_output_that_takes_only_ascii(project):
    project.write("训练.py", MOVE)
    assert r"\u8bad\u7ec3.py:2" in project.devshim("scan", "--verbose", ".", env={"PYTHONIOENCODING": "ascii"}).stdout


@posix
def test_a_reader_that_stops_early(project):
    project.write("a.py", BLOCKER)
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([*DEVSHIM, "scan", project.folder], stdout=writer, stderr=subprocess.PIPE, env=project.env)
    os.close(writer)
    assert (result.returncode, result.stderr) == (1, b"")


@pytest.mark.parametrize("method", ["fork", "spawn"] if sys.platform == "linux" else ["spawn"])
def test_several_processes_find_what_one_does(scan, project, method):
    scan.write({f"m{n}.py": f"from m{n + 1} import f as g\ndef f(x): return g(x.cuda())" for n in range(249)})
    scan.write({"m249.py": BLOCKER, "bad.py": "("})
    code = (
        "import multiprocessing, os, sys, devshim.cli\n"
        "multiprocessing.set_start_method(sys.argv[1])\n"
        "os.sched_getaffinity = lambda _: range(int(sys.argv[2]))\n"
        "devshim.cli.main(['scan', sys.argv[3], '--json'])"
    )
    one, two = (project.python("-c", code, method, cores, scan.folder).stdout for cores in (1, 2))
    assert one == two
    assert json.loads(two)["counts"] == {"works": 249, "changes": 0, "blocks": 1}


def test_where_no_process_can_start(scan, monkeypatch):
    def refuse(count):
        raise OSError("no semaphores")

    monkeypatch.setattr(project, "FILES_PER_PROCESS", 1)
    monkeypatch.setattr(project, "ProcessPoolExecutor", refuse)
    assert scan({"a.py": MOVE, "b.py": BLOCKER}).places() == ["a.py:2", "b.py:1"]


def test_a_notebook_is_traced_to_cell_and_line(scan):
    cells = (
        "# import pycuda",
        "%matplotlib inline\n!pip install -q numpy \\\n  cupy-cuda12x\nimport torch as t\nt.ones?",
        "%%time\nx = t.ones(1).cuda()",
        "for i in range(2):\n    !nvidia-smi\n    %time t.cuda.temperature()",
        "def broken(:",
        "%%bash\necho\nnvcc a.cu",
        "%%writefile add.cu\n__global__ void add() {}",
        "%%html\n<b>x.cuda()</b>",
        "  y = x.to('cuda')\n  z = (y\n   % 2)",
        "await t.ones(1).cuda()",
    )
    found = scan({"a.ipynb": notebook(*cells)})
    assert found.places("works") == ["a.ipynb:10:1", "a.ipynb:3:2", "a.ipynb:9:1"]
    assert found.places("changes") == ["a.ipynb:2:3", "a.ipynb:4:2", "a.ipynb:6:3"]
    assert found.places("blocks") == ["a.ipynb:4:3", "a.ipynb:7:1"]
    assert [(each["cell"], each["line"]) for each in found["skipped"]] == [(5, 1)]
    assert "a.ipynb:cell 4:3" in scan.command(path="a.ipynb")[1]


def test_a_notebook_with_pictures_or_in_the_old_format(scan):
    pictures = {"cells": [{"cell_type": "code", "source": BLOCKER, "outputs": ["A" * 2 * files.MAX_BYTES]}]}
    old = {"worksheets": [{"cells": [{"cell_type": "code", "input": [BLOCKER]}]}]}
    found = scan({"a.ipynb": json.dumps(pictures), "b.ipynb": json.dumps(old)})
    assert found.places("blocks") == ["a.ipynb:1:1", "b.ipynb:1:1"]


@pytest.mark.parametrize(
    ("name", "text", "lines"),
    [
        ("requirements.txt", "numpy\n# cupy\nFlash_Attn>=2 # fast\ncupy-cuda12x==13 \\\n  --hash=sha256:0", [3, 4]),
        ("requirements.txt", "torch\ntorch>=2\ntorch==2.6.0+cu124\ntorch==1.13.1\nnvidia-ml-py", [3, 4]),
        ("requirements.txt", "--extra-index-url https://download.pytorch.org/whl/cu121\n-e .", [1]),
        ("requirements.txt", "git+https://github.com/NVIDIA/apex.git@master\ncupy; python_version < '3'", [1]),
        ("requirements/gpu.txt", "onnxruntime-gpu\nbitsandbytes", [1]),
        ("pyproject.toml", '[project]\nname = "cupy"\ndependencies = [\n"numpy",\n"xformers",\n]', [5]),
        ("pyproject.toml", '[tool.poetry.dependencies]\npython = "^3.10"\ntriton = "^3"', [3]),
        ("Pipfile", '[packages]\nnumpy = "*"\npycuda = "*"', [3]),
        ("setup.cfg", "[options]\ninstall_requires =\n  numpy\n  tensorrt", [4]),
        ("setup.py", "from setuptools import setup\nneeds = ['tqdm',\n'vllm']\nsetup(install_requires=needs)", [3]),
        ("environment.yml", "dependencies:\n- python=3.9\n- cudatoolkit=11.3\n- pip:\n  - tinycudann", [3, 5]),
        ("install.sh", "# pip install apex\npip install tqdm \\\n  'flash-attn>=2'\nnvidia-smi", [3, 4]),
        ("Dockerfile", "FROM nvidia/cuda:12.1.0-devel-ubuntu22.04\nRUN pip install cupy-cuda12x", [1, 2]),
    ],
)
def test_requirements(scan, name, text, lines):
    found = scan({name: text})
    assert found.places() == found.places("changes") == [f"{name}:{line}" for line in lines]


def test_requirements_that_include_others(scan):
    lists = {"requirements.txt": "-r deps/base.txt\n-r absent.txt", "deps/base.txt": "cupy\n-r ../requirements.txt"}
    found = scan(lists)
    assert (found.places(), list(found.skipped)) == (["deps/base.txt:1"], ["absent.txt"])
