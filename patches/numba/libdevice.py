"""NVIDIA's mathematical library, and the instructions for float16, as LLVM IR for the processor."""

from __future__ import annotations

import ctypes
import ctypes.util
import functools
import math
import re
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

# Given a builder and a function's arguments, it returns the function's result.
Body = Callable[..., Any]
I1, I16, I32, I64, I128 = (ir.IntType(bits) for bits in (1, 16, 32, 64, 128))
_HALF, _FLOAT, _DOUBLE = ir.HalfType(), ir.FloatType(), ir.DoubleType()
_INTEGERS = {"int": (I32, True), "uint": (I32, False), "ll": (I64, True), "ull": (I64, False)}
_ROUNDINGS = {"rn": "rint", "rz": "trunc", "rd": "floor", "ru": "ceil"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


def intrinsic(builder: Any, name: str, *args: Any) -> Any:
    kind = ir.FunctionType(args[0].type, [arg.type for arg in args])
    full_name = f"llvm.{name}.{args[0].type.intrinsic_name}"
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, full_name), args)


def call_address(builder: Any, address: Any, result: Any, *args: Any) -> Any:
    return builder.call(builder.inttoptr(address, ir.FunctionType(result, [a.type for a in args]).as_pointer()), args)


def resize(builder: Any, value: Any, kind: Any) -> Any:
    return builder.trunc(value, kind) if kind.width < value.type.width else builder.zext(value, kind)


def to_integer(builder: Any, value: Any, kind: Any, signed: bool) -> Any:
    """A GPU clamps what does not fit 32 or 64 bits, and gives 0 for NaN. A processor's result is undefined."""
    wide = kind if kind.width >= 32 else I32
    name = f"llvm.fpto{'s' if signed else 'u'}i.sat.{wide}.{value.type.intrinsic_name}"
    convert = cgutils.get_or_insert_function(builder.module, ir.FunctionType(wide, [value.type]), name)
    return resize(builder, builder.call(convert, [value]), kind)


@functools.cache
def _c_function(name: str) -> int | None:
    library = ctypes.CDLL(ctypes.util.find_library("m") or "ucrtbase")
    function = getattr(library, name, None) or getattr(library, f"_{name}", None)
    return function and ctypes.cast(function, ctypes.c_void_p).value


def _c(builder: Any, name: str, *args: Any) -> Any:
    """The C library's function for the type of the first argument."""
    address = _c_function(name + "f" * (args[0].type == _FLOAT))
    return call_address(builder, I64(address), args[0].type, *args)


def _named(name: str, *more: Any) -> Body:
    return lambda b, *args: intrinsic(b, name, *args, *more)


def _to_int(name: str, *more: Any) -> Body:
    return lambda b, x: resize(b, intrinsic(b, name, x, *more), I32)


def _first_set(b: Any, x: Any) -> Any:
    return b.select(cgutils.is_null(b, x), I32(0), b.add(_to_int("cttz", I1(0))(b, x), I32(1)))


def _high_product(extend: str) -> Body:
    def body(b: Any, x: Any, y: Any) -> Any:
        return b.trunc(
            b.lshr(b.mul(getattr(b, extend)(x, I128), getattr(b, extend)(y, I128)), I128(x.type.width)), x.type
        )

    return body


def _compare_size(operator: str) -> Body:
    return lambda b, x: b.zext(b.fcmp_ordered(operator, intrinsic(b, "fabs", x), x.type(math.inf)), I32)


def _integer_power(b: Any, x: Any, n: Any) -> Any:
    return b.fptrunc(_c(b, "pow", b.fpext(x, _DOUBLE), b.sitofp(n, _DOUBLE)), x.type)


def _same_bits(b: Any, x: Any) -> Any:
    return b.bitcast(x, b.function.function_type.return_type)


def _bits(b: Any, x: Any) -> Any:
    return b.bitcast(x, I32 if x.type == _FLOAT else I64)


_BY_NAMES: dict[str, Body] = {
    **{name: _named(name) for name in "sqrt fabs floor ceil trunc rint nearbyint round fma copysign".split()},
    **{
        f"f{name}_rn d{name}_rn": (lambda b, x, y, name=name: getattr(b, f"f{name}")(x, y))
        for name in "add sub mul div".split()
    },
    "fast_fdivide": lambda b, x, y: b.fdiv(x, y),
    "fma_rn fmaf_rn": _named("fma"),
    "fsqrt_rn dsqrt_rn": _named("sqrt"),
    "rcp frcp_rn drcp_rn": lambda b, x: b.fdiv(x.type(1), x),
    "rsqrt frsqrt_rn": lambda b, x: b.fdiv(x.type(1), intrinsic(b, "sqrt", x)),
    "rcbrt": lambda b, x: b.fdiv(x.type(1), _c(b, "cbrt", x)),
    "exp10": lambda b, x: _c(b, "pow", x.type(10), x),
    "powi": _integer_power,
    "normcdf": lambda b, x: b.fmul(x.type(0.5), _c(b, "erfc", b.fmul(x, x.type(-(0.5**0.5))))),
    "saturate": lambda b, x: intrinsic(b, "minnum", intrinsic(b, "maxnum", x, x.type(0)), x.type(1)),
    "fmin": _named("minnum"),
    "fmax": _named("maxnum"),
    "min llmin": _named("smin"),
    "max llmax": _named("smax"),
    "umin ullmin": _named("umin"),
    "umax ullmax": _named("umax"),
    "abs llabs": _named("abs", I1(0)),
    "brev brevll": _named("bitreverse"),
    "popc popcll": _to_int("ctpop"),
    "clz clzll": _to_int("ctlz", I1(0)),
    "ffs ffsll": _first_set,
    "mulhi mul64hi": _high_product("sext"),
    "umulhi umul64hi": _high_product("zext"),
    "isnan isnand": lambda b, x: b.zext(b.fcmp_unordered("uno", x, x), I32),
    "isinff isinfd": _compare_size("=="),
    "finite isfinited": _compare_size("<"),
    "signbit signbitd": lambda b, x: b.zext(b.icmp_signed("<", _bits(b, x), _bits(b, x.type(0))), I32),
    "float_as_int int_as_float double_as_longlong longlong_as_double": _same_bits,
    "double2float_rn": lambda b, x: b.fptrunc(x, _FLOAT),
    "float2half_rn": lambda b, x: _to_half(b, x),
    "half2float": lambda b, x: _from_half(b, x),
}
_BODIES = {name: body for names, body in _BY_NAMES.items() for name in names.split()}


