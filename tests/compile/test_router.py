"""How the router chooses, remembers and reports, and what `torch.compile` does under `devshim run`."""

import os
import subprocess
import sys
import time

import pytest
import torch
from routing import compiled, fresh_router  # noqa: F401
from torch.utils._python_dispatch import TorchDispatchMode

import devshim
from devshim.compile import autotuner, benchmark, engine_cache, engines, progress
from devshim.compile.engines import inductor
from devshim.compile.settings import read_settings
from devshim.core import logging
from devshim.core.state import state
from devshim.errors import UsageError

X = torch.ones(4, 4)


def function(x):
    return (x @ x).relu()


@pytest.fixture
def fakes(monkeypatch, tmp_path):
    """Each engine takes the given time, on a clock of the test's own."""
    monkeypatch.setenv("DEVSHIM_CACHE_DIR", str(tmp_path))
    built, timed = [], []

    def install(share=0.5, loaded=False, wrong=(), **seconds):
        def time_all(runners, graph):
            timed.append(list(runners))
            return {name: seconds.get(name, 1.0) for name in runners}, loaded

        monkeypatch.setattr(benchmark, "time_all", time_all)
        monkeypatch.setattr(benchmark, "library_share", lambda graph: share)
        for name in engines.NAMES:

            def build(graph, settings, expected, name=name):
                built.append(name)
                return lambda *inputs: [output + 0.01 * (name in wrong) for output in graph.eager(*inputs)]

            monkeypatch.setattr(engines.load(name), "build", build)
            monkeypatch.setattr(engines.load(name), "unavailable_reason", lambda graph: None)

    def route():
        torch.compiler.reset()
        built.clear(), timed.clear()
        assert torch.equal(compiled(function)(X), function(X))
        return devshim.routes()[-1]

    install.route, install.built, install.timed = route, built, timed
    return install


def test_the_fastest_that_agrees_wins_and_each_loser_has_its_reason(fakes):
    fakes(onnxruntime=0.1, openvino=0.8, inductor=0.6, wrong=["onnxruntime"])
    route = fakes.route()
    assert (route.engine, route.timings["inductor"], route.graph) == (
        "inductor",
        600,
        f"test_router.py:{function.__code__.co_firstlineno + 1} in function",
    )
    assert route.reasons == {
        "onnxruntime": "its output 0 disagrees with the unchanged graph's",
        "openvino": "it takes 1.33 times as long",
        "torchscript": "it takes 1.67 times as long",
        "unchanged": "it takes 1.67 times as long",
    }


def test_candidates_that_cannot_win_are_not_built(fakes, monkeypatch):
    fakes(share=0.9, loaded=True, onnxruntime=0.7)
    assert "cannot win" in fakes.route().reasons["inductor"] and fakes.built == ["onnxruntime", "openvino"]
    fakes(share=0, loaded=True, inductor=0.2)
    assert fakes.route().engine == "inductor" and fakes.built == ["inductor"]
    fakes(loaded=True, onnxruntime=0.9)
    monkeypatch.setattr(autotuner, "BUDGET_SECONDS", 0)
    assert "seconds had gone" in fakes.route().reasons["openvino"] and fakes.built == ["onnxruntime", "inductor"]


def test_only_a_clear_win_takes_a_graph_from_inductor(fakes):
    # Its matmuls alone take 0.88 in eager, and yet Inductor is quicker than that.
    fakes(share=0.88, loaded=True, onnxruntime=0.9, openvino=0.8, inductor=0.75)
    assert fakes.route().engine == "inductor" and ["unchanged", "openvino", "inductor"] in fakes.timed
    fakes(loaded=True, openvino=0.79, inductor=0.8)
    assert fakes.route().engine == "inductor"


