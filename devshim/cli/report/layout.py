"""The report as lines of text, for the terminal and for Markdown alike."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from devshim.cli.report import Report
from devshim.cli.report.cases import DTYPES

GOOD, BAD, MINOR, PLAIN = "good", "bad", "minor", "plain"
BENCH_TITLE = "Milliseconds, and the speed against float32 on the CPU"


class Line(NamedTuple):
    text: str
    tone: str = PLAIN


def sections(report: Report) -> dict[str, list[Line]]:
    """Each label with its lines. Those with nothing to say are left out."""
    system, torch, check = report["system"], report["torch"], report["check"]
    place = _joined(" ", system["os"], system["kernel"], system["container"] and "in a container")
    all_sections = {
        "System": [Line(f"{place}, Python {system['python']}, devshim {report['devshim']}")],
        "GPUs": [line for gpu in report["gpus"] for line in _gpu(gpu)] or [Line("none found")],
        "torch": [Line(_torch(torch)) if torch else Line("not installed", BAD)],
        "Backend": list(_backends(report)),
        "Variables": [
            Line(f"unset {name}" if value is None else f"{name}={value}") for name, value in report["env"].items()
        ]
        or [Line("none needed")],
        "Quirks": list(map(Line, report["quirks"])),
        "Dtypes": [Line(", ".join(report["dtypes"]) or "unknown")],
        "Engines": list(_engines(report["engines"])),
        "Quantized": list(_quantized(report)),
        "Triton": [Line(report["triton"])] if report["triton"] else [],
        "CUDA C++": [Line(report["cuda_cpp"])] if report["cuda_cpp"] else [],
        "onnxruntime": [_library(report["onnxruntime"], "providers")],
        "TensorFlow": [_library(report["tensorflow"], "gpus")] if report["tensorflow"] else [],
        "Check": [
            Line(f"{check['status']}: {check['detail']}", {"passed": GOOD, "failed": BAD}.get(check["status"], MINOR))
        ],
    }
    return {label: lines for label, lines in all_sections.items() if lines}


def bench_rows(report: Report) -> list[list[Line]]:
    """The head, then a row for each operator."""
    cells: dict[str, list[Line]] = {}
    for row in report["bench"]:
        timing = f"{row['seconds'] * 1e3:.2f} ({row['speedup']:.1f}x)" if "seconds" in row else ""
        text = _joined(" ", timing, row["mark"].upper(), row.get("failure"))
        cells.setdefault(row["operator"], []).append(Line(text, BAD if row["mark"] else PLAIN))
    return [list(map(Line, ("Operator", *DTYPES))), *([Line(name), *row] for name, row in cells.items())]


def _gpu(gpu: dict[str, Any]) -> Iterator[Line]:
    memory = gpu["memory"] and f"{gpu['memory'] / 2**30:.3g} GB"
    details = _joined(
        ", ", gpu["arch"], memory, gpu["integrated"] and "integrated", gpu["driver"] and f"driver {gpu['driver']}"
    )
    yield Line(gpu["name"] + (f" ({details})" if details else ""), GOOD if gpu["usable"] else PLAIN)
    if not gpu["usable"]:
        yield Line(f"  not used: {gpu['reason']}", MINOR)


def _torch(torch: dict[str, Any]) -> str:
    version = torch["rocm"] or (torch["hip"] and f"with HIP {torch['hip']}") or torch["cuda"]
    return f"{torch['version']}, built for {_joined(' ', torch['kind'], version)}"


def _backends(report: Report) -> Iterator[Line]:
    for backend in sorted(report["backends"], key=lambda backend: backend["name"] != report["backend"]):
        if backend["name"] == report["backend"]:
            yield Line(f"{backend['name']}: {backend['summary']}", GOOD)
        else:
            yield Line(
                f"not {backend['name']}: {'it would work too' if backend['usable'] else backend['summary']}", MINOR
            )


def _engines(engines: list[dict[str, Any]]) -> Iterator[Line]:
    yield Line(", ".join(engine["name"] for engine in engines if engine["available"]) or "none")
    if absent := [f"{engine['name']} ({engine['reason']})" for engine in engines if not engine["available"]]:
        yield Line(f"not {', '.join(absent)}", MINOR)


def _quantized(report: Report) -> Iterator[Line]:
    if report["quantized_kernel"]:
        yield Line(f"ChatGLM, bitsandbytes, GPTQ and AWQ, by {report['quantized_kernel']}")
    if report["quantized"]:
        yield Line(
            ("with kernels of their own: " if report["quantized_kernel"] else "") + ", ".join(report["quantized"])
        )


def _library(library: dict[str, Any] | None, key: str) -> Line:
    if library is None:
        return Line("not installed")
    found = library[key]
    seen = (
        ", ".join(found) if isinstance(found, list) else found is not None and f"sees {found} GPU{'s' * (found != 1)}"
    )
    return Line(_joined(": ", ", ".join(f"{name} {version}" for name, version in library["packages"].items()), seen))


def _joined(separator: str, *parts: object) -> str:
    return separator.join(str(part) for part in parts if part)
