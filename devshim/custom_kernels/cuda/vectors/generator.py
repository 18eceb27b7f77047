"""Writes the C++ that runs one block of threads."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from . import passes
from .ir import AMONG_BLOCK, Block, Value
from .names import Names, applied
from .plan import Pass, Plan


def generate(plan: Plan, shape: Sequence[int], local_bytes: int, symbols: dict[str, bool]) -> str:
    """The first size in `shape` may be more than a launch has."""
    names = Names(plan)
    body = list(_Writer(plan, names).blocks())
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
        *(f"DEVSHIM_PUBLIC void* vector_{name};" for name in functions),
        "struct Scratch {",
        "Locals locals;",
        *(f"Array<{each.type}> v{names.numbers[each]};" for each in plan.arrays),
        "};",
        "static void run(const devshim::VectorCall& given) {",
        "const devshim::VectorCall call = given;",
        "Scratch& s = *static_cast<Scratch*>(call.scratch);",
        *(
            f"const u64 {names.symbols[name]} = call.symbols[{at}]{' + call.thread_locals' * is_thread_local};"
            for at, (name, is_thread_local) in enumerate(symbols.items())
            if name in names.symbols
        ),
        *(f"{names.scalar_type(each)} v{names.numbers[each]};" for each in scalars),
        *(
            f"Mask mask{at}; Waiting waiting{at};" if plan.masks[block] is block else f"bool next{at} = false;"
            for at, block in enumerate(blocks)
        ),
        "Threads taken;",
        "set_first(waiting0.threads, call.blockDim[0] * kSizeY * kSizeZ), waiting0.any = true;",
        *body,
        "}",
        "DEVSHIM_PUBLIC devshim::VectorKernel devshim_vector_kernel{run, sizeof(Scratch)};",
    ]
    return "\n".join(lines) + "\n"


class _Writer:
    def __init__(self, plan: Plan, names: Names) -> None:
        self._plan, self._names = plan, names
        self._positions = {block: at for at, block in enumerate(plan.graph.schedule)}

    def blocks(self) -> Iterator[str]:
        """Each lies inside its dominator's statement, and runs if any thread has come to it."""
        graph = self._plan.graph
        waiting: list[Block | None] = [graph.blocks[0]]
        while waiting:
            if (block := waiting.pop()) is None:
                yield "}"
                continue
            at, keyword = self._positions[block], "while" if block in graph.loops[block] else "if"
            mask = f"mask{self._positions[self._plan.masks[block]]}"
            if self._plan.masks[block] is block:
                yield f"{keyword} (waiting{at}.any) {{ start({mask}, waiting{at});"
            else:
                yield f"{keyword} (next{at}) {{ next{at} = false;"
            yield "{"
            for step in self._plan.steps[block]:
                if isinstance(step, Pass):
                    yield from passes.lines(self._plan, self._names, step, block, mask)
                else:
                    yield self._once(step, mask)
            yield from self._edges(block, mask)
            yield "}"
            waiting += [None, *reversed(graph.children[block])]

    def _once(self, value: Value, mask: str) -> str:
        operands = [self._names.scalar(each) for each in value.args]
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
                operands[1:] = [f"{self._names.scalar_type(value)}({each})" for each in operands[1:]]
            formula = applied(value, operands)
        return f"v{self._names.numbers[value]} = {formula};"

    def _edges(self, block: Block, mask: str) -> Iterator[str]:
        """One edge may pass a parameter on that another sets, so all are read first."""
        taking = []
        for number, edge in enumerate(block.edges):
            at = self._positions[edge.target]
            if parts := block in self._plan.divergence.branches:
                test = f"send(waiting{at}, {mask}, taken, -{number})"
            else:
                test = "!" * number + self._names.scalar(block.condition) if block.condition else "true"
            yield f"const bool takes{number} = {test};"
            taking.append(f"if (takes{number}) {{")
            for parameter, argument in zip(edge.target.parameters, edge.args, strict=True):
                if not self._plan.is_varying(parameter):
                    name = self._names.scalar(parameter)
                    yield f"const {self._names.scalar_type(parameter)} new_{name} = {self._names.scalar(argument)};"
                    taking.append(f"{name} = new_{name};")
            if self._plan.masks[edge.target] is not edge.target:
                taking.append(f"next{at} = true;")
            elif not parts:
                taking.append(f"send(waiting{at}, {mask});")
            taking.append("}")
        yield from taking
