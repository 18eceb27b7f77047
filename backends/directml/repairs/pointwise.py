"""Operators that work element by element."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from devshim.runtime.fallback.calls import Call, run_original
from devshim.runtime.fallback.repairs import Repair

from .. import raw
from ..device import aten
from .common import LARGEST_EXACT_INTEGER
from .composites import silu_backward
from .helpers import MISSING, floats, numbers

_32_BITS = "it computes int64 in 32 bits"


def _relu(call: Call) -> Tensor:
    """Its own gradient, with the input for the incoming one, keeps NaN."""
    out = call.outputs[0] if call.outputs else raw.empty(call.self.shape, call.self.dtype)
    return raw.threshold_backward(call.self, call.self, 0, grad_input=out)


def _lerp(call: Call) -> Tensor:
    start, end, weight = call.self, call.end, call.weight
    step = end - start
    # As in torch, each end is reached exactly.
    if isinstance(weight, Tensor):
        return torch.where(weight.abs() < 0.5, start + weight * step, end - step * (1 - weight))
    if abs(weight) < 0.5:
        return torch.add(start, step, alpha=weight, out=call.out)
    return torch.add(end, step, alpha=weight - 1, out=call.out)


def _elu(call: Call) -> Tensor:
    negative = torch.expm1(call.self * call.input_scale) * (call.alpha * call.scale)
    return torch.where(call.self > 0, call.self * call.scale, negative)


def _elu_backward(call: Call) -> Tensor:
    x, factor = call.self_or_result, call.alpha * call.scale
    slope = (x + factor if call.is_result else torch.exp(x * call.input_scale) * factor) * call.input_scale
    return torch.where(x <= 0, slope, call.scale) * call.grad_output  # type: ignore[no-any-return]


def _nan_to_num(call: Call) -> Tensor:
    x, limits = call.self, torch.finfo(call.self.dtype)
    x = torch.where(x == math.inf, limits.max if call.posinf is None else call.posinf, x)
    x = torch.where(call.self == -math.inf, limits.min if call.neginf is None else call.neginf, x)
    return torch.where(call.self.isnan(), call.nan or 0.0, x)


def _rsub(call: Call) -> Tensor:
    return torch.neg(call.self * call.alpha) + call.other  # type: ignore[no-any-return]


def _scaled_sum(call: Call) -> Tensor:
    factor = -call.alpha if call.signature.name.startswith("sub") else call.alpha
    return torch.add(call.self, call.other * factor, out=call.out)


def _scaled_term(call: Call) -> Tensor:
    combine = torch.mul if call.signature.name.startswith("addcmul") else torch.div
    return torch.add(call.self, combine(call.tensor1, call.tensor2), alpha=call.value, out=call.out)


def _has_float32_factor(call: Call) -> bool:
    return call.arguments.get("alpha", call.get("value")) != 1 and call.out.dtype is torch.float32


def _clamp(call: Call) -> Tensor:
    x: Tensor = call.self
    least, most = call.arguments.get("min", call.get("min_val")), call.arguments.get("max", call.get("max_val"))
    for bound, is_beyond, limit in ((least, torch.lt, torch.maximum), (most, torch.gt, torch.minimum)):
        if bound is not None:
            x = limit(x, bound) if isinstance(bound, Tensor) else torch.where(is_beyond(x, bound), bound, x)
    return x if call.outputs else x.to(call.self.dtype)


def _is_int64(call: Call) -> bool:
    return call.self.dtype is torch.int64 if isinstance(call.self, Tensor) else False


def _compare_with_tensor(call: Call) -> Tensor:
    compare = getattr(torch, call.signature.name)
    if abs(call.other) < LARGEST_EXACT_INTEGER:  # No other integer rounds to the same float.
        return compare(call.self.float(), raw.constant(call.other))  # type: ignore[no-any-return]
    return compare(call.self, call.self.new_full((), call.other))  # type: ignore[no-any-return]


def _order_by_difference(call: Call) -> Tensor:
    """As floats where those differ. Otherwise the two are close, and their difference cannot overflow."""
    left, right = call.self.float(), call.other.float()
    close = left == right
    compare = getattr(torch, call.signature.name)
    return torch.where(close, compare((call.self - call.other).float(), 0), compare(left, right))


def _keeping_nan(call: Call) -> Tensor:
    unknown = functools.reduce(torch.logical_or, map(torch.isnan, call.inputs))
    return torch.where(unknown, math.nan, _run_apart(call))


def _run_apart(call: Call, /, **changes: Tensor) -> Tensor:
    """DirectML's result in a new tensor, since `out` may be an input that is still needed."""
    return call.run_original(**changes, out=torch.empty_like(call.out))  # type: ignore[no-any-return]


