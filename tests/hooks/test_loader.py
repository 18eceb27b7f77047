"""Which files are rewritten, from what sources, and where the result is kept."""

import os
import sys

import pytest

# Prints whether it was rewritten, without the cost of importing torch.
PROBE = "never = lambda thing: thing.cuda.is_available\nprint('__devshim__' in globals())\n"


@pytest.mark.parametrize(
    ("text", "encode"),
    [
        ("é", lambda source: b"\xef\xbb\xbf" + source.encode()),
        ("é", lambda source: source.replace("\n", "\r\n").encode()),
        ("é", lambda source: source.rstrip().encode()),
        ("训练", lambda source: ("# -*- coding: gbk -*-\r\n" + source).encode("gbk")),
        ("é", lambda source: ("#!/usr/bin/env python\n# coding=latin-1\n" + source).encode("latin-1")),
        ("é", lambda source: ('"""Doc."""\nfrom __future__ import annotations\n\f\n' + source).encode()),
    ],
    ids=["bom", "crlf", "no final newline", "gbk", "latin-1", "future"],
)
def test_sources_as_people_save_them(project, text, encode):
    source = encode(f"{PROBE}print(ascii('{text}'))\n")
    project.write("мой проект/训练 1.py", source + b"\nimport " + b"helper")
    project.write("мой проект/helper.py", source)
    for _ in ("cold", "warm"):
        assert project.run("мой проект/训练 1.py").stdout == f"True\n{text!a}\n" * 2


def test_nothing_is_written_beside_the_source_and_plain_python_is_unaffected(project):
    project.write("helper.py", PROBE)
    assert project.script("import helper").stdout == "True\n"
    assert sorted(path.name for path in project.folder.iterdir()) == ["helper.py", "main.py"]
    assert project.python("main.py").stdout == "False\n"
    assert project.run("main.py").stdout == "True\n"  # An ordinary .pyc now exists.
    assert project.run("-m", "compileall", "-f", "-q", ".").stdout == ""
    assert project.python("main.py").stdout == "False\n"


def test_a_cache_that_cannot_be_written(project):
    blocked = project.write("blocked", "a file, where a folder should be")
    result = project.script(PROBE, env={"DEVSHIM_CACHE_DIR": str(blocked / "cache")})
    assert (result.stdout, result.stderr) == ("True\n", "")


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data.replace(b"intact", b"broken")]
)
def test_a_damaged_cache_is_rebuilt(project, damage):
    project.script(PROBE + "print('intact')")
    (entry,) = project.cache.glob("devshim-bytecode/*")
    entry.write_bytes(damage(entry.read_bytes()))
    assert project.run("main.py").stdout == "True\nintact\n"
    rebuilt = entry.stat().st_ino, entry.stat().st_mtime_ns
    assert b"intact" in entry.read_bytes()
    project.run("main.py")
    assert (entry.stat().st_ino, entry.stat().st_mtime_ns) == rebuilt


def test_the_cache_follows_the_source_and_the_optimisation_level(project):
    path = project.write("main.py", PROBE + "print(1, __debug__)")
    before = path.stat()
    project.run("main.py")
    project.write("main.py", PROBE + "print(2, __debug__)")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert project.run("main.py").stdout == "True\n2 True\n"
    assert project.run(sys.executable, "-O", "main.py").stdout == "True\n2 False\n"


def test_pythons_bytecode_settings_are_honoured(project):
    prefix = {"PYTHONPYCACHEPREFIX": str(project.folder / "prefix")}
    project.script(PROBE, env=prefix)
    assert not (project.cache / "devshim-bytecode").exists()
    assert len(list((project.folder / "prefix" / "devshim-bytecode").iterdir())) == 1


def test_without_bytecode_only_devshims_own_cache_is_written(project):
    project.write("helper.py", PROBE)
    settings = {"PYTHONDONTWRITEBYTECODE": "1", "PYTHONPYCACHEPREFIX": str(project.folder / "prefix")}
    project.script("import helper", env=settings)
    assert sorted(path.name for path in project.folder.iterdir()) == ["helper.py", "main.py"]
    assert len(list((project.cache / "devshim-bytecode").iterdir())) == 1


