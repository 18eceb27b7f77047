"""Gives shifts and conversions to integers a GPU's results in Clang's IR, where C++ leaves them open."""

from __future__ import annotations

import re

# A shift by a number of one digit is within every type's width.
_SHIFT = re.compile(r"(?m)= (shl|lshr|ashr)(?: nuw| nsw| exact)* (i32|i64) ([^\s,]+), (%[^\s,]+|-?\d{2,}|-\d)")
_CONVERSION = re.compile(r"(?m)= (fpto[su]i) (float|double) (\S+) to (i8|i16|i32|i64)\b")


def with_a_gpus_arithmetic(text: str) -> str:
    """`text` has not been optimized. Each such instruction becomes a call of a function that is then inlined."""
    functions: dict[str, str] = {}

    def shift(found: re.Match[str]) -> str:
        op, type, value, count = found.groups()
        name = f"{type} @devshim.{op}.{type}"
        functions[f"{name}({type} %x, {type} %count)"] = _shift(op, type)
        return f"= call {name}({type} {value}, {type} {count})"

    def conversion(found: re.Match[str]) -> str:
        op, source, value, type = found.groups()
        name = f"{type} @devshim.{op}.{source}.{type}"
        functions[f"{name}({source} %x)"] = _conversion(op, source, type)
        return f"= call {name}({source} {value})"

    text = _CONVERSION.sub(conversion, _SHIFT.sub(shift, text))
    return text + "".join(f"define internal {head} alwaysinline {{{body}}}\n" for head, body in functions.items())


def _shift(op: str, type: str) -> str:
    """A count of the width or more shifts every bit out."""
    bits = int(type[1:])
    return f"""
        %low = and {type} %count, {2**32 - 1}
        %shifted = {op} {type} %x, %low
        %sign = ashr {type} %x, {bits - 1}
        %fits = icmp ult {type} %low, {bits}
        %result = select i1 %fits, {type} %shifted, {type} {"%sign" if op == "ashr" else 0}
        ret {type} %result
    """


def _conversion(op: str, source: str, type: str) -> str:
    """It saturates at 32 or 64 bits. NaN gives zero, or the top bit alone if either type has 64."""
    bits = 64 if type == "i64" else 32
    lowest, end = (-(2 ** (bits - 1)), 2 ** (bits - 1)) if op == "fptosi" else (0, 2**bits)
    wide, for_nan = f"i{bits}", 2 ** (bits - 1) if bits == 64 or source == "double" else 0
    return f"""
        %plain = {op} {source} %x to {wide}
        %is_low = fcmp ole {source} %x, {lowest}.0
        %is_high = fcmp oge {source} %x, {end}.0
        %is_nan = fcmp uno {source} %x, 0.0
        %above = select i1 %is_low, {wide} {lowest}, {wide} %plain
        %within = select i1 %is_high, {wide} {end - 1}, {wide} %above
        %wide = select i1 %is_nan, {wide} {for_nan}, {wide} %within
        %result = {"bitcast" if wide == type else "trunc"} {wide} %wide to {type}
        ret {type} %result
    """
