"""A kernel's control flow: the order of its blocks, their dominators, and its loops."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from .ir import Block, Edge, UnsupportedError, Value


class Graph:
    """It describes the blocks as they were when it was made."""

    def __init__(self, entry: Block) -> None:
        # Reverse postorder, in which only a loop's back edge leads to an earlier block.
        self.blocks = _postorder(entry)[::-1]
        self.position = {block: at for at, block in enumerate(self.blocks)}
        self.incoming: dict[Block, list[tuple[Block, Edge]]] = {block: [] for block in self.blocks}
        for block in self.blocks:
            for edge in block.edges:
                self.incoming[edge.target].append((block, edge))

    def values(self) -> Iterator[Value]:
        return (value for block in self.blocks for value in block.values)

    @functools.cached_property
    def home(self) -> dict[Value, Block]:
        return {value: block for block in self.blocks for value in (*block.parameters, *block.values)}

    def inputs(self, value: Value) -> list[Value]:
        """Its operands, or for a parameter what the edges pass to it."""
        if value.op != "parameter":
            return value.args
        block = self.home[value]
        index = block.parameters.index(value)
        return [edge.args[index] for _, edge in self.incoming[block]]

    def back_edges(self, block: Block) -> list[tuple[Block, Edge]]:
        return [each for each in self.incoming[block] if self.position[each[0]] >= self.position[block]]

    @functools.cached_property
    def dominator(self) -> dict[Block, Block]:
        """The nearest one of each block. A single pass will do, since `loops` refuses a jump into a loop."""
        nearest = {self.blocks[0]: self.blocks[0]}

        def common(a: Block, b: Block) -> Block:
            while a is not b:
                a, b = (nearest[a], b) if self.position[a] > self.position[b] else (a, nearest[b])
            return a

        for block in self.blocks[1:]:
            nearest[block] = functools.reduce(common, (each for each, _ in self.incoming[block] if each in nearest))
        return nearest

    def dominates(self, a: Block, b: Block) -> bool:
        while self.position[b] > self.position[a]:
            b = self.dominator[b]
        return a is b

    @functools.cached_property
    def loops(self) -> dict[Block, tuple[Block, ...]]:
        """For each block, the headers of the loops that it is in, outermost first."""
        loops: dict[Block, tuple[Block, ...]] = dict.fromkeys(self.blocks, ())
        for header in self.blocks:
            waiting = [latch for latch, _ in self.back_edges(header)]
            if not all(self.dominates(header, latch) for latch in waiting):
                raise UnsupportedError("a jump into a loop")
            body = {header} if waiting else set()
            while waiting:
                if (block := waiting.pop()) not in body:
                    body.add(block)
                    waiting += [each for each, _ in self.incoming[block]]
            for block in body:
                loops[block] += (header,)
        return loops

    @functools.cached_property
    def children(self) -> dict[Block, list[Block]]:
        """The dominator tree, but with what follows a loop beside the loop, not below it."""
        children: dict[Block, list[Block]] = {block: [] for block in self.blocks}
        for block in self.blocks[1:]:
            parent = self.dominator[block]
            while self.loops[parent] and self.loops[parent][-1] not in self.loops[block]:
                parent = self.dominator[self.loops[parent][-1]]
            children[parent].append(block)
        return children

    @functools.cached_property
    def schedule(self) -> list[Block]:
        """That tree in preorder. A block follows its predecessors, and a loop's blocks lie together."""
        schedule, waiting = [], [self.blocks[0]]
        while waiting:
            schedule.append(waiting.pop())
            waiting += reversed(self.children[schedule[-1]])
        return schedule


def _postorder(entry: Block) -> list[Block]:
    order, seen, path = [], {entry}, [(entry, iter(entry.edges))]
    while path:
        block, edges = path[-1]
        if following := next((edge.target for edge in edges if edge.target not in seen), None):
            seen.add(following)
            path.append((following, iter(following.edges)))
        else:
            order.append(block)
            path.pop()
    return order
