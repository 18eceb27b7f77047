"""Which code is the program's, and so is rewritten and sees a CUDA device."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Collection, Iterable

from devshim.core.origin import SITE_FOLDER
from devshim.core.state import state

# These choose a device from what torch really has, and break if told of a GPU that is not there. Patches add theirs.
device_aware = set(
    """
    devshim torch torchgen functorch torchvision torchaudio torchao torch_directml torch_xla
    deepspeed onnx onnxscript openvino tensorflow jax jaxlib cupy numba
    """.split()
)
# The modules of those packages that are rewritten all the same, and the packages that have none.
_rewritten: set[str] = set()
_untouched = set(device_aware)
# This one is device-aware too, but programs have modules of the same name.
_DEVICE_AWARE_IF_INSTALLED = frozenset({"kernels"})
# Imported with torch, large, and free of CUDA code: reading their sources would only slow start-up.
_WITHOUT_CUDA = frozenset({"numpy", "sympy", "mpmath", "networkx", "scipy", "pandas", "IPython", "_pytest"})
# These compile and run the user's script themselves. Rewriting their `exec` reaches it.
_SCRIPT_RUNNERS = frozenset("cProfile profile pdb bdb trace doctest coverage.execfile setuptools.build_meta".split())

_STANDARD_LIBRARY = os.path.normcase(os.path.dirname(os.__file__)) + os.sep
_INSTALLED = re.compile(r".*[\\/](?:site|dist)-packages[\\/](.*)")
# Every construct that the transformer changes has one of these. All are ASCII in any source encoding.
_CLUE = re.compile(rb"cuda|torch|device|is_cpu|pin_memory|triton|exec|eval|compile")


def declare(packages: Iterable[str], rewritten: Iterable[str] = ()) -> None:
    """Add a plug-in's device-aware packages, and those of their modules that place a model."""
    device_aware.update(packages)
    _rewritten.update(rewritten)
    _untouched.update(device_aware)
    _untouched.difference_update(name.partition(".")[0] for name in _rewritten)


def wants_file(name: str, path: str) -> bool:
    """Whether a module belongs to the program, by its name and place."""
    options = state.options
    if not options.include and name.partition(".")[0] in _untouched:
        return False  # torch alone imports a thousand modules.
    names = {name, _installed_name(path) or name}
    excluded, included = _longest_match(names, options.exclude), _longest_match(names, options.include)
    if excluded or included:
        return included > excluded
    if name in _SCRIPT_RUNNERS or _longest_match(names, _rewritten):
        return True
    if is_standard(path) or path.startswith(SITE_FOLDER):
        return False
    packages = {name.partition(".")[0] for name in names}
    if packages & _DEVICE_AWARE_IF_INSTALLED and is_installed(path):
        return False
    return not packages & device_aware and not packages & _WITHOUT_CUDA


def is_device_placement(name: str) -> bool:
    return name.partition(".")[0] in device_aware and bool(_longest_match({name}, _rewritten))


def wants_source(name: str, path: str, source: bytes) -> bool:
    """Whether a module that `wants_file` is worth parsing."""
    if name.partition(".")[0] in device_aware and not state.options.include:
        return b"cuda" in source or b"torch.device(" in source
    if name not in _SCRIPT_RUNNERS and is_installed(path):
        return b"torch" in source or b"cuda" in source or _names_supplied_package(source)
    return may_need_rewriting(source)


def may_need_rewriting(source: bytes | str) -> bool:
    source = source.encode(errors="replace") if isinstance(source, str) else source
    return bool(_CLUE.search(source)) or _names_supplied_package(source)


def _names_supplied_package(source: bytes) -> bool:
    return any(package.encode() in source for package in state.suppliers)


@functools.lru_cache(maxsize=4096)
def is_installed(path: str) -> bool:
    return _INSTALLED.match(path) is not None


def is_standard(path: str) -> bool:
    return path.startswith("<frozen ") or (
        os.path.normcase(path).startswith(_STANDARD_LIBRARY) and not is_installed(path)
    )


def _installed_name(path: str) -> str | None:
    """A library's file may be run as a script or loaded under any name. Its path still tells."""
    match = _INSTALLED.match(path)
    return re.sub(r"[\\/]", ".", match[1].removesuffix(".py")) if match else None


def _longest_match(names: set[str], packages: Collection[str]) -> int:
    if packages and "__main__" in names:
        names = names | {os.path.splitext(os.path.basename(sys.argv[0]))[0]}
    return max((len(p) for p in packages for name in names if name == p or name.startswith(p + ".")), default=0)
