"""Writes one loop over a block's vectors of threads."""

from __future__ import annotations

from . import sleef
from .divergence import Kind
from .ir import AMONG_WARP, LEAVES, LOADS, STORES, TRUE, Block, Value, base_and_offset
from .names import Names, applied
from .plan import Pass, Plan

# A pass gets a second body, for vectors whose threads are all active, if it is this short or has affine addresses.
_SHORT = 32


def lines(plan: Plan, names: Names, step: Pass, block: Block, mask: str) -> list[str]:
    addresses = (base_and_offset(each.args[0])[0] for each in step.values if each.op in ("load", "store"))
    affine = dict.fromkeys(each for each in addresses if names.kind(each) in (Kind.AFFINE, Kind.GUARDED))
    general, full = (_Body(plan, names, mask, is_full) for is_full in (False, True))
    body = ["if (active) {", *general.lines(step, block), "}"]
    if affine or len(step.values) < _SHORT:
        body = [
            "if (LIKELY(active == full)) {",
            "constexpr u32 active = kAll;",
            *full.lines(step, block),
            "} else",
            *body,
        ]
    holds = "".join(f" & {names.scalar(each)}.holds" for each in affine)
    return [
        "{",
        *dict.fromkeys([*general.before_loop, *full.before_loop]),
        f"for (u32 c = {mask}.first, end = {mask}.end, full = true{holds} ? kAll : ~0u; c < end; ++c) {{",
        f"const u32 active = {mask}.threads.of_vector[c];",
        *body,
        "}}",
    ]


class _Body:
    """What a pass does to the vector of threads number `c`, of whose lanes the bits in `active` take part."""

    def __init__(self, plan: Plan, names: Names, mask: str, is_full: bool) -> None:
        self._plan, self._names, self._mask, self._is_full = plan, names, mask, is_full
        self._defined: dict[Value, str] = {}
        # GCC would not move these out of the loop by itself, since they lie in a branch.
        self.before_loop: list[str] = []
        self._lines: list[str] = []

    def lines(self, step: Pass, block: Block) -> list[str]:
        for value in step.values:
            if value.op in STORES:
                self._lines.append(f"{self._access(value)};")
                continue
            name, array = self._define(value, self._formula(value)), f"s.v{self._names.numbers[value]}[c]"
            if value.op == "keep":
                self._lines.append(f"{array} = select(lanes_of(active), {name}, {array});")
            elif value in self._plan.arrays:
                self._lines.append(f"{array} = {name};")
        if step.is_last:
            self._leave(block)
        return self._lines

    def _leave(self, block: Block) -> None:
        passed = [(edge, parameter, self._vector(each)) for edge, parameter, each in self._plan.passed_to_arrays(block)]
        tests, lanes = ["", ""], ["lanes_of(active)"] * 2
        if block.condition and block in self._plan.divergence.branches:
            condition = self._vector(block.condition)
            self._lines.append(f"taken.of_vector[c] = bits_of({condition});")
            lanes = [f"lanes_of(active) & {sign}{condition}" for sign in ("", "~")]
        elif block.condition:
            tests = [f"if ({sign}{self._names.scalar(block.condition)}) " for sign in ("", "!")]
        for edge, parameter, name in passed:
            array = f"s.v{self._names.numbers[parameter]}[c]"
            self._lines.append(f"{tests[edge]}{array} = select({lanes[edge]}, {name}, {array});")

    def _declaration(self, value: Value, formula: str) -> str:
        self._defined[value] = name = f"t{self._names.numbers[value]}"
        return f"const {value.type.upper()} {name} = {formula};"

    def _define(self, value: Value, formula: str) -> str:
        self._lines.append(self._declaration(value, formula))
        return self._defined[value]

    def _vector(self, value: Value) -> str:
        if value in self._defined:
            return self._defined[value]
        match self._names.kind(value):
            case Kind.UNIFORM:
                self.before_loop.append(self._declaration(value, f"splat({self._names.scalar(value)})"))
                return self._defined[value]
            case Kind.AFFINE:
                formula = f"spread({self._names.scalar(value)}, c)"
            case Kind.GUARDED:
                formula = self._formula(value)
            case _ if value.op in LEAVES:
                formula = "frame_end(s.locals, c)" if value.op == "frame" else f"thread_index({value.detail}, c)"
            case _:
                formula = f"s.v{self._names.numbers[value]}[c]"
        return self._define(value, formula)

    def _scalar_or_vector(self, value: Value) -> str:
        return self._vector(value) if self._names.kind(value) else self._names.scalar(value)

    def _formula(self, value: Value) -> str:
        if value.op in LOADS:
            return self._access(value)
        if value.op in AMONG_WARP:
            operands = [self._names.scalar(value.args[0]), *map(self._vector, value.args[1:])]
            return f"{value.op}({', '.join(operands)}, {self._mask}, c)"
        if value.op in ("shl", "shr", "sar"):
            return applied(value, [self._vector(value.args[0]), self._scalar_or_vector(value.args[1])])
        operands = [self._vector(each) for each in value.args]
        if value.op in ("library", "call"):
            function = f"library_{value.detail}" if value.op == "library" else f"call_at<{value.type}>"
            lanes = f"[](auto... each) {{ return {function}(each...); }}, active, {', '.join(operands)}"
            if value.detail not in sleef.FUNCTIONS:
                return f"each_lane({lanes})"
            # While the results are compared with the lockstep build's, they must be libm's too.
            return f"by_library(call.watch ? nullptr : vector_{value.detail}, {lanes})"
        return operands[0] if value.op in ("keep", "stage") else applied(value, operands)

    def _access(self, value: Value) -> str:
        address, other = value.args
        base, offset = base_and_offset(address)
        if value.op.endswith("local"):
            place = f"s.locals[c], {self._scalar_or_vector(address)}"
        elif self._is_full and not self._plan.is_varying(address) and not self._plan.is_varying(base):
            place = f"strided({self._names.scalar(base)}, c, {offset % 2**64}u)"
        else:
            place = self._vector(address)
        if value.op in STORES:
            watch = ", call.watch" * (value.op == "store")
            return f"{value.op}<{value.detail.size}>({place}, {self._vector(other)}, active{watch})"
        lanes = "active" if other is TRUE else f"active & bits_of({self._vector(other)})"
        return f"{value.op}<{value.type}, {value.detail.size}>({place}, {lanes})"
