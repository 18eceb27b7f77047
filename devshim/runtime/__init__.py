"""What rewritten code calls, as `__devshim__`.

The functions here change nothing. They serve before torch is imported, which this module must not
do for the program, and after `unpatch()`. In between, `install` puts the working ones in their place.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from typing import Any

from devshim.runtime.dynamic_code import compiler, executable
from devshim.runtime.stand_ins import standing_in

__all__ = ["compiler", "executable", "standing_in"]

COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "in": lambda left, right: left in right,
    "not in": lambda left, right: left not in right,
    "startswith": lambda left, right: left.startswith(right),
}


def _unchanged(value: Any, *context: object) -> Any:
    return value


view = device = device_name = mark_host = dtype = pinning = keywords = callee = unwrapped = _unchanged
view_unless_rocm = as_host = as_cuda_type = asked = unless_denied = reanswer = _unchanged


def operands(left: Any, right: Any, *context: Any) -> tuple[Any, Any]:
    return left, right


def compare(left: Any, right: Any, rule: tuple[Any, ...], answer: str) -> Any:
    return COMPARISONS[rule[0]](left, right)


def answer_for_caller(function: str, positive: bool, fallback: str) -> str:
    return fallback


def view_of(module: str) -> Any:
    return view(sys.modules[module])


def import_all(module: str) -> None:
    """Follows `from torch.cuda import *`."""
    real, seen = sys.modules[module], view_of(module)
    names = getattr(real, "__all__", [name for name in vars(real) if not name.startswith("_")])
    sys._getframe(1).f_globals.update({name: getattr(seen, name) for name in names})
