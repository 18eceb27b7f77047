"""Appends values to a block. It folds constants, applies identities, and reuses what the block already has."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from .ir import BITS, FALSE, IMPURE, TRUE, Block, Value, base_and_offset, constant, signed

_COMMUTATIVE = {"add", "mul", "and", "or", "xor", "eq"}
_ON_BITS: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": lambda a, count: a << min(count, 64),
    "shr": operator.rshift,
    "eq": lambda a, b: -(a == b),
    "lt": lambda a, b: -(a < b),
    "low": int,
    "high": lambda a: a >> 32,
    "pair": lambda low, high: low | high << 32,
    "zext": int,
}
_ON_SIGNED: dict[str, Callable[..., int]] = {
    "sar": lambda a, count: a >> count % 2**32,
    "slt": lambda a, b: -(a < b),
    "sext": int,
}


class Builder:
    def __init__(self, block: Block) -> None:
        self.block = block
        self._known: dict[tuple[object, ...], Value] = {}

    def emit(self, op: str, type: str, *args: Value, detail: object = None) -> Value:
        if op in _COMMUTATIVE and args[0].op == "constant":
            args = args[::-1]
        if simpler := _folded(op, type, args) or self._simpler(op, type, args):
            return simpler
        key = op, type, detail, *args
        if op in IMPURE or key not in self._known:
            self.block.values.append(value := Value(op, type, list(args), detail))
            self._known[key] = value
        return self._known[key]

    def binary(self, op: str, left: Value, right: Value | int) -> Value:
        """The result has the type of `left`."""
        if isinstance(right, int):
            right = constant(right, "u32" if op in ("shl", "shr", "sar") else left.type)
        return self.emit(op, left.type, left, right)

    def negated(self, condition: Value) -> Value:
        return self.binary("xor", condition, TRUE)

    def extended(self, value: Value, bits: int, is_signed: bool) -> Value:
        """The low bits of an integer, with the others made to follow them."""
        spare = BITS[value.type] - bits
        if is_signed:
            return self.binary("sar", self.binary("shl", value, spare), spare)
        return self.binary("and", value, (1 << bits) - 1)

    def words(self, value: Value) -> list[Value]:
        bits = self.emit("bit_cast", f"u{BITS[value.type]}", value)
        return [bits] if bits.type == "u32" else [self.emit(half, "u32", bits) for half in ("low", "high")]

    def from_words(self, words: Sequence[Value], type: str) -> Value:
        bits = words[0] if BITS[type] == 32 else self.emit("pair", "u64", words[0], (*words, FALSE)[1])
        return self.emit("bit_cast", type, bits)

    def _simpler(self, op: str, type: str, args: Sequence[Value]) -> Value | None:
        if op == "copy":
            return args[0]
        if op in ("bit_cast", "low", "high", "pair"):
            return self._moved_bits(op, type, args[0], args[-1])
        if op == "select":
            return self._choice(type, *args)
        if op not in _ON_BITS | _ON_SIGNED or len(args) != 2 or args[0].type[0] == "f":
            return None
        return self._truth(op, *args) or self._offset_outermost(op, *args) or self._with_constant(op, *args)

    def _moved_bits(self, op: str, type: str, a: Value, b: Value) -> Value | None:
        match op, a.op:
            case "bit_cast", _ if a.type == type:
                return a
            case "bit_cast", "bit_cast":
                return self.emit(op, type, *a.args)
            case "low", "pair" | "zext" | "sext":
                return a.args[0]
            case "high", "pair" | "zext":
                return (*a.args, FALSE)[1]
            case "pair", "low" if b.op == "high" and a.args == b.args:
                return a.args[0]
            case "pair", _ if b is FALSE:
                return self.emit("zext", type, a)
        return None

    def _choice(self, type: str, condition: Value, a: Value, b: Value) -> Value | None:
        if a is b or condition.op == "constant":
            return b if condition is FALSE else a
        if condition.op == "xor" and condition.args[1] is TRUE:
            return self.emit("select", type, condition.args[0], b, a)
        return None

    def _truth(self, op: str, a: Value, b: Value) -> Value | None:
        """GCC turns conditions into 0 or 1, combines those, and tests the result."""
        a_is_bit, b_is_bit = (each.op == "and" and each.args[1] is constant(1) for each in (a, b))
        if op == "eq" and a_is_bit and b is FALSE and _is_condition(a.args[0]):
            return self.negated(a.args[0])
        if op in ("and", "or", "xor") and a_is_bit and b_is_bit:
            return self.binary("and", self.binary(op, a.args[0], b.args[0]), 1)
        return None

    def _offset_outermost(self, op: str, a: Value, b: Value) -> Value | None:
        """Neighbouring addresses then share the rest."""
        if op == "add" and base_and_offset(b)[1]:
            a, b = b, a
        base, offset = base_and_offset(a)
        if a.type == "u64" and offset and op == "add" and b.op != "constant":
            return self.binary("add", self.binary("add", base, b), offset)
        if a.type == "u64" and offset and op in ("mul", "shl") and b.op == "constant":
            return self.binary("add", self.binary(op, base, b), self.binary(op, a.args[1], b))
        return None

    def _with_constant(self, op: str, a: Value, b: Value) -> Value | None:
        if b.op != "constant":
            return None
        if signed(b) in {"and": (-1,), "mul": (1,)}.get(op, ()):
            return a
        if not b.detail and op in ("add", "sub", "or", "xor", "shl", "shr", "sar"):
            return a
        if (not b.detail and op in ("and", "mul")) or (signed(b) == -1 and op == "or"):
            return b
        if op == "mul" and b.detail.bit_count() == 1:
            return self.binary("shl", a, b.detail.bit_length() - 1)
        if op == "sub":
            return self.binary("add", a, -b.detail)
        if op in ("add", "and", "xor") and a.op == op and a.args[1].op == "constant":
            return self.binary(op, a.args[0], self.binary(op, a.args[1], b))
        return None


def _folded(op: str, type: str, args: Sequence[Value]) -> Value | None:
    if not args or any(each.op != "constant" for each in args):
        return None
    if op == "bit_cast":
        return constant(args[0].detail, type)
    if op in _ON_BITS and args[0].type[0] == "u":
        return constant(_ON_BITS[op](*(each.detail for each in args)), type)
    return constant(_ON_SIGNED[op](*map(signed, args)), type) if op in _ON_SIGNED else None


def _is_condition(value: Value, depth: int = 6) -> bool:
    if value.op in ("and", "or", "xor") and depth:
        return all(_is_condition(each, depth - 1) for each in value.args)
    return value.op in ("eq", "lt", "le", "slt") or value in (TRUE, FALSE)