def _asinh(call: Call) -> Any:
    size = call.self.abs()
    return torch.where(size > 100, size.log() + math.log(2), _run_apart(call, self=size)) * call.self.sign()


def _acosh(call: Call) -> Tensor:
    x = call.self
    return torch.where(x < 1, math.nan, torch.where(x > 1000, x.log() + math.log(2), _run_apart(call)))


def _has_ordinary_exponent(call: Call) -> bool:
    return not isinstance(call.exponent, Tensor) and 0 < call.exponent < 2**24


def _power(call: Call) -> Tensor:
    base, exponent = (
        x.float() if isinstance(x, Tensor) else call.out.new_full((), x, dtype=torch.float32)
        for x in (call.self, call.exponent)
    )
    base, exponent = (x.contiguous() for x in torch.broadcast_tensors(base, exponent))
    size = base.abs()
    ordinary = run_original(aten.pow.Tensor_Tensor_out, size, exponent, out=torch.empty_like(size))
    # This is not finite where either is 0, infinite or NaN, and its exponential is then the right limit.
    logarithm = size.log() * exponent
    result = torch.where(logarithm.abs() < 100, ordinary, logarithm.exp())
    result = torch.where((size == 1) & exponent.isinf() | (base == 1) | (exponent == 0), 1, result)
    is_odd = exponent - (exponent / 2).floor() * 2 == 1
    has_no_root = (exponent.floor() != exponent) & (size < math.inf)
    return torch.where(base < 0, torch.where(has_no_root, math.nan, torch.where(is_odd, -result, result)), result)


def _extreme(call: Call) -> Tensor:
    keeps = call.self >= call.other if call.signature.name == "maximum" else call.self <= call.other
    return torch.where(keeps | call.self.isnan(), call.self, call.other)


def _small_power(call: Call) -> Any:
    base = call.self.float() if call.self.dtype is torch.float16 and call.exponent > 2 else call.self
    square = base if call.exponent == 2 else base * base
    return torch.mul(square, base, out=call.out if call.out.dtype is base.dtype else None)


def _near_zero(second: float, third: float) -> Callable[[Call], Tensor]:
    """Three terms of a function's series, where DirectML's `exp(x) - 1` or `log(1 + x)` has lost most digits."""

    def compute(call: Call) -> Tensor:
        x = call.self.float()
        series = x + x * x * (x * third + second)
        return torch.where(x.abs() < 0.02, series, call.run_original(self=x, out=torch.empty_like(x)))

    return compute


def _softplus(call: Call) -> Tensor:
    scaled = call.self.float() * call.beta
    return torch.where(scaled > call.threshold, call.self, scaled.exp().log1p() / call.beta)


def _softplus_backward(call: Call) -> Tensor:
    scaled = call.self * call.beta
    return torch.where(scaled > call.threshold, call.grad_output, call.grad_output * scaled.sigmoid())


def _prelu(call: Call) -> Tensor:
    return torch.where(call.self > 0, call.self, call.self * call.weight)


def _prelu_backward(call: Call) -> tuple[Tensor, Tensor]:
    positive, gradient = call.self > 0, call.grad_output
    return torch.where(positive, gradient, gradient * call.weight), torch.where(positive, 0, gradient * call.self)


def _dropout_backward(call: Call) -> Tensor:
    return call.grad_output * call.mask * call.scale  # type: ignore[no-any-return]


