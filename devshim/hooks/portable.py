"""Portable versions of CUDA-only packages: what one consists of, and whether it is needed here."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import re
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NoReturn

from devshim.core import events, scope
from devshim.core.logging import warn_once
from devshim.core.patcher import Patcher
from devshim.core.plugins import Patch, Supplier
from devshim.core.rules import BLOCKS, CHANGES, WORKS, Rule, unneeded
from devshim.core.state import state
from devshim.hooks import finder

# The real package is absent, or its import fails, or it imports and its kernels cannot run. Or it is left alone.
ABSENT, BROKEN, WITHOUT_KERNELS, USABLE = "absent", "broken", "without kernels", "usable"
_WHY = {ABSENT: "is not installed", BROKEN: "is installed and fails to import", WITHOUT_KERNELS: "cannot run here"}
_NAMES_A_BINARY = r"(?i)cuda|libcu|libc10|libtorch|undefined symbol|DLL load|amp_C"


def is_supplied(package: str) -> bool:
    """Whether code that needs this package gets devshim's version of it."""
    found = state.suppliers.get(package)
    return isinstance(found, Package) and found.condition() != USABLE


class Package(Supplier):
    """`modules` gives, for each module of the package, the names that it takes from each module of `source`."""

    def __init__(
        self,
        name: str,
        version: str,
        source: str,
        modules: Mapping[str, Mapping[str, str]],
        marker: str,
        runs_on_rocm: Callable[[ModuleType], bool] = lambda real: True,
        core: str = "",
    ) -> None:
        """A word of `modules` may be `name=name_in_source`.

        `marker` is a path that tells the real package from another of its name, and `core` a module of it
        without which it is of no use.
        """
        super().__init__(self._for_import)
        self.name, self._version, self._source, self._marker = name, version, source, marker
        self._runs_on_rocm, self._core = runs_on_rocm, core or name
        self._table = modules
        parts = [module.split(".") for module in modules]
        self.module_names = sorted({".".join(path[:end]) for path in parts for end in range(1, len(path) + 1)})
        self._fails_to_import = False

    def patch(self, what: str, requirements: str, *rules: Rule) -> Patch:
        names = [f"{module}.{name}" for module in self._table for name, _, _ in self._entries(module)]
        return Patch(
            after_import=dict.fromkeys(self.module_names, self._adapt_installed),
            supplies={self.name: self},
            rules=(
                Rule(CHANGES, what, names=" ".join(names)),
                Rule(WORKS, "is supplied by devshim", names=f"{self.name}.__version__"),
                Rule(BLOCKS, f"is not in devshim's portable {self.name}", "use plain PyTorch there", names=self.name),
                unneeded(requirements),
                *rules,
            ),
        )

    def module(self, name: str) -> ModuleType:
        if name not in self.module_names:
            # With the module's own name, `from package import name` would put Python's words in place of these.
            raise ModuleNotFoundError(self._lacks(name), name=self.name)
        return self.modules[name]

    def _for_import(self, name: str) -> ModuleType:
        if events.listener is not None:
            events.listener.package_supplied(self)
        return self.module(name)

    def if_needed(self, announces: bool = True) -> contextlib.AbstractContextManager[None]:
        """Imports get the portable modules meanwhile, unless the real package works."""
        if (condition := self.condition()) == USABLE:
            return contextlib.nullcontext()
        if announces:
            self.announce(condition)
        return finder.completing(self.module_names) if condition == WITHOUT_KERNELS else finder.replacing(self.name)

    def announce(self, condition: str) -> None:
        if not state.options.quiet:
            warn_once(f"{self.name} {_WHY[condition]}, so devshim's portable version is used", self.name)

    def condition(self) -> str:
        if self.name in state.options.exclude or sys.modules.get(self.name, self) is None:
            return USABLE
        if self._fails_to_import:
            return BROKEN
        loaded = sys.modules.get(self.name)
        if loaded is not None and loaded is vars(self).get("modules", {}).get(self.name):
            return ABSENT
        spec = find_spec(self.name) if loaded is None else getattr(loaded, "__spec__", None)
        if spec is None:
            return ABSENT if loaded is None else USABLE
        if spec.origin is None and spec.submodule_search_locations:
            return USABLE if any(map(_holds_modules, spec.submodule_search_locations)) else ABSENT
        is_real = self._is_real(spec)
        if is_real and "torch" not in sys.modules:
            importlib.import_module("torch")
        try:
            if loaded is None or is_real:
                importlib.import_module(self._core if is_real else self.name)
        except Exception as error:
            # A module of the program's own, under the same name, has its own error to show.
            # PyPI's "apex" is another project, which people install by mistake.
            is_foreign = is_real or scope.is_installed(spec.origin or "")
            self._fails_to_import = is_foreign or re.search(_NAMES_A_BINARY, str(error)) is not None
            if not self._fails_to_import:
                raise
            return BROKEN
        return WITHOUT_KERNELS if self._lacks_kernels() else USABLE

    def _is_real(self, spec: ModuleSpec | None) -> bool:
        folders = (spec and spec.submodule_search_locations) or ()
        return any(os.path.exists(os.path.join(folder, self._marker)) for folder in folders)

    def _lacks_kernels(self) -> bool:
        real = sys.modules[self.name]
        if state.loaded_interface is None or not self._is_real(getattr(real, "__spec__", None)):
            return False
        return state.backend.emulates_cuda or not self._runs_on_rocm(real)

    def _adapt_installed(self, imported: ModuleType, patcher: Patcher) -> None:
        """An import that succeeds tells every library that the package works. So there, make it work."""
        top = imported.__name__
        above = [name for name in self.module_names if top.startswith(name + ".")]
        # While a package loads, its other modules need the real parts.
        if any(getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False) for name in above):
            return
        if self.name in state.options.exclude or self.name not in sys.modules or not self._lacks_kernels():
            return
        for name in self.module_names:
            if not (name + ".").startswith(top + "."):
                continue
            parent, _, child = name.rpartition(".")
            if (real := sys.modules.get(name)) is not None:
                for attribute, _, _ in self._entries(name):
                    patcher.set(real, attribute, getattr(self.module(name), attribute))
            elif sys.modules.get(parent) is not None:
                patcher.set(sys.modules[parent], child, self.module(name))  # Until the real one is imported.
        self._for_import(self.name)
        self.announce(WITHOUT_KERNELS)

    def _entries(self, module: str) -> list[tuple[str, str, str]]:
        """Each name in a module, with the source module that has it and its name there."""
        words = [(source, word) for source, text in self._table.get(module, {}).items() for word in text.split()]
        return [(word.partition("=")[0], source, word.rpartition("=")[2]) for source, word in words]

    @functools.cached_property
    def modules(self) -> dict[str, ModuleType]:
        from devshim.hooks import pickling

        made = {name: ModuleType(name, f"devshim's portable {name}") for name in self.module_names}
        for name, made_module in made.items():
            contents: dict[str, Any] = {
                attribute: getattr(importlib.import_module(f"{self._source}.{source}"), original)
                for attribute, source, original in self._entries(name)
            }
            # Sorted, a submodule comes after its package, and the real class is at home in the submodule.
            for attribute, value in contents.items():
                if getattr(value, "__name__", "") == attribute and value.__module__.startswith(self._source):
                    pickling.register(value, name)
            missing = functools.partial(self._missing_attribute, name)
            vars(made_module).update(contents, __path__=[], __getattr__=missing)
            parent, _, child = name.rpartition(".")
            if parent:
                setattr(made[parent], child, made_module)
        vars(made[self.name])["__version__"] = self._version
        return made

    def _missing_attribute(self, module: str, name: str) -> NoReturn:
        raise AttributeError(self._lacks(f"{module}.{name}"))

    def _lacks(self, name: str) -> str:
        return (
            f"devshim's portable {self.name} does not supply {name}; "
            "choose the program's plain PyTorch path if it has one"
        )


def _holds_modules(folder: str) -> bool:
    """False for a clone of the package's repository, which Python takes for the package if it lies in the project."""
    names = os.listdir(folder) if os.path.isdir(folder) else []
    return any(name.endswith(".py") for name in names) and "setup.py" not in names
