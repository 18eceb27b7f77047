"""What `cpp_extension.load` returns: a module that is built when something in it is first needed."""

from __future__ import annotations

import importlib.util
import re
import threading
from types import ModuleType
from typing import Any

import torch

from .build import Build, BuildError
from .syntax import Source


class LazyExtension(ModuleType):
    __is_cuda_kernel__ = True

    def __init__(self, build: Build) -> None:
        super().__init__(build.name)
        self.__build, self.__lock = build, threading.Lock()
        self.__real: ModuleType | None = None
        # Programs take these at import, as in `fused = module.fused`, and may never call them.
        for name in (name for text in build.texts.values() for name in _functions(text)):
            vars(self)[name] = self.__deferred(name)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.load_now(), name)

    def __deferred(self, name: str) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            return getattr(self.__real or self.load_now(), name)(*args, **kwargs)

        def launch(*args: Any, **kwargs: Any) -> Any:
            # Dynamo must not trace into the build.
            return (torch.compiler.disable(call) if torch.compiler.is_compiling() else call)(*args, **kwargs)

        vars(launch).update(__is_cuda_kernel__=True)
        launch.__name__ = f"{self.__name__}.{name}"
        return launch

    def load_now(self) -> ModuleType:
        with self.__lock:
            if self.__real is None:
                self.__real = import_library(self.__name__, self.__build.library())
        return self.__real


def import_library(name: str, path: str) -> ModuleType:
    spec: Any = importlib.util.spec_from_file_location(name, path)
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        raise BuildError(f"the CUDA extension {name} was built for the CPU, but does not load: {error}") from error
    return module


def _functions(text: str) -> list[str]:
    """The module's functions, where the text leaves no doubt about them."""
    if "PYBIND11_MODULE" not in text:
        return []
    code = Source(text).code
    start = code.find("PYBIND11_MODULE")
    if start < 0 or re.search(r"#\s*(?:if|endif)|\bclass_\b|\bdef_submodule\b", code[start:]):
        return []
    return [text[slice(*found.span(1))] for found in re.compile(r'\.def\s*\(\s*"( +)"').finditer(code, start)]
