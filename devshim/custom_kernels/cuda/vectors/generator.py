"""Writes the C++ that runs one block of threads.

`v7` is a value that is computed once, `t7` one vector of a value, and `s.v7` the array of all its vectors.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Sequence

from .divergence import Kind
from .ir import AMONG_BLOCK, AMONG_WARP, LEAVES, LOADS, STORES, TRUE, Block, Value, base_and_offset
from .plan import Pass, Plan

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_CONVERSIONS = {"bit_cast", "convert", "from_signed", "from_unsigned", "to_signed", "to_unsigned"}
# A pass gets a second body, for vectors whose threads are all active, if it is this short or has affine addresses.
_SHORT_PASS = 32


def generate(plan: Plan, shape: Sequence[int], local_bytes: int, symbols: dict[str, bool]) -> str:
    """The first size in `shape` may be more than a launch has."""
    writer = _Writer(plan)
    body = list(writer.blocks())
    blocks = plan.graph.schedule
    scalars = [each for block in blocks for each in (*block.parameters, *block.values) if not plan.is_varying(each)]
    functions = {each.detail: each for each in plan.graph.values() if each.op == "library"}
    lines = [
        "constexpr unsigned kSizeX = {}, kSizeY = {}, kSizeZ = {},".format(*shape) + f" kLocalBytes = {local_bytes};",
        '#include "prelude.h"',
        *(
            f'extern "C" {call.type} library_{name}({", ".join(each.type for each in call.args)}) __asm__("{name}");'
            for name, call in functions.items()
        ),
        "struct Scratch {",
        "Locals locals;",
        *(f"Array<{each.type}> v{writer.numbers[each]};" for each in plan.arrays),
        "};",
        "static void run(const devshim::VectorCall& given) {",
        "const devshim::VectorCall call = given;",
        "Scratch& s = *static_cast<Scratch*>(call.scratch);",
        *(
            f"const u64 {writer.symbols[name]} = call.symbols[{at}]{' + call.thread_locals' * is_thread_local};"
            for at, (name, is_thread_local) in enumerate(symbols.items())
            if name in writer.symbols
        ),
        *(f"{writer.scalar_type(each)} v{writer.numbers[each]};" for each in scalars),
        *(
            f"Mask mask{at}; Threads waiting{at}{{}};" if plan.masks[block] is block else f"bool next{at} = false;"
            for at, block in enumerate(blocks)
        ),
        "waiting0 = first_threads(call.blockDim[0] * kSizeY * kSizeZ);",
        *body,
        "}",
        "DEVSHIM_EXPORT(run, Scratch)",
    ]
    return "\n".join(lines) + "\n"


def _applied(value: Value, operands: Sequence[str]) -> str:
    """Arithmetic is spelt the same for numbers and for vectors."""
    if value.op in _OPERATORS:
        return f" {_OPERATORS[value.op]} ".join(operands)
    return f"{value.op}{f'<{value.type}>' * (value.op in _CONVERSIONS)}({', '.join(operands)})"


class _Writer:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.kind = plan, plan.divergence.kind
        self.arrays = set(plan.arrays)
        self.numbers: dict[Value, int] = collections.defaultdict(itertools.count().__next__)
        self.symbols: dict[str, str] = collections.defaultdict(lambda: f"symbol{len(self.symbols)}")
        self._positions = {block: at for at, block in enumerate(plan.graph.schedule)}

    def blocks(self) -> Iterator[str]:
        """Each lies inside its dominator's statement, and runs if any thread has come to it."""
        graph = self.plan.graph
        waiting: list[Block | None] = [graph.blocks[0]]
        while waiting:
            if (block := waiting.pop()) is None:
                yield "}"
                continue
            at, keyword = self._positions[block], "while" if block in graph.loops[block] else "if"
            mask = f"mask{self._positions[self.plan.masks[block]]}"
            if self.plan.masks[block] is block:
                yield f"{keyword} ({mask}.take(waiting{at})) {{"
            else:
                yield f"{keyword} (next{at}) {{ next{at} = false;"
            yield "{ Threads taken;"
            for step in self.plan.steps[block]:
                yield from self._pass(step, block, mask) if isinstance(step, Pass) else [self._once(step, mask)]
            yield from self._edges(block, mask)
            yield "}"
            waiting += [None, *reversed(graph.children[block])]

    def scalar_type(self, value: Value) -> str:
        return f"Affine<{value.type}>" if self.kind(value) else value.type

    def scalar(self, value: Value) -> str:
        match value.op:
            case "constant":
                bits = f"u{value.type[1:]}({value.detail:#x}u)"
                return bits if value.type[0] == "u" else f"bit_cast<{value.type}>({bits})"
            case "symbol":
                return self.symbols[value.detail]
            case "closure":
                return "u64(call.closure)"
            case "launch":
                return "call.{}[{}]".format(*value.detail)
            case "thread_index":
                return f"affine_index({value.detail})"
        return f"{'s.' * (value.op == 'stage')}v{self.numbers[value]}"

    def _once(self, value: Value, mask: str) -> str:
        operands = [self.scalar(each) for each in value.args]
        if value.op == "store":
            return f"store<{value.detail.size}>({', '.join(operands)}, call.watch);"
        if value.op == "fence":
            return "__atomic_thread_fence(__ATOMIC_SEQ_CST);"
        if value.op == "load":
            formula = f"{operands[1]} ? load<{value.type}, {value.detail.size}>({operands[0]}) : 0"
        elif value.op == "library":
            formula = f"library_{value.detail}({', '.join(operands)})"
        elif value.op == "call_once":
            formula = f"call_at<{value.type}>({', '.join(operands)})"
        elif value.op in AMONG_BLOCK:
            formula = f"{value.op}({operands[0]}, {mask})"
        else:
            if value.op == "select":
                operands[1:] = [f"{self.scalar_type(value)}({each})" for each in operands[1:]]
            formula = _applied(value, operands)
        return f"v{self.numbers[value]} = {formula};"

    def _pass(self, step: Pass, block: Block, mask: str) -> Iterator[str]:
        addresses = (base_and_offset(each.args[0])[0] for each in step.values if each.op in ("load", "store"))
        affine = dict.fromkeys(each for each in addresses if self.kind(each) in (Kind.AFFINE, Kind.GUARDED))
        holds = "".join(f" & {self.scalar(each)}.holds" for each in affine)
        yield f"for (u32 c = {mask}.first, end = {mask}.end, full = true{holds} ? kAll : ~0u; c < end; ++c) {{"
        yield f"const u32 active = {mask}.threads.of_vector[c];"
        if affine or len(step.values) < _SHORT_PASS:
            yield from ("if (LIKELY(active == full)) {", "constexpr u32 active = kAll;")
            yield from _Body(self, mask, is_full=True).lines(step, block)
            yield "} else"
        yield "if (active) {"
        yield from _Body(self, mask, is_full=False).lines(step, block)
        yield "}}"

    def _edges(self, block: Block, mask: str) -> Iterator[str]:
        """One edge may pass a parameter on that another sets, so all are read first."""
        taking = []
        for number, edge in enumerate(block.edges):
            at, threads, test = self._positions[edge.target], f"{mask}.threads", "true"
            if block in self.plan.divergence.branches:
                threads = f"{threads} & {'~' * number}taken"
                test = f"any({threads})"
            elif block.condition:
                test = "!" * number + self.scalar(block.condition)
            yield f"const bool takes{number} = {test};"
            taking.append(f"if (takes{number}) {{")
            for parameter, argument in zip(edge.target.parameters, edge.args, strict=True):
                if not self.plan.is_varying(parameter):
                    name = self.scalar(parameter)
                    yield f"const {self.scalar_type(parameter)} new_{name} = {self.scalar(argument)};"
                    taking.append(f"{name} = new_{name};")
            has_mask = self.plan.masks[edge.target] is edge.target
            taking += [f"waiting{at} |= {threads};" if has_mask else f"next{at} = true;", "}"]
        yield from taking


