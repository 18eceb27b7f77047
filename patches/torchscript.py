"""TorchScript. It compiles from the source file, so it never sees the rewrite."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from devshim.patcher import Patcher
from devshim.plugins import Patch
from devshim.state import state


def _adapt(jit: ModuleType, patcher: Patcher) -> None:
    if not state.target.emulates_cuda or not hasattr(jit, "script"):  # torch 2.16 has none.
        return
    native_script, native_load, native_parse = jit.script, jit.load, jit.frontend.parse_def

    @patcher.replace(jit.frontend, "parse_def")
    def parse_def(function: Any) -> Any:
        from devshim.rewrite import scope

        from . import _script_source

        parsed = native_parse(function)
        if scope.wants_file(str(function.__module__), parsed.filename or ""):
            _script_source.answer_questions(parsed.ast, function)
        return parsed

    @patcher.replace(jit, "script")
    def script(obj: Any, optimize: Any = None, _frames_up: int = 0, *args: Any, **kwargs: Any) -> Any:
        from . import _script_graphs

        return _script_graphs.retarget(native_script(obj, optimize, _frames_up + 1, *args, **kwargs))

    @patcher.replace(jit, "load")
    def load(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        from devshim.runtime import placement

        from . import _script_graphs

        if map_location is None and state.target.device.type == "cpu":
            map_location = "cpu"
        return _script_graphs.retarget(native_load(f, placement.device(map_location), *args, **kwargs), loaded=True)


PATCH = Patch(after_import={"torch.jit": _adapt})
