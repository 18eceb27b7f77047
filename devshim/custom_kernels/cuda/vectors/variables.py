"""Turns variables, which are assigned many times, into SSA form."""

from __future__ import annotations

from collections import defaultdict, deque

from .graph import Graph
from .ir import Block, Edge, Value, constant


class Variables:
    def __init__(self) -> None:
        self._latest: dict[object, dict[Block, Value]] = defaultdict(dict)
        self._writers: dict[object, set[Block]] = defaultdict(set)
        # The parameters that edges have yet to be given arguments for.
        self._open: deque[tuple[Block, object, str]] = deque()

    def write(self, block: Block, name: object, value: Value) -> None:
        self._latest[name][block] = value
        self._writers[name].add(block)

    def read(self, block: Block, name: object, type: str) -> Value:
        if block not in self._latest[name]:
            block.parameters.append(parameter := Value("parameter", type))
            self._latest[name][block] = parameter
            self._open.append((block, name, type))
        return self._latest[name][block]

    def connect(self, entry: Block) -> None:
        """To be called once every block has its edges. Nothing may read a variable in `entry`."""
        _give_each_loop_one_latch(Graph(entry))
        graph = Graph(entry)
        while self._open:
            block, name, type = self._open.popleft()
            for source, edge in graph.incoming.get(block, ()):
                writers = [each for each in self._writers[name] if each in graph.position]
                if source is entry or not writers:
                    value = self._latest[name].get(entry) or constant(0, type)
                elif len(writers) == 1 and graph.dominates(writers[0], source):
                    value = self._latest[name][writers[0]]
                else:
                    value = self.read(source, name, type)
                edge.args.append(value)


def _give_each_loop_one_latch(graph: Graph) -> None:
    """Threads that `continue` then wait there for the others."""
    for header in graph.blocks:
        if len(back_edges := graph.back_edges(header)) > 1:
            latch = Block(edges=[Edge(header)])
            for _, edge in back_edges:
                edge.target = latch
