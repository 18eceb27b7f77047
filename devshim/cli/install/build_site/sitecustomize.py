"""Runs at the start of each build under `devshim install`, where nothing but the standard library can be imported.

It lends the build the installed torch. Where CUDA sources cannot be compiled, it takes them out of the package.
"""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_SETTINGS = json.loads(os.environ["DEVSHIM_BUILD"])


class _LendTorch:
    """The last finder. A build that never asks for torch stays isolated."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "torch":
            return None
        sys.path += [folder for folder in _SETTINGS["path"] if folder not in sys.path]
        return PathFinder.find_spec(name)


class _SkipCuda:
    """The first finder. It adapts torch's helpers for extensions once they are imported."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == "torch.utils.cpp_extension" else None
        if spec is None:
            return None
        run = spec.loader.exec_module

        def run_and_adapt(module: ModuleType) -> None:
            run(module)
            _skip_cuda_extensions(module)

        spec.loader.exec_module = run_and_adapt
        return spec  # type: ignore[no-any-return]


def _skip_cuda_extensions(cpp_extension: Any) -> None:
    import setuptools

    class CUDAExtension(setuptools.Extension):
        """torch's own fails at once if there is no toolkit."""

        def __init__(self, name: str, sources: Sequence[Any], *args: Any, **kwargs: Any) -> None:
            super().__init__(name, list(map(str, sources)))

    def is_cuda(extension: Any) -> bool:
        return isinstance(extension, CUDAExtension) or any(str(each).endswith(".cu") for each in extension.sources)

    distribution: Any = setuptools.Distribution
    initialize = distribution.__init__

    def without_cuda(self: Any, attrs: dict[str, Any] | None = None) -> None:
        if attrs and attrs.get("ext_modules"):
            for extension in filter(is_cuda, attrs["ext_modules"]):
                _report("skipped", extension.name)
            attrs = {**attrs, "ext_modules": [each for each in attrs["ext_modules"] if not is_cuda(each)]}
        initialize(self, attrs)

    distribution.__init__, cpp_extension.CUDAExtension = without_cuda, CUDAExtension
    # A package that looks for a toolkit then builds its version for the CPU, even where one is installed.
    cpp_extension.CUDA_HOME = None


def _explain(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
    if re.search(r"(?i)cuda|nvcc", str(error)):
        # pip unpacks a download into a folder whose name ends with a random number.
        _report("refused", re.sub(r"_[0-9a-f]{32}$", "", os.path.basename(os.getcwd())))
    sys.__excepthook__(kind, error, traceback)


def _report(event: str, name: str) -> None:
    """pip hides what a build prints."""
    with open(_SETTINGS["reports"], "a", encoding="utf-8") as file:
        file.write(json.dumps([event, name]) + "\n")


sys.meta_path.append(_LendTorch)
if _SETTINGS["skips_cuda"]:
    sys.meta_path.insert(0, _SkipCuda)
    sys.excepthook = _explain

# Give way to the sitecustomize that this one hides. If there is none, `site` expects the ImportError.
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != os.path.dirname(os.path.abspath(__file__))]
this_module = sys.modules.pop("sitecustomize")
__import__("sitecustomize")
