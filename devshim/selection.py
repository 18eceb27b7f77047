"""Chooses the backend, once, for a process and all its children."""

from __future__ import annotations

from devshim import cache, plugins
from devshim.backend import Backend, Detection
from devshim.errors import UsageError
from devshim.options import Options
from devshim.session import Session
from devshim.visibility import hiding_variable


def plan_session(options: Options) -> Session:
    backends = {module: plugins.load_backend(module) for module in plugins.find_modules("backends")}
    candidates = sorted(backends.items(), key=lambda item: item[1].rank)
    if options.backend is not None:
        names = ", ".join(backend.name for _, backend in candidates)
        candidates = [item for item in candidates if item[1].name == options.backend]
        if not candidates:
            raise UsageError(f"the backend {options.backend!r} is not available; choose from {names}")

    reasons: list[str] = []
    for module, backend in candidates:
        found = backend.detect(options)
        if found.usable:
            banner = _banner(backend, found, options, reasons)
            return Session(options, module, found, plugins.find_modules("patches"), cache.folder(), banner)
        reasons.append(found.summary)
    advice = found.advice or "leave out --backend to use the best device here"
    raise UsageError(f"the {backend.name} backend is not available: {found.summary}; {advice}")


def _banner(backend: Backend, found: Detection, options: Options, reasons: list[str]) -> str:
    line = f"using {found.summary}"
    if found.native:
        return f"{line} with CUDA; nothing is rewritten"
    if backend.name == "cpu":
        line += ", because " + ("that backend was asked for" if options.backend else " and ".join(reasons))
    if setting := hiding_variable():
        line += f"; with {setting} the program sees no GPU"
    return line
