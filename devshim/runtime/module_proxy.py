"""Proxies of torch's modules, in which the program finds a CUDA device. The modules themselves are not changed."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import torch

from devshim.core import events
from devshim.core.patcher import Patcher
from devshim.rewrite.torch_names import is_cuda_module

# Given a module's name, an attribute's name and its real value, the value that the program sees.
Substitute = Callable[[str, str, Any], Any]

_proxies: dict[str, ModuleType] = {}


def proxy(value: Any) -> Any:
    if value is torch:
        return _proxies.get("torch", value)
    if isinstance(value, ModuleType):
        return _proxies.get(value.__name__, value)
    return value


def install(patcher: Patcher, overrides: Mapping[str, Any], fallback: Substitute) -> None:
    """`overrides` holds the program's values by their full names. `fallback` gives the others."""
    real_values = {}
    owners = {name.rpartition(".")[0] for name in overrides}
    names = {"torch", "torch.backends", *owners, *(name for name in sys.modules if is_cuda_module(name))}
    for name, value in overrides.items():
        module, _, attribute = name.rpartition(".")
        real_values[name] = getattr(sys.modules.get(module), attribute, value)

    def substitute(module: str, attribute: str, real: Any) -> Any:
        name = f"{module}.{attribute}"
        if isinstance(real, ModuleType):
            return proxy(real)
        if name in overrides:
            # What the program itself put there, as `mock.patch("torch.cuda.is_available")` does, stands.
            return overrides[name] if real is real_values[name] else real
        return fallback(module, attribute, real)

    _proxies.update(
        {name: make_proxy(patcher, sys.modules[name], substitute, True) for name in names if name in sys.modules}
    )
    for name, value in overrides.items():
        if isinstance(value, ModuleType):  # One that this torch lacks.
            owner, _, attribute = name.rpartition(".")
            vars(_proxies[owner])[attribute] = value
    patcher.on_undo(_proxies.clear)


def make_proxy(patcher: Patcher, real: ModuleType, substitute: Substitute, is_counted: bool = False) -> ModuleType:
    """A module that reads from `real` through `substitute`, and writes to it."""
    active = True
    # For each name that was substituted, the real value and the one shown.
    shown: dict[str, tuple[Any, Any]] = {}

    def look_up(attribute: str) -> Any:
        value = getattr(real, attribute)
        if not active:
            return value
        if attribute in shown and shown[attribute][0] is value:
            return shown[attribute][1]
        seen = substitute(real.__name__, attribute, value)
        name = f"{real.__name__}.{attribute}" if is_counted and not attribute.startswith("_") else ""
        # Coming through here costs a microsecond, so the next read takes a shorter way.
        if isinstance(value, ModuleType):
            vars(made)[attribute] = seen
        elif seen is not value:
            setattr(Proxy, attribute, _until_replaced(vars(real), attribute, value, seen, look_up, name))
            _count(name)
        if seen is not value:
            shown[attribute] = value, seen
        return seen

    class Proxy(ModuleType):
        def __setattr__(self, attribute: str, value: Any) -> None:
            vars(self).pop(attribute, None)
            # A program that puts back what it read must not leave a substitute in the real module.
            original, seen = shown.get(attribute, (value, value))
            setattr(real, attribute, original if value is seen else value)

        def __delattr__(self, attribute: str) -> None:
            vars(self).pop(attribute, None)
            delattr(real, attribute)

        def __dir__(self) -> list[str]:
            return dir(real)

    made = Proxy(real.__name__)
    vars(made).update(__getattr__=look_up, __doc__=real.__doc__, __spec__=real.__spec__, __package__=real.__package__)
    identity = dict(vars(made))

    def pass_through() -> None:
        nonlocal active
        active = False
        vars(made).clear()
        vars(made).update(identity)
        for attribute in shown.keys() & vars(Proxy).keys():
            delattr(Proxy, attribute)
        _restore_globals({id(seen): original for original, seen in shown.values()} | {id(made): real})

    patcher.on_undo(pass_through)
    return made


def _until_replaced(
    namespace: dict[str, Any], attribute: str, original: Any, seen: Any, look_up: Callable[[str], Any], name: str
) -> property:
    """Programs mock names in the real module. The view must then show what they put there."""

    def read(proxy: Any) -> Any:
        if attribute in namespace and namespace[attribute] is original:
            _count(name)
            return seen
        return look_up(attribute)

    return property(read)


def _count(name: str) -> None:
    """Reads stand for calls. To wrap the functions would change their identity, which `unpatch()` and mocks need."""
    if name and not torch.compiler.is_compiling() and events.listener is not None:
        events.listener.redirected(name)


def _restore_globals(originals: Mapping[int, Any]) -> None:
    """Undo each `from torch.cuda import synchronize` that rewritten modules have run."""
    for module in list(sys.modules.values()):
        namespace = vars(module) if type(module) is ModuleType else {}
        if "__devshim__" in namespace:
            for name, value in list(namespace.items()):
                if id(value) in originals and (callable(value) or isinstance(value, ModuleType)):
                    namespace[name] = originals[id(value)]