def function(name: str) -> Body | None:
    """For a name without its `__nv_`."""
    for known in (name, name.removesuffix("f"), name.removeprefix("fast_").removesuffix("f")):
        if known in _BODIES:
            return _BODIES[known]
    if found := re.fullmatch(r"(?:float|double)2(u?int|u?ll)_(r.)", name):
        return lambda b, x: to_integer(b, intrinsic(b, _ROUNDINGS[found[2]], x), *_INTEGERS[found[1]])
    if made := re.fullmatch(r"(u?)(?:int|ll)2(float|double)_rn", name):
        return lambda b, x: (b.uitofp if made[1] else b.sitofp)(x, _FLOAT if made[2] == "float" else _DOUBLE)
    if address := _c_function(name.removeprefix("fast_")):
        return lambda b, *args: call_address(b, I64(address), b.function.function_type.return_type, *args)
    return None


def _from_half(b: Any, bits: Any) -> Any:
    return b.fpext(b.bitcast(bits, _HALF), _FLOAT)


def _to_half(b: Any, x: Any) -> Any:
    if x.type == _DOUBLE:
        # Few processors convert directly. Rounding to odd on the way keeps the second rounding right.
        narrow = b.fptrunc(x, _FLOAT)
        size, narrow_size = intrinsic(b, "fabs", x), intrinsic(b, "fabs", b.fpext(narrow, _DOUBLE))
        toward_zero = b.sub(b.bitcast(narrow, I32), b.zext(b.fcmp_ordered(">", narrow_size, size), I32))
        x = b.bitcast(b.or_(toward_zero, b.zext(b.fcmp_ordered("!=", narrow_size, size), I32)), _FLOAT)
    return b.bitcast(b.fptrunc(x, _HALF), I16)


def _in_half(body: Body) -> Body:
    return lambda b, *args: _to_half(b, body(b, *(b.fpext(_from_half(b, arg), _DOUBLE) for arg in args)))


def half_function(name: str) -> Body | None:
    """For `hsin` and its kin, which numba calls as it does a device function: with the result's address first."""
    compute = function("fdiv_rn" if name == "hdiv" else name[1:])

    def body(b: Any, out: Any, *args: Any) -> Any:
        assert compute is not None
        # The C library's function takes its type from the one that is being defined, and that returns a status.
        wide = compute if name[1:] in _BODIES or name == "hdiv" else lambda b, x: _c(b, name[1:], x)
        b.store(_in_half(wide)(b, *args), out)
        return I32(0)

    return compute and body


def instruction(text: str) -> Body | None:
    """For a piece of inline PTX."""
    opcode = text.split()[0]
    if found := re.search(r"setp\.(..)\.f16", text):
        return lambda b, x, y: b.zext(b.fcmp_ordered(_COMPARISONS[found[1]], _from_half(b, x), _from_half(b, y)), I16)
    if whole := re.fullmatch(r"cvt\.rni\.([su])(\d+)\.f16", opcode):
        kind = ir.IntType(int(whole[2]))
        return lambda b, x: to_integer(b, intrinsic(b, "rint", _from_half(b, x)), kind, whole[1] == "s")
    if made := re.fullmatch(r"cvt\.rn\.f16\.([su])\d+", opcode):
        return lambda b, x: _to_half(b, (b.sitofp if made[1] == "s" else b.uitofp)(x, _FLOAT))
    return _INSTRUCTIONS.get(opcode)


_INSTRUCTIONS: dict[str, Body] = {
    **{f"{name}.f16": _in_half(_BODIES[f"f{name}_rn"]) for name in ("add", "sub", "mul")},
    "fma.rn.f16": _in_half(_named("fma")),
    "neg.f16": lambda b, x: b.xor(x, I16(0x8000)),
    "abs.f16": lambda b, x: b.and_(x, I16(0x7FFF)),
    "cvt.f32.f16": _from_half,
    "cvt.f64.f16": lambda b, x: b.fpext(_from_half(b, x), _DOUBLE),
    "cvt.rn.f16.f32": _to_half,
    "cvt.rn.f16.f64": _to_half,
    "tanh.approx.f32": lambda b, x: _c(b, "tanh", x),
    "nanosleep.u32": lambda b, time: None,
}
