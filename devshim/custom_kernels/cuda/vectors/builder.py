"""Appends values to a block. It folds constants, applies identities, and reuses what the block already has."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from .ir import BITS, FALSE, IMPURE, TRUE, Block, Value, constant, signed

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
        match op, *args:
            case "copy", a:
                return a
            case "bit_cast", a if a.type == type:
                return a
            case "bit_cast", Value(op="bit_cast", args=[a]):
                return self.emit(op, type, a)
            case ("low", Value(op="pair" | "zext" | "sext", args=[a, *_])) | ("high", Value(op="pair", args=[_, a])):
                return a
            case "high", Value(op="zext"):
                return FALSE
            case "pair", Value(op="low", args=[a]), Value(op="high", args=[b]) if a is b:
                return a
            case "pair", a, b if b is FALSE:
                return self.emit("zext", type, a)
            case "select", condition, a, b if a is b or condition.op == "constant":
                return b if condition is FALSE else a
            case "select", Value(op="xor", args=[condition, mask]), a, b if mask is TRUE:
                return self.emit(op, type, condition, b, a)
            # GCC turns a condition into 0 or 1, and tests that again.
            case "eq", Value(op="and", args=[a, Value(op="constant", detail=1)]), b if b is FALSE and _is_condition(a):
                return self.negated(a)
            case "and" | "or" | "xor", Value(op="and", args=[a, one]), Value(op="and", args=[b, other]) if (
                one is other is constant(1)
            ):
                return self.binary("and", self.binary(op, a, b), 1)
            # With the constant outermost, neighbouring addresses share the rest.
            case ("add", Value(op="add", args=[a, Value(op="constant") as offset]), b) | (
                "add",
                b,
                Value(op="add", args=[a, Value(op="constant") as offset]),
            ) if type == "u64" and b.op != "constant":
                return self.binary("add", self.binary("add", a, b), offset)
            case "mul" | "shl", Value(op="add", args=[a, offset]), b if type == "u64" and offset.op == b.op == "constant":
                return self.binary("add", self.binary(op, a, b), self.binary(op, offset, b))
            case _, a, Value(op="constant") as b if type[0] == "u" and a.type == type:
                return self._with_constant(op, a, b)
        return None

    def _with_constant(self, op: str, a: Value, b: Value) -> Value | None:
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
