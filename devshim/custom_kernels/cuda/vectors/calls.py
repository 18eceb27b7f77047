"""The calls that are left in a kernel once all else is inlined, as IR."""

from __future__ import annotations

import re

from .builder import Builder
from .ir import BITS, FALSE, TRUE, Access, UnsupportedError, Value, leaf

_INTEGER_REGISTERS = ("di", "si", "dx", "cx", "r8", "r9")
# csrc/arithmetic.h has these for vectors.
_OWN = {"expf": "exp_e", "exp2f": "exp_two", "sqrtf": "sqrt", "sqrt": "sqrt", "fmaf": "fma", "fma": "fma"}
# These take only numbers, and do nothing but return one.
_LIBRARY = re.compile(
    r"(a?(sin|cos|tan)h?|atan2|exp(2|10|m1)?|log(2|10|1p|b)?|ilogb|pow|cbrt|hypot|erfc?|[lt]gamma|[jy][01n]|fmod"
    r"|remainder|l{0,2}(round|rint)|nearbyint|floor|ceil|trunc|fmin|fmax|fdim|ldexp|scalbl?n|nextafter|copysign)f?"
)
# devshim::fail and devshim::unsupported, and the C library's. No other thread sees an error or printed text.
_REPORT = re.compile(r"_ZN7devshim(4fail|11unsupported).*|__assert_fail|printf")
# devshim::atomically, and its instances that add floats.
_ATOMIC = "_ZN7devshim10atomically"
_FLOAT_ADDITIONS = f"{_ATOMIC}ILb1Ef", f"{_ATOMIC}ILb1Ed"


def only_reports(value: Value) -> bool:
    return value.op == "call" and not value.args[0].detail.startswith(_ATOMIC)


def is_float_addition(value: Value) -> bool:
    """Whether it calls atomicAdd."""
    return value.op == "call" and value.args[0].detail.startswith(_FLOAT_ADDITIONS)


def emit(builder: Builder, name: str, registers: dict[str, Value], type: str) -> Value:
    """`registers` has the arguments, and `type` is that of the result."""
    integers = [registers[each] for each in _INTEGER_REGISTERS if each in registers]
    in_sse = [registers[each] for each in sorted(registers) if each.startswith("xmm")]
    floats = [builder.emit("bit_cast", f"f{BITS[each.type]}", each) for each in in_sse]
    if name in _OWN:
        return builder.emit(_OWN[name], type, *floats)
    if _LIBRARY.fullmatch(name):
        return builder.emit("library", type, *integers, *floats, detail=name)
    if _REPORT.fullmatch(name) or name.startswith(_ATOMIC):
        return builder.emit("call", type, leaf("symbol", "u64", name), *integers, *floats)
    match name:
        case "_ZN7devshim7barrierEb":
            builder.emit("barrier", "u32")
            voted = builder.negated(builder.emit("eq", "u32", builder.extended(integers[0], 8, False), FALSE))
            return builder.emit("pair", "u64", *(builder.emit("count", "u32", each) for each in (voted, TRUE)))
        case "_ZN7devshim7shuffleEjmj":
            _, value, lane = integers
            builder.emit("sync_warp", "u32")
            return builder.from_words(
                [builder.emit("shuffle", "u32", each, lane) for each in builder.words(value)], type
            )
        case "_ZN7devshim6ballotEjmm":
            mask, value, wanted = integers
            lanes = builder.emit("match", "u32", value, wanted), builder.emit("ballot", "u32", TRUE)
            return builder.emit("pair", "u64", *(builder.binary("and", each, mask) for each in lanes))
        case "_ZN7devshim12active_lanesEi":
            return builder.emit("ballot", "u32", TRUE)
        case "memcpy" | "memmove" | "memset":
            builder.emit("fill_bytes" if name == "memset" else "copy_bytes", "u32", *integers)
            return integers[0]
        case "sincos" | "sincosf":
            for address, op in zip(integers, ("sin", "cos"), strict=True):
                result = builder.emit("library", floats[0].type, *floats, detail=name.replace("sincos", op))
                builder.emit("store", "u32", address, result, detail=Access(BITS[result.type] // 8))
            return FALSE
        case "__ubsan_handle_float_cast_overflow":
            return builder.emit("check", "u32", *integers)
        case "__ubsan_handle_shift_out_of_bounds":
            return FALSE
    raise UnsupportedError(f"a call of {name}")
