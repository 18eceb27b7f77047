"""Pickles name the real package's class for a portable one, so that they load on NVIDIA too.

pickle wants to import what it names, and a portable package is never left in `sys.modules`. `torch.save` and
`torch.load` are given it while they run. Any other pickler writes a call of `pkgutil.resolve_name`, which finds it.
"""

from __future__ import annotations

import contextlib
import copyreg
import functools
import pickle
import pkgutil
from collections.abc import Iterator
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch

from devshim.core.patcher import Patcher
from devshim.core.state import state

# For each portable class and function that has been loaded, the module of the real package that has it.
real_names: dict[Any, str] = {}
# Release 0.1.0 pickled them as members of `devshim.patches._portable.<key>`.
MOVED = {
    **{f"apex_{name}": f"apex.{name}" for name in "amp batch_norm casts norms optimizers parallel utilities".split()},
    **{f"flash_{name}": f"flash_attn.{name}" for name in "layers norms padding rotary varlen".split()},
    "flash": "flash_attn.interface",
    "flash_cache": "flash_attn.kvcache",
    "flash_rules": "flash_attn.masks",
    **{f"xformers_{name}": f"xformers.{name}" for name in "attention layers masks".split()},
    **{name: f"_common.{name}" for name in "attention norms refusal sequences".split()},
}


def register(portable: Any, module: str) -> None:
    """Attention masks are left out: they hold other attributes than the real ones, and are never saved for long."""
    if isinstance(portable, type) and issubclass(portable, torch.nn.Module | torch.optim.Optimizer):
        portable.__reduce_ex__ = _reduce  # type: ignore[assignment]
        real_names[portable] = module
    elif isinstance(portable, FunctionType):
        real_names[portable] = module


class _New:
    """Makes an empty instance of a portable class, and is pickled as the same for the real one."""

    def __init__(self, kind: type) -> None:
        self._kind = kind

    def __call__(self) -> Any:
        return object.__new__(self._kind)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (vars(copyreg)["__newobj__"], _RealClass(self._kind))


class _RealClass(_New):
    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"{real_names[self._kind]}:{self._kind.__name__}",)


def _reduce(self: Any, protocol: int) -> Any:
    reduced, kind = object.__reduce_ex__(self, max(protocol, 2)), type(self)
    is_named_wrongly = real_names.get(kind, kind.__module__) != kind.__module__
    return (_New(kind), (), *reduced[2:]) if is_named_wrongly and reduced[1] == (kind,) else reduced


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        with _importable(module):
            return super().find_class(module, name)


def _importable(module: str, announces: bool = True) -> Any:
    if_needed = getattr(state.suppliers.get(module.partition(".")[0]), "if_needed", None)
    return if_needed(announces) if if_needed else contextlib.nullcontext()


@contextlib.contextmanager
def _under_real_names() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for package in {module.partition(".")[0] for module in real_names.values()}:
            if isinstance(supplying := _importable(package, announces=False), contextlib.nullcontext):
                continue  # The real one works, and pickle would find another class under that name.
            stack.enter_context(supplying)
            for portable in (each for each, module in real_names.items() if module.partition(".")[0] == package):
                stack.callback(setattr, portable, "__module__", portable.__module__)
                portable.__module__ = real_names[portable]
        yield


def adapt(serialization: ModuleType, patcher: Patcher) -> None:
    ours = SimpleNamespace(**{**vars(pickle), "Unpickler": _Unpickler})

    def wrap_load(name: str) -> None:
        original = getattr(serialization, name)

        @patcher.replace(serialization, name)
        def load(file: Any, map_location: Any, pickle_module: Any, *args: Any, **kwargs: Any) -> Any:
            return original(file, map_location, ours if pickle_module is pickle else pickle_module, *args, **kwargs)

    for save, load in (("_save", "_load"), ("_legacy_save", "_legacy_load")):
        patcher.replace(serialization, save)(_under_real_names()(getattr(serialization, save)))
        wrap_load(load)
    original_allowed: Any = torch._weights_only_unpickler._get_user_allowed_globals

    @patcher.replace(torch._weights_only_unpickler, "_get_user_allowed_globals")
    def allowed_globals() -> dict[str, Any]:
        """A class that the program gave to `add_safe_globals` is safe under each of its names."""
        allowed: dict[str, Any] = original_allowed()
        for each in [each for each in allowed.values() if each in real_names]:
            olds = (old for old, new in MOVED.items() if each.__module__ == f"devshim.patches.{new}")
            for module in (real_names[each], *(f"devshim.patches._portable.{old}" for old in olds)):
                allowed[f"{module}.{each.__name__}"] = each
        return allowed