REPAIRS = [
    Repair("rsub", "its number cannot pass through another repair", None, _rsub),
    Repair("relu", "NaN becomes 0", floats, _relu),
    Repair("clamp clamp_min clamp_max hardtanh", "NaN and infinity become finite", numbers, _clamp),
    Repair("maximum minimum", "NaN is dropped", floats, _extreme),
    Repair(
        "pow",
        "a square or a cube is inexact",
        lambda c: not isinstance(c.exponent, Tensor) and c.exponent in (2, 3),
        _small_power,  # Wine?
    ),
    Repair(
        "pow",
        "torch takes it for rsqrt, which differs at minus infinity",
        lambda c: floats(c) and not isinstance(c.exponent, Tensor) and c.exponent == -0.5,
        lambda c: c.self.rsqrt(),
    ),
    Repair(
        "pow", "0, infinity and NaN give wrong values", lambda c: floats(c) and not _has_ordinary_exponent(c), _power
    ),
    Repair(
        "pow",
        "minus infinity gives NaN",
        lambda c: floats(c) and c.exponent % 1 and c.exponent != 0.5,
        lambda c: torch.where(c.self == -math.inf, math.inf, _run_apart(c)),
    ),
    Repair("rsqrt", "0 gives 0", floats, lambda c: c.self.float().sqrt().reciprocal()),  # Wine?
    Repair("asinh", "large values are lost", floats, _asinh),  # Wine?
    Repair("acosh", "values below 1 give no NaN, and large ones overflow", floats, _acosh),
    Repair("atan atan2 hardsigmoid", "NaN becomes a number", floats, _keeping_nan),  # Wine?
    Repair("remainder floor_divide", "large quotients and infinity give wrong values"),
    Repair("div", "large quotients and infinity give wrong values", lambda c: c.get("rounding_mode")),
    Repair("isnan isinf", "integers are refused", lambda c: not floats(c), lambda c: torch.zeros_like(c.self).bool()),
    Repair("mul", "bool is refused", lambda c: c.out.dtype is torch.bool, lambda c: c.self & c.other),
    Repair("neg", _32_BITS, _is_int64, lambda c: c.self * -1),  # Wine?
    Repair("sub", _32_BITS, _is_int64, lambda c: c.self + c.other * -c.alpha),  # Wine?
    Repair("add", _32_BITS, lambda c: c.alpha != 1 and _is_int64(c), lambda c: c.self + c.other * c.alpha),
    Repair("add sub", "a tiny factor is taken for 0, and others overflow too soon", _has_float32_factor, _scaled_sum),
    Repair("addcmul addcdiv", "a tiny factor is taken for 0", _has_float32_factor, _scaled_term),
    Repair("eq ne lt le gt ge", _32_BITS, lambda c: len(c.inputs) == 1 and _is_int64(c), _compare_with_tensor),
    Repair("lt le gt ge", "bit 31 of an int64 is taken for a sign", _is_int64, _order_by_difference),  # Wine?
    Repair("maximum minimum", "bit 31 of an int64 is taken for a sign", _is_int64, _extreme),  # Wine?
    Repair("expm1", "small values lose most digits", floats, _near_zero(1 / 2, 1 / 6)),  # Wine?
    Repair("log1p", "small values lose most digits", floats, _near_zero(-1 / 2, 1 / 3)),  # Wine?
    Repair("softplus", "the threshold is ignored", floats, _softplus),
    Repair("softplus_backward", "the threshold is ignored", floats, _softplus_backward),
    Repair("_prelu_kernel", "it reshapes its weight, or mistakes its dimension", floats, _prelu),
    Repair("_prelu_kernel_backward", "it gives wrong gradients", floats, _prelu_backward),
    Repair("native_dropout_backward", "a bool mask gives wrong values", None, _dropout_backward),
    Repair("lerp", MISSING, floats, _lerp),
    Repair("silu_backward", MISSING, floats, lambda c: silu_backward(c.grad_output, c.self)),
    Repair("elu", MISSING, floats, _elu),
    Repair("elu_backward", MISSING, floats, _elu_backward),
    Repair("nan_to_num", MISSING, floats, _nan_to_num),
]
