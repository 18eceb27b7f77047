"""Lets an import of an absent CUDA-only package succeed, for the one statement that needs it.

A stand-in never stays in `sys.modules`: torch and every other library that looks for the package
must still find it absent.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

from devshim.state import state


@contextlib.contextmanager
def _supplying(package: str) -> Iterator[None]:
    finder = _StandInFinder(package)
    sys.meta_path.append(finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        for name in finder.made:
            sys.modules.pop(name, None)


def standing_in(package: str) -> contextlib.AbstractContextManager[None]:
    if package not in state.stand_ins or package in sys.modules or find_spec(package) is not None:
        return contextlib.nullcontext()
    from devshim.runtime.call_sites import has_fallback

    return contextlib.nullcontext() if has_fallback(importing=True) else _supplying(package)


class _StandInFinder:
    def __init__(self, package: str) -> None:
        self._package = package
        self.made: list[str] = []

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] == self._package else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        self.made.append(spec.name)
        module: ModuleType = state.stand_ins[self._package](spec.name)
        return module

    def exec_module(self, module: ModuleType) -> None:
        """A stand-in is complete when it is made."""