def test_an_error_in_tuning_is_reported(fakes, monkeypatch, capsys):
    fakes(loaded=True)
    monkeypatch.setattr(benchmark, "time_all", lambda *arguments: 1 / 0)
    monkeypatch.setattr(inductor, "unavailable_reason", lambda graph: "no C++ compiler was found")
    monkeypatch.setattr(logging, "_warned", set())
    assert "ZeroDivisionError" in fakes.route().reasons["openvino"]
    assert "could not choose an engine" in (said := capsys.readouterr().err) and "ZeroDivisionError" in said
    monkeypatch.setattr(state, "options", state.options._replace(strict=True))
    with pytest.raises(Exception, match="leave out --strict"):
        fakes.route()


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino", "torchscript"])
def test_a_graph_that_does_not_export_prints_nothing(engine, capfd):
    compiled(lambda x: torch.linalg.qr(x)[0] + x.renorm(2, 0, 1), engine)(X)
    assert "not known to be exact" in devshim.routes()[0].reasons[engine] and capfd.readouterr() == ("", "")


@pytest.mark.parametrize("layout", [lambda x: x, torch.t, lambda x: x.view(1, 2, -1)])
def test_the_agreement_check_needs_little_memory(layout):
    class Largest(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if torch.is_tensor(result) and not func.is_view:
                sizes.append(result.nbytes)
            return result

    right, sizes = layout(torch.randn(2048, 4096)), []
    ours = right.clone()
    with Largest():
        benchmark.require_agreement([ours], [right])
    assert max(sizes) <= right.nbytes / 16
    ours[(-1,) * ours.dim()] += 1
    with pytest.raises(engines.UnsupportedGraph, match="disagrees"):
        benchmark.require_agreement([ours], [right])


def test_a_warm_start_measures_nothing_and_a_damaged_verdict_is_rebuilt(fakes, tmp_path):
    fakes(openvino=0.6)
    cold, warm = fakes.route(), fakes.route()
    assert (warm.engine, warm.cached, warm.timings, warm.reasons) == ("openvino", True, cold.timings, cold.reasons)
    assert (fakes.built, fakes.timed) == (["openvino"], [])
    (verdict,) = (tmp_path / "devshim-engines").iterdir()
    verdict.write_bytes(verdict.read_bytes()[:-9])
    assert [fakes.route().cached for _ in "ab"] == [False, True]
    torch.set_num_threads(2)
    assert not fakes.route().cached


def test_a_stored_winner_is_checked_again(fakes):
    fakes(openvino=0.6, inductor=0.7)
    fakes.route()
    fakes(openvino=0.6, inductor=0.7, wrong=["openvino"])
    assert fakes.route().engine == "inductor"


def test_a_timing_under_load_is_not_stored(fakes):
    fakes(loaded=True, openvino=0.6)
    assert [fakes.route().cached for _ in "ab"] == [False, False]


def test_real_load_is_noticed(monkeypatch):
    monkeypatch.undo()
    graph = type("Graph", (), {"inputs": [], "device": X.device})
    hogs = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(os.cpu_count())]
    try:
        assert benchmark.time_all({"sleep": lambda: time.sleep(0.1)}, graph)[1]
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()