class _Body:
    """What a pass does to the vector of threads number `c`, of whose lanes the bits in `active` take part."""

    def __init__(self, writer: _Writer, mask: str, is_full: bool) -> None:
        self._writer, self._mask, self._is_full = writer, mask, is_full
        self._names: dict[Value, str] = {}
        self._lines: list[str] = []

    def lines(self, step: Pass, block: Block) -> list[str]:
        for value in step.values:
            if value.op in STORES:
                self._lines.append(f"{self._access(value)};")
                continue
            name, array = self._define(value, self._formula(value)), f"s.v{self._writer.numbers[value]}[c]"
            if value.op == "keep":
                self._lines.append(f"{array} = select(lanes_of(active), {name}, {array});")
            elif value in self._writer.arrays:
                self._lines.append(f"{array} = {name};")
        if step.is_last:
            self._leave(block)
        return self._lines

    def _leave(self, block: Block) -> None:
        passed = [(edge, parameter, self._vector(each)) for edge, parameter, each in self._writer.plan.passed_to_arrays(block)]
        tests, lanes = ["", ""], ["lanes_of(active)"] * 2
        if block.condition and block in self._writer.plan.divergence.branches:
            condition = self._vector(block.condition)
            self._lines.append(f"taken.of_vector[c] = bits_of({condition});")
            lanes = [f"lanes_of(active) & {sign}{condition}" for sign in ("", "~")]
        elif block.condition:
            tests = [f"if ({sign}{self._writer.scalar(block.condition)}) " for sign in ("", "!")]
        for edge, parameter, name in passed:
            array = f"s.v{self._writer.numbers[parameter]}[c]"
            self._lines.append(f"{tests[edge]}{array} = select({lanes[edge]}, {name}, {array});")

    def _define(self, value: Value, formula: str) -> str:
        self._names[value] = name = f"t{self._writer.numbers[value]}"
        self._lines.append(f"const {value.type.upper()} {name} = {formula};")
        return name

    def _vector(self, value: Value) -> str:
        if value in self._names:
            return self._names[value]
        match self._writer.kind(value):
            case Kind.UNIFORM:
                formula = f"splat({self._writer.scalar(value)})"
            case Kind.AFFINE:
                formula = f"spread({self._writer.scalar(value)}, c)"
            case Kind.GUARDED:
                formula = self._formula(value)
            case _ if value.op in LEAVES:
                formula = "frame_end(s.locals, c)" if value.op == "frame" else f"thread_index({value.detail}, c)"
            case _:
                formula = f"s.v{self._writer.numbers[value]}[c]"
        return self._define(value, formula)

    def _scalar_or_vector(self, value: Value) -> str:
        return self._vector(value) if self._writer.kind(value) else self._writer.scalar(value)

    def _formula(self, value: Value) -> str:
        if value.op in LOADS:
            return self._access(value)
        if value.op in AMONG_WARP:
            operands = [self._writer.scalar(value.args[0]), *map(self._vector, value.args[1:])]
            return f"{value.op}({', '.join(operands)}, {self._mask}, c)"
        if value.op in ("shl", "shr", "sar"):
            return _applied(value, [self._vector(value.args[0]), self._scalar_or_vector(value.args[1])])
        operands = [self._vector(each) for each in value.args]
        if value.op in ("library", "call"):
            function = f"library_{value.detail}" if value.op == "library" else f"call_at<{value.type}>"
            return f"each_lane([](auto... each) {{ return {function}(each...); }}, active, {', '.join(operands)})"
        return operands[0] if value.op in ("keep", "stage") else _applied(value, operands)

    def _access(self, value: Value) -> str:
        address, other = value.args
        base, offset = base_and_offset(address)
        if value.op.endswith("local"):
            place = f"s.locals[c], {self._scalar_or_vector(address)}"
        elif self._is_full and not self._writer.plan.is_varying(address) and not self._writer.plan.is_varying(base):
            place = f"strided({self._writer.scalar(base)}, c, {offset % 2**64}u)"
        else:
            place = self._vector(address)
        if value.op in STORES:
            watch = ", call.watch" * (value.op == "store")
            return f"{value.op}<{value.detail.size}>({place}, {self._vector(other)}, active{watch})"
        lanes = "active" if other is TRUE else f"active & bits_of({self._vector(other)})"
        return f"{value.op}<{value.type}, {value.detail.size}>({place}, {lanes})"
