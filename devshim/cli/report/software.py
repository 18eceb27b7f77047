"""Checks torch and the libraries beside it, each in a process of its own, since any may crash or hang."""

from __future__ import annotations

import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from devshim.compile.engines import providers
from devshim.compile.engines.availability import ONNXRUNTIMES, TRITONS, has_compiler, why_unavailable
from devshim.core.backend import ERROR, WARNING, Capabilities, Problem
from devshim.custom_kernels.cuda import toolchain
from devshim.custom_kernels.triton import versions
from devshim.hardware import commands, failures, probe
from devshim.hardware.adapters import Gpu
from devshim.hardware.child_process import Child
from devshim.hardware.machine import Machine
from devshim.quantization import cpu_library

_ENGINES = ("Inductor", "onnxruntime", "OpenVINO", "TorchScript")
_TENSORFLOWS = r"tensorflow(-(rocm|cpu|gpu|intel|macos))?|tf-nightly(-rocm)?"
_PROGRAMS = {
    "torch": "from devshim.cli.report.operators import check; result = check()",
    "onnxruntime": "import onnxruntime; result = onnxruntime.get_available_providers()",
    "tensorflow": "import tensorflow; result = len(tensorflow.config.list_physical_devices('GPU'))",
}
_MARK = "devshim result: "
PRINT_RESULT = f"import json; print('\\n{_MARK}' + json.dumps(result))"


def examine(
    machine: Machine, backend: Capabilities, gpus: list[Gpu], environment: Mapping[str, str | None]
) -> tuple[dict[str, Any], list[Problem]]:
    runtimes, tensorflows = machine.packages.versions(ONNXRUNTIMES), machine.packages.versions(_TENSORFLOWS)
    present = {"torch": machine.packages.torch, "onnxruntime": runtimes, "tensorflow": tensorflows}
    names = [name for name in _PROGRAMS if present[name] and machine.is_live]
    with ThreadPoolExecutor() as pool:
        outcomes = dict(zip(names, pool.map(lambda name: _run(_PROGRAMS[name], environment), names), strict=True))
    results = {name: result for name, (result, _) in outcomes.items()}
    failed = {name: failure for name, (_, failure) in outcomes.items() if failure}

    check, problems = _check(machine, gpus, results.get("torch"), failed.pop("torch", ""), bool(tensorflows))
    if len(runtimes) > 1:
        problems.append(_two_runtimes(machine, backend, list(runtimes)))
    for name, failure in failed.items():
        fix = commands.pip(
            machine, "install", "--force-reinstall", min(runtimes if name == "onnxruntime" else tensorflows)
        )
        problems.append(Problem(f"{name}-failed", WARNING, f"{name} does not start ({failure})", fix))
    return {
        "engines": _engines(machine, backend),
        "quantized_kernel": _quantized_kernel(machine, backend),
        "triton": _triton(machine, backend),
        "cuda_cpp": _cuda_cpp(machine, backend),
        "onnxruntime": {"packages": runtimes, "providers": results.get("onnxruntime")} if runtimes else None,
        "tensorflow": {"packages": tensorflows, "gpus": results.get("tensorflow")} if tensorflows else None,
        "check": check,
    }, problems


def result_in(line: str) -> Any:
    """The data, if this line of a child's output is a result. Libraries print lines of their own."""
    return json.loads(line.removeprefix(_MARK)) if line.startswith(_MARK) else None


def _run(code: str, environment: Mapping[str, str | None]) -> tuple[Any, str]:
    child = Child(f"{code}\n{PRINT_RESULT}", environment)
    results = [result for result in map(result_in, child.lines(probe.TIME_LIMIT_SECONDS)) if result is not None]
    return (results[-1], "") if results else (None, child.failure or "it ended without a word")