def test_every_way_to_load_a_file(project):
    project.write("space/plugin.py", PROBE)
    project.write("space/data.txt", "data")
    result = project.script("""
        import importlib.resources, importlib.util, runpy
        import space.plugin
        importlib.reload(space.plugin)
        spec = importlib.util.spec_from_file_location("by_path", "space/plugin.py")
        spec.loader.exec_module(importlib.util.module_from_spec(spec))
        runpy.run_path("space/plugin.py")
        runpy.run_module("space.plugin")
        print(type(space.plugin.__loader__).__name__, (importlib.resources.files("space") / "data.txt").read_text())
    """)
    assert result.stdout == "True\n" * 5 + "SourceFileLoader data\n"


def test_a_module_in_a_zip_file(project):
    import zipfile

    with zipfile.ZipFile(project.folder / "app.pyz", "w") as archive:
        archive.writestr("__main__.py", PROBE + "import helper")
        archive.writestr("helper.py", PROBE)
    assert project.run("app.pyz").stdout == "True\nTrue\n"


def test_another_rewriter_is_not_cancelled(project):
    project.write("helper.py", PROBE)
    result = project.script("""
        import ast, importlib.machinery, importlib.util

        class Loader(importlib.machinery.SourceFileLoader):
            def source_to_code(self, data, path):
                tree = ast.parse(data)
                tree.body += ast.parse("print('theirs')").body
                return compile(tree, path, "exec")

        spec = importlib.util.spec_from_loader("helper", Loader("helper", "helper.py"))
        spec.loader.exec_module(importlib.util.module_from_spec(spec))
    """)
    assert result.stdout == "True\ntheirs\n"
    assert not (project.folder / "__pycache__").exists()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], "True True False True"),
        (["--exclude", "mine"], "False True False True"),
        (["--exclude", "mine", "--include", "mine.net"], "True True False True"),
        (["--exclude=main,research", "--include", "peft"], "True False True False"),
    ],
)
def test_scope(project, flags, expected):
    for name in ("mine/net.py", "site-packages/research.py", "site-packages/peft/__init__.py"):
        project.write(name, PROBE)
    result = project.script("import mine.net, research, peft\n" + PROBE, *flags, env={"PYTHONPATH": "site-packages"})
    assert result.stdout.split() == expected.split()


def test_verbose_shows_rewrites_and_decisions_also_from_the_cache(project):
    source = """
        def f(x):
            import torch, my_cuda_ext
            torch.cuda.synchronize()
            assert x.cuda().is_cuda
            return my_cuda_ext.run(x) if x.is_cuda else x
    """
    for _ in ("cold", "warm"):
        assert project.script(source, "--verbose").stderr.splitlines() == [
            "devshim: main.py:3: `torch.cuda.synchronize`: rewritten to devshim's stand-in",
            "devshim: main.py:4: `x.cuda()`: a tensor or module goes to devshim's device",
            "devshim: main.py:5: `x.is_cuda`: is False, for the plain side, if the CUDA side has a kernel",
        ]


def test_a_long_expression(project):
    assert project.script(PROBE + "print(" + " + ".join(["1"] * 900) + ")").stdout == "True\n900\n"


def test_beartypes_hook_and_devshims_both_work(project):
    pytest.importorskip("beartype")
    project.write("typed/__init__.py", "from beartype.claw import beartype_this_package\nbeartype_this_package()")
    project.write("typed/net.py", PROBE + "def double(x: int): return 2 * x")
    result = project.script("import typed.net\ntyped.net.double('text')", check=False)
    assert result.stdout == "True\n" and "BeartypeCallHintParamViolation" in result.stderr


def test_a_fault_of_the_rewriters_is_not_hidden(project):
    project.write("helper.py", PROBE)
    source = """
        from devshim.rewrite import transformer
        def fail(*args, **kwargs):
            raise ValueError("a fault")
        transformer.transform = fail
        import helper
    """
    result = project.script(source, check=False)
    assert result.stdout == "" and "ValueError: a fault" in result.stderr
