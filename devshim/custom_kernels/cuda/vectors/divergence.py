"""Finds what differs between a block's threads: which values, and which paths through the kernel."""

from __future__ import annotations

import enum
import functools
import itertools
from collections.abc import Iterable

from .calls import only_reports
from .graph import Graph
from .ir import AMONG_BLOCK, AMONG_WARP, EFFECTS, LEAVES, Block, Edge, UnsupportedError, Value


class Kind(enum.IntEnum):
    UNIFORM = 0
    # A base plus a multiple of each of threadIdx's fields.
    AFFINE = 1
    # The same, unless an integer wrapped around before it was widened. That is tested at run time.
    GUARDED = 2
    VARYING = 3


class Divergence:
    def __init__(self, graph: Graph, has_whole_rows: bool) -> None:
        """With `has_whole_rows`, the threads of a vector differ only in threadIdx.x."""
        self._graph, self._has_whole_rows = graph, has_whole_rows
        self._kinds: dict[Value, Kind] = {}
        self._position = {block: at for at, block in enumerate(graph.schedule)}
        # The blocks at whose end threads part, those where they meet, and the loops that they leave at different times.
        self.branches: set[Block] = set()
        self.joins: set[Block] = set()
        self.loops: set[Block] = set()
        while self._update():
            pass
        self._refuse_waiting_loops()

    def kind(self, value: Value) -> Kind:
        if value.op == "thread_index":
            return Kind.AFFINE if self._has_whole_rows else Kind.VARYING
        return Kind.VARYING if value.op in ("frame", "keep", "stage") else self._kinds.get(value, Kind.UNIFORM)

    def is_from_earlier_round(self, value: Value, user: Block) -> bool:
        """Whether threads that reach `user` together may have computed the value in different rounds of a loop."""
        around = () if value.op in LEAVES else self._graph.loops[self._graph.home[value]]
        return any(header in self.loops and header not in self._graph.loops[user] for header in around)

    def _update(self) -> bool:
        before = sum(self._kinds.values()), len(self.branches)
        for block in self._graph.schedule:
            for parameter in block.parameters:
                kind = max(self._kinds_at(block, self._graph.inputs(parameter)))
                self._kinds[parameter] = Kind.VARYING if block in self.joins or kind == Kind.GUARDED else kind
            for value in block.values:
                self._kinds[value] = self._kind_of(value, self._kinds_at(block, value.args))
            if block.condition and block not in self.branches and any(self._kinds_at(block, [block.condition])):
                self.branches.add(block)
                self._follow(block)
        return before != (sum(self._kinds.values()), len(self.branches))

    def _kinds_at(self, block: Block, values: Iterable[Value]) -> list[Kind]:
        return [Kind.VARYING if self.is_from_earlier_round(each, block) else self.kind(each) for each in values]

    @staticmethod
    def _kind_of(value: Value, kinds: list[Kind]) -> Kind:
        if value.op in AMONG_BLOCK:
            return Kind.UNIFORM
        if value.op in AMONG_WARP - {"sync_warp"} or value.op in ("call", "load_local", "store_local"):
            return Kind.VARYING
        highest = max(kinds, default=Kind.UNIFORM)
        if highest in (Kind.UNIFORM, Kind.VARYING) or value.type[0] == "f":
            return Kind.VARYING if highest else Kind.UNIFORM
        match value.op:
            case "add" | "sub" | "low":
                return highest
            case "mul" if not all(kinds):
                return highest
            case "shl" if not kinds[1]:
                return highest
            case "select" if not kinds[0]:
                return highest
            case "zext" | "sext":
                return Kind.AFFINE if value.args[0].op == "thread_index" else Kind.GUARDED
        return Kind.VARYING

    def _follow(self, branch: Block) -> None:
        """Follows the two groups of threads from a branch until they have met again, or ended."""
        # The edges on which threads wait. Those with different labels have different threads.
        waiting: dict[Edge, object] = {edge: edge for edge in branch.edges}
        loops, at = list(self._graph.loops[branch]), self._position[branch] + 1
        # The blocks in which threads shuffle or vote while they are apart.
        exchanging: list[Block] = []
        while len(set(waiting.values())) > 1:
            block = self._graph.schedule[at] if at < len(self._position) else None
            if loops and (not block or loops[-1] not in self._graph.loops[block]):
                self._leave_loop(loops.pop(), waiting)
                continue
            assert block
            at += 1
            if not (labels := {waiting.pop(edge) for _, edge in self._graph.incoming[block] if edge in waiting}):
                continue
            label = labels.pop() if len(labels) == 1 else block
            if label is block:
                self.joins.add(block)
            if others := [edge for edge, other in waiting.items() if other is not label]:
                self._check_barriers([block], others)
                if any(value.op in AMONG_WARP for value in block.values):
                    exchanging.append(block)
            waiting.update((edge, label) for edge in block.edges if not self._repeats_inner_loop(block, edge, loops))
        if not all(self._leads_to(*each) for each in itertools.pairwise(exchanging)):
            raise UnsupportedError("warp operations on both sides of a branch")

    def _repeats_inner_loop(self, block: Block, edge: Edge, loops: list[Block]) -> bool:
        return self._position[edge.target] <= self._position[block] and edge.target not in loops

    def _leads_to(self, first: Block, second: Block) -> bool:
        """Without going round a loop."""
        reached = {first}
        for block in self._graph.schedule[self._position[first] : self._position[second]]:
            reached.update(edge.target for edge in block.edges if block in reached)
        return second in reached

    def _leave_loop(self, header: Block, waiting: dict[Edge, object]) -> None:
        """Some threads leave while others go round again, and may then take any exit."""
        self.loops.add(header)
        body = [block for block in self._graph.blocks if header in self._graph.loops[block]]
        staying = {waiting.pop(edge) for _, edge in self._graph.back_edges(header) if edge in waiting}
        self._check_barriers(body, [edge for edge, label in waiting.items() if label not in staying])
        exits = (edge for block in body for edge in block.edges if header not in self._graph.loops[edge.target])
        waiting.update((edge, edge) for edge in exits)

    def _check_barriers(self, running: list[Block], waiting: list[Edge]) -> None:
        """All threads are in step, so a barrier is nothing to do, unless others wait elsewhere with work left."""
        has_barrier = any(value.op == "barrier" for block in running for value in block.values)
        if has_barrier and any(edge.target in self._with_work_left for edge in waiting):
            raise UnsupportedError("a barrier that only some threads may reach")

    @functools.cached_property
    def _with_work_left(self) -> set[Block]:
        found: set[Block] = set()
        waiting = [
            block
            for block in self._graph.blocks
            if any(value.op in EFFECTS and not only_reports(value) for value in block.values)
        ]
        while waiting:
            if (block := waiting.pop()) not in found:
                found.add(block)
                waiting += [source for source, _ in self._graph.incoming[block]]
        return found

    def _refuse_waiting_loops(self) -> None:
        """Threads that are in step cannot wait for each other, and only fibers notice a deadlock."""
        graph = self._graph
        for block in (each for each in graph.blocks if each.condition and graph.loops[each]):
            seen, waiting = set(), [block.condition]
            while waiting:
                value = waiting.pop()
                if (
                    value in seen
                    or value not in graph.home
                    or graph.loops[block][0] not in graph.loops[graph.home[value]]
                ):
                    continue
                if _may_poll(value):
                    raise UnsupportedError("a loop that depends on an atomic or a volatile load")
                seen.add(value)
                waiting += graph.inputs(value)


def _may_poll(value: Value) -> bool:
    """An atomicCAS that tries again with what it last found, as `atomicMax` for floats does, waits for nobody."""
    if value.op == "call":
        return not (len(value.args) == 4 and value.args[2].op == "parameter")
    return value.op == "load" and value.detail.is_volatile
