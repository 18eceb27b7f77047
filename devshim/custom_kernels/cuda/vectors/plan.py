"""Splits each block's work into what is done once, and loops over the vectors of threads.

Every thread makes a load or a store before any goes past the next store. So the threads are in step as a warp's are,
and a barrier needs no code.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from .calls import is_float_addition
from .divergence import Divergence, Kind
from .graph import Graph
from .ir import AMONG_BLOCK, AMONG_WARP, LEAVES, Block, Value

_WRITES = {"store", "call", "call_once", "fence"}


@dataclass(eq=False)
class Pass:
    """One loop over the vectors."""

    values: list[Value] = field(default_factory=list)
    # A block's last pass also tests its condition, and sets its successors' parameters.
    is_last: bool = False
    reads: bool = False
    writes: bool = False


class Plan:
    def __init__(self, graph: Graph, divergence: Divergence) -> None:
        self.graph, self.divergence = graph, divergence
        self._keep_results_of_loops()
        used = {each for block in graph.blocks for each in block.operands()}
        for block in graph.blocks:
            block.values = [each for value in block.values for each in self._expanded(value, value in used)]
        self.steps = {block: self._split(block) for block in graph.blocks}
        self.arrays = self._values_in_arrays()
        # The block whose mask tells which threads run each block.
        self.masks: dict[Block, Block] = {}
        for block in graph.schedule:
            self.masks[block] = self._mask_of(block)

    def is_varying(self, value: Value) -> bool:
        return self.divergence.kind(value) == Kind.VARYING

    def passed_to_arrays(self, block: Block) -> list[tuple[int, Value, Value]]:
        """The number of the edge, the parameter, and the argument."""
        pairs = (
            (number, parameter, argument)
            for number, edge in enumerate(block.edges)
            for parameter, argument in zip(edge.target.parameters, edge.args, strict=True)
        )
        return [each for each in pairs if self.is_varying(each[1]) and each[1] is not each[2]]

    def _keep_results_of_loops(self) -> None:
        """A thread that has left a loop needs the values of its own last round. A `keep` is set only while it is in."""
        kept: dict[Value, Value] = {}

        def for_use_in(block: Block, value: Value) -> Value:
            is_safe = value.op == "parameter" and self.is_varying(value)
            if is_safe or not self.divergence.is_from_earlier_round(value, block):
                return value
            return kept.setdefault(value, Value("keep", value.type, [value]))

        for block in self.graph.blocks:
            for user in block.users():
                user.args = [for_use_in(block, each) for each in user.args]
            block.condition = block.condition and for_use_in(block, block.condition)
        for value, keep in kept.items():
            self.graph.home[value].values.append(keep)

    def _expanded(self, value: Value, is_used: bool) -> list[Value]:
        if value.op in ("barrier", "sync_warp"):
            return []
        # A GPU's atomics have no order, so those on one address may be added up first.
        if is_float_addition(value) and not is_used and self.divergence.kind(value.args[1]) == Kind.UNIFORM:
            total = Value("total", value.args[2].type, value.args[2:])
            return [*self._expanded(total, True), Value("call_once", value.type, [*value.args[:2], total])]
        if value.op not in AMONG_WARP | AMONG_BLOCK:
            return [value]
        # All threads put their operand in an array, before any reads another's.
        value.args[0] = Value("stage", value.args[0].type, value.args[:1])
        return [value.args[0], value]

    def _split(self, block: Block) -> list[Value | Pass]:
        steps: list[Value | Pass] = []
        current = Pass()
        for value in block.values:
            reads, writes = value.op == "load", value.op in _WRITES
            is_staged = bool(value.args) and value.args[0].op == "stage"
            if is_staged or (writes and current.reads) or ((reads or writes) and current.writes):
                steps.append(current)
                current = Pass()
            if self.is_varying(value):
                current.values.append(value)
                current.reads, current.writes = current.reads or reads, current.writes or writes
            else:
                steps.append(value)
        current.is_last = block in self.divergence.branches or bool(self.passed_to_arrays(block))
        return [*steps, current] if current.values or current.is_last else steps

    def _values_in_arrays(self) -> dict[Value, None]:
        """Those that outlive the pass which computes them."""
        found: dict[Value, None] = {}
        for block, steps in self.steps.items():
            found.update(dict.fromkeys(block.parameters))
            for step in steps:
                values = step.values if isinstance(step, Pass) else [step]
                operands = [each for value in values for each in value.args]
                if isinstance(step, Pass) and step.is_last:
                    operands += [argument for _, _, argument in self.passed_to_arrays(block)]
                    operands += filter(None, [block.condition])
                own = set(values)
                found.update(dict.fromkeys(each for each in operands if each not in own))
        return dict.fromkeys(each for each in found if self.is_varying(each) and each.op not in LEAVES)

    def _mask_of(self, block: Block) -> Block:
        """A block shares the mask of its predecessors, unless threads part or meet on the way."""
        graph, divergence = self.graph, self.divergence
        sources = [source for source, _ in graph.incoming[block] if source in self.masks]
        left = {header for source in sources for header in graph.loops[source]}.difference(graph.loops[block])
        masks = {self.masks[source] for source in sources}
        if len(masks) != 1 or divergence.branches.intersection(sources) or divergence.loops & {block, *left}:
            return block
        return masks.pop()
