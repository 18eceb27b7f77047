"""Vector forms of libm's functions. torch has them from SLEEF, within one unit in the last place."""

from __future__ import annotations

import contextlib
import ctypes
from typing import Any, cast

from devshim.runtime.threads import exported_by_torch

_NAMES = "sin cos tan asin acos atan atan2 tanh exp exp2 exp10 expm1 log log2 log10 log1p pow cbrt erf".split()
FUNCTIONS = {
    **{f"{name}f": f"Sleef_{name}f8_u10" for name in _NAMES},
    **{name: f"Sleef_{name}d4_u10" for name in _NAMES},
}


def lend_to(library: ctypes.CDLL) -> None:
    """Sets the pointers that a compiled kernel has for those which it calls. With a null one, it calls libm."""
    for name, symbol in FUNCTIONS.items():
        with contextlib.suppress(ValueError):
            pointer = ctypes.c_void_p.in_dll(library, f"vector_{name}")
            pointer.value = ctypes.cast(cast(Any, exported_by_torch(symbol)), ctypes.c_void_p).value
