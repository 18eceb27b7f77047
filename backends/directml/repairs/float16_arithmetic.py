"""Sums, differences, products and quotients of float16 tensors, and their comparisons with numbers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from devshim.runtime.fallback.calls import Call
from devshim.runtime.fallback.repairs import Repair

from .. import float16, raw
from ..device import CPU
from ..shaders import arithmetic, rounding
from .widening import has_float16, in_float32

ARITHMETIC = ("add", "sub", "mul", "div")
_LARGEST = torch.finfo(torch.float16).max


def _is_host_scalar(value: Any) -> bool:
    return not isinstance(value, Tensor) or (value.is_cpu and not value.dim())


def _has_host_scalar(call: Call) -> bool:
    """A Python number in second place needs no row, since DirectML takes it as it is."""
    has_one = _is_host_scalar(call.self) or (isinstance(call.other, Tensor) and _is_host_scalar(call.other))
    on_device = [tensor.dtype for tensor in call.inputs if not tensor.is_cpu]
    return has_one and on_device == [torch.float16] and torch.result_type(call.self, call.other) is torch.float16


def _with_host_scalar(call: Call) -> Any:
    result = in_float32(call)
    return result if call.outputs else result.half()


def _is_inexact(call: Call) -> bool:
    if not has_float16(call) or call.get("rounding_mode"):
        return False
    numbers = [value for value in (call.other, call.get("alpha")) if isinstance(value, int | float)]
    return any(number != 1 for number in numbers) or not float16.arithmetic_is_exact()


def _exactly(call: Call) -> Any:
    if not rounding.is_enabled:
        return in_float32(call)
    name, out = call.signature.name.removesuffix("_"), call.outputs[0] if call.outputs else None
    result = arithmetic.compute(name, call.self, call.other, call.arguments.get("alpha", 1), out)
    return in_float32(call) if result is None else result


def _compares_beyond_range(call: Call) -> bool:
    return len(call.inputs) == 1 and call.inputs[0].dtype is torch.float16 and abs(call.other) > _LARGEST


def _compare_with_rounded(call: Call) -> Any:
    rounded = torch.tensor(float(call.other), device=CPU).half().item()
    return getattr(torch, call.signature.name.removesuffix("_"))(call.self, raw.constant(rounded, torch.float16))


# It comes before the common rows, which would upload the scalar and give it the other operand's type.
HOST_SCALAR = Repair("", "a CPU scalar would be rounded to float16 first", _has_host_scalar, _with_host_scalar)

REPAIRS = [
    Repair(
        " ".join(ARITHMETIC), "a number is rounded to float16 first, or the result toward zero", _is_inexact, _exactly
    ),
    Repair(
        "eq ne lt le gt ge", "a number beyond float16's range is refused", _compares_beyond_range, _compare_with_rounded
    ),
]