def test_the_store_is_bounded_and_keeps_what_is_used(monkeypatch, tmp_path):
    monkeypatch.setenv("DEVSHIM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(engine_cache, "MAX_BYTES", 50_000)
    for number in range(20):
        engine_cache.write(number, bytes(10_000))
        time.sleep(0.01)
        assert engine_cache.read(0) is not None
    assert sum(path.stat().st_size for path in (tmp_path / "devshim-engines").iterdir()) <= 50_000
    assert engine_cache.read(19) is not None and engine_cache.read(1) is None


def test_writers_that_race_and_are_killed_never_leave_half_an_entry(monkeypatch, tmp_path):
    monkeypatch.setenv("DEVSHIM_CACHE_DIR", str(tmp_path))
    code = (
        "from devshim.compile import engine_cache\nwhile True: engine_cache.write(0, b'{}' * 10**6); print(flush=True)"
    )
    writers = [subprocess.Popen([sys.executable, "-c", code.format(letter)], stdout=subprocess.PIPE) for letter in "ab"]
    for writer in writers:
        writer.stdout.readline()
    seen = {engine_cache.read(0) for _ in range(100)}
    for writer in writers:
        writer.kill()
        writer.communicate()
    assert seen | {engine_cache.read(0)} <= {b"a" * 10**6, b"b" * 10**6}


def test_progress_is_shown_only_when_it_is_long(monkeypatch, capsys):
    with progress.Progress("f") as shown:
        shown.stage("quick")
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", 0)
    with progress.Progress("g") as shown:
        shown._timer.join()
        shown.stage("slow")
    assert capsys.readouterr().err.splitlines() == [
        f"devshim: choosing an engine for g: {stage}" for stage in ("reading it", "slow")
    ]


@pytest.mark.parametrize("options", [{"engines": "tpu"}, {"freeze": "maybe"}, {"fast": True}])
def test_wrong_options(options):
    with pytest.raises(UsageError, match=r"tpu|maybe|fast"):
        read_settings(None, options)


def test_an_operator_with_side_effects_runs_once_for_each_call():
    calls = []

    @torch.library.custom_op("devshim_tests::count", mutates_args=())
    def count(x: torch.Tensor) -> torch.Tensor:
        calls.append(None)
        return x + 1

    count.register_fake(torch.empty_like)
    compiled(lambda x: count(x) * 2, "onnxruntime", "torchscript")(X)
    assert len(calls) == 1 and "side effects" in devshim.routes()[0].reasons["onnxruntime"]


def test_telemetry_is_off(project):
    code = """
import os, sys, torch
for engine in ("onnxruntime", "openvino"):
    torch.compiler.reset()
    torch.compile(lambda x: x + 1, backend="devshim", options={"engines": engine})(torch.ones(2))
print(os.environ["ORT_DISABLE_TELEMETRY"], "openvino" in sys.modules, "openvino_telemetry" in " ".join(sys.modules))
"""
    assert project.python("-c", code).stdout == "1 True False\n"


def test_torch_compile_under_run_with_no_compiler(project):
    result = project.script(
        """
        import devshim, torch
        model, x = torch.nn.Linear(4, 4).cuda(), torch.ones(2, 4, device="cuda")
        names = ["inductor", "tensorrt", "cudagraphs", "onnxrt", "nvfuser", "tvm", "openxla", "ts"]
        requests = [{}, {"mode": "reduce-overhead"}, {"options": {"triton.cudagraphs": True}}, {"mode": "max-autotune"}]
        requests += [{"backend": "tensorrt", "options": {"fp16": 1}}, *({"backend": name} for name in names * 2)]
        for request in requests:
            torch.compiler.reset()
            model.zero_grad()
            torch.compile(lambda x: model(x.cuda()).sum(), fullgraph=True, **request)(x).backward()
            assert model.bias.grad.tolist() == [2] * 4
        routed = len(devshim.routes())
        print(devshim.routes()[-1].engine)
        mine = lambda graph, inputs: print("honoured") or graph
        for backend in ("eager", "aot_eager", mine):
            torch.compile(lambda x: x + 1, backend=backend)(x)
        print(routed, len(devshim.routes()))
        try:
            torch.compile(model, backend="indcutor")
        except torch._dynamo.exc.InvalidBackend:
            print("a typing mistake is still an error")
        """,
        "--profile",
        env={"CXX": "/absent/c++"},
    )
    # "ts" is broken in some releases of torch. Where stock torch can use it, it must be honoured.
    stock = "import torch; torch.compile(torch.nn.Linear(4, 4), backend='ts')(torch.ones(2, 4)).sum().backward()"
    ts_works = project.python("-c", stock, check=False).returncode == 0
    last_engine = "ts" if ts_works else "unchanged"
    assert result.stdout == f"{last_engine}\nhonoured\n21 21\na typing mistake is still an error\n"
    for name in ("inductor", "tensorrt", "cudagraphs", "onnxrt", "nvfuser", "tvm", "openxla"):
        assert result.stderr.count(f'backend "{name}" cannot be used here') == 1
    assert result.stderr.count('backend "ts" cannot be used here') == (0 if ts_works else 1)
    assert result.stderr.count('mode="reduce-overhead" is for GPUs') == 1
    assert "compiled graphs:" in result.stderr and "no C++ compiler was found" in result.stderr


def test_a_graph_is_named_after_the_program_and_not_a_decorator_of_torchs():
    inner = torch.no_grad()(function)
    compiled(lambda x: inner(x), "torchscript")(X)
    assert devshim.routes()[-1].graph.startswith("test_router.py:")