def _check(
    machine: Machine, gpus: list[Gpu], result: Any, failure: str, has_tensorflow: bool
) -> tuple[dict[str, Any], list[Problem]]:
    if machine.packages.torch is None:
        missing = Problem(
            "no-torch", WARNING if has_tensorflow else ERROR, "torch is not installed", _first_torch(machine, gpus)
        )
        return {"status": "skipped", "detail": missing.message}, [missing]
    if not machine.is_live:
        return {"status": "skipped", "detail": "this is a description, and no device was touched"}, []
    if failure:
        return {"status": "failed", "detail": failure}, [
            failures.explain(machine, "the device", failure, _build_for(machine, gpus))
        ]
    verdict = "agree" if result["right"] else "DISAGREE"
    detail = (
        f"a matmul and a convolution on {result['device']} {verdict} with float64 on the CPU (error {result['error']})"
    )
    if result["right"]:
        return {"status": "passed", "detail": detail}, []
    return {"status": "failed", "detail": detail}, [Problem("wrong-results", ERROR, detail, commands.USE_THE_CPU)]


def _build_for(machine: Machine, gpus: list[Gpu]) -> str | None:
    """The command that installs the next torch to try for the best GPU."""
    best_first = sorted(gpus, key=lambda gpu: (not gpu.usable, gpu.integrated, gpu.vendor != "nvidia"))
    # Once torch is there, a build for a lesser GPU would be a step back.
    candidates = best_first[:1] if machine.packages.torch else best_first
    return next(filter(None, (commands.install_torch_for(machine, gpu) for gpu in candidates)), None)


def _first_torch(machine: Machine, gpus: list[Gpu]) -> str:
    pythons = machine.matrix["directml"]["pythons"]
    suits_directml = machine.system in ("windows", "wsl") and machine.python in pythons
    package = "torch-directml" if gpus and suits_directml else "torch"
    return _build_for(machine, gpus) or commands.pip(machine, "install", package)


def _two_runtimes(machine: Machine, backend: Capabilities, names: list[str]) -> Problem:
    suited = [provider.package for provider in providers.for_gpu(backend) if not backend.shares_host_memory]
    keep = next((name for name in suited if name in names), min(names))
    steps = commands.pip(machine, "uninstall", "-y", *sorted(names)), commands.pip(machine, "install", keep)
    message = f"{' and '.join(sorted(names))} are both installed, and overwrite each other"
    return Problem("two-onnxruntimes", ERROR, message, commands.in_turn(machine, *steps))


def _engines(machine: Machine, backend: Capabilities) -> list[dict[str, Any]]:
    """For each engine, what it lacks here."""

    def compiler() -> bool:
        return bool(machine.ask("c++ compiler", has_compiler))

    unavailable_reason = {name: why_unavailable(name.lower(), backend, machine.packages, compiler) for name in _ENGINES}
    return [
        {"name": name, "available": not reason, "reason": reason or ""} for name, reason in unavailable_reason.items()
    ]


def _triton(machine: Machine, backend: Capabilities) -> str | None:
    """What becomes of a program's own Triton kernels, where devshim is what runs them."""
    if not backend.runs_kernels_on_host:
        return "a program's own kernels cannot run here" if backend.emulates_cuda else None
    version = next(iter(machine.packages.versions(TRITONS).values()), "")
    if versions.is_supported(version):
        return f"a program's own kernels run on the CPU, with Triton {version}"
    return f"a program's own kernels need {versions.REQUIREMENT}"


def _cuda_cpp(machine: Machine, backend: Capabilities) -> str | None:
    """What becomes of a program's own CUDA C++, where devshim is what builds it."""
    if not backend.emulates_cuda:
        return None
    if not backend.shares_host_memory:
        return "a program's own kernels need --backend cpu"
    if not machine.is_live:
        return "a program's own kernels are built for the CPU on Linux, with g++ or clang++"
    return toolchain.why_unusable() or f"a program's own kernels are built for the CPU, with {toolchain.command()[0]}"


def _quantized_kernel(machine: Machine, backend: Capabilities) -> str:
    """What runs devshim's own quantized layers."""
    if backend.runs_cuda:
        return ""
    if backend.shares_host_memory:
        return (
            machine.ask("quantized kernel", cpu_library.describe)
            or "the native kernel, if devshim was installed with it"
        )
    if not backend.emulates_cuda and machine.packages.versions(TRITONS):
        return "Triton if a trial at their first use passes, or else plain torch"
    return backend.describe_quantized_kernel(machine) or "plain torch"
