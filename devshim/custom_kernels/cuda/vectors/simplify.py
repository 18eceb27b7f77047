"""Makes a kernel's IR smaller, and its blocks longer. A short branch costs more than computing both of its sides."""

from __future__ import annotations

from collections.abc import Callable

from .builder import Builder
from .graph import Graph
from .ir import EFFECTS, FALSE, IMPURE, LOADS, TRUE, Block, Edge, Value

# Emits what is to stand for a value, whose arguments are already new. None keeps it as it is.
Rule = Callable[[Builder, Value], Value | None]

_MOST_SPECULATED = 16


def simplify(entry: Block) -> None:
    while True:
        rewrite(entry)
        _remove_unused(Graph(entry))
        if not _merge_blocks(Graph(entry)):
            return


def rewrite(entry: Block, rule: Rule = lambda builder, value: None) -> None:
    """Emits every value again, so that each is folded with what is now known."""
    graph = Graph(entry)
    replaced = _remove_constant_parameters(graph)

    def current(value: Value) -> Value:
        while value in replaced:
            value = replaced[value]
        return value

    for block in graph.blocks:
        old, block.values = block.values, []
        builder = Builder(block)
        for value in old:
            value.args = [current(each) for each in value.args]
            replaced[value] = rule(builder, value) or builder.emit(
                value.op, value.type, *value.args, detail=value.detail
            )
    for block in graph.blocks:
        for edge in block.edges:
            edge.args = [current(each) for each in edge.args]
        condition = block.condition = block.condition and current(block.condition)
        if condition and condition.op == "constant":
            block.edges, block.condition = [block.edges[condition is FALSE]], None
        elif condition and condition.op == "xor" and condition.args[1] is TRUE:
            block.edges, block.condition = block.edges[::-1], condition.args[0]


def _remove_constant_parameters(graph: Graph) -> dict[Value, Value]:
    """Returns the one value that each was ever given."""
    replaced: dict[Value, Value] = {}
    count = -1
    while count != len(replaced):
        count = len(replaced)
        for block in graph.blocks:
            for parameter in block.parameters:
                sources = set()
                for source in () if parameter in replaced else graph.inputs(parameter):
                    while source in replaced:
                        source = replaced[source]
                    sources.add(source)
                if len(sources := sources - {parameter}) == 1:
                    replaced[parameter] = sources.pop()
    _keep_parameters(graph, lambda parameter: parameter not in replaced)
    return replaced


def _keep_parameters(graph: Graph, is_kept: Callable[[Value], bool]) -> None:
    for block in graph.blocks:
        kept = [index for index, parameter in enumerate(block.parameters) if is_kept(parameter)]
        block.parameters = [block.parameters[index] for index in kept]
        for _, edge in graph.incoming[block]:
            edge.args = [edge.args[index] for index in kept]


def _remove_unused(graph: Graph) -> None:
    waiting = [value for value in graph.values() if value.op in EFFECTS]
    waiting += [block.condition for block in graph.blocks if block.condition]
    used: set[Value] = set()
    while waiting:
        if (value := waiting.pop()) not in used:
            used.add(value)
            waiting += graph.inputs(value)
    for block in graph.blocks:
        block.values = [value for value in block.values if value in used]
    _keep_parameters(graph, used.__contains__)


def _merge_blocks(graph: Graph) -> bool:
    entries = {block: len(graph.incoming[block]) for block in graph.blocks}
    has_changed = False
    for block in reversed(graph.blocks):
        while _join_edges(block, entries) or _append_successor(block, entries) or _speculate(block, entries):
            has_changed = True
    return has_changed


def _join_edges(block: Block, entries: dict[Block, int]) -> bool:
    if not block.condition or block.edges[0].target is not block.edges[1].target:
        return False
    block.edges, block.condition = [_either(block, block.condition, *block.edges)], None
    entries[block.edges[0].target] -= 1
    return True


def _either(block: Block, condition: Value, first: Edge, second: Edge) -> Edge:
    pairs = zip(first.args, second.args, strict=True)
    return Edge(first.target, [Builder(block).emit("select", a.type, condition, a, b) for a, b in pairs])


def _append_successor(block: Block, entries: dict[Block, int]) -> bool:
    if len(block.edges) != 1 or entries[successor := block.edges[0].target] != 1:
        return False
    _move_values(block.edges[0], block)
    block.edges, block.condition = successor.edges, successor.condition
    return True


def _move_values(edge: Edge, block: Block) -> None:
    for parameter, argument in zip(edge.target.parameters, edge.args, strict=True):
        parameter.op, parameter.args = "copy", [argument]
    block.values += [*edge.target.parameters, *edge.target.values]


def _speculate(block: Block, entries: dict[Block, int]) -> bool:
    """Runs one side of a branch always, if it leads where the other side does. That also folds `a && b`."""

    def is_short(side: Block) -> bool:
        costly = [value for value in side.values if value.op != "copy"]
        is_harmless = all(value.op in LOADS or value.op not in IMPURE | {"library"} for value in costly)
        return entries[side] == 1 and len(costly) <= _MOST_SPECULATED and is_harmless

    if not block.condition:
        return False
    for edge, other in (block.edges, block.edges[::-1]):
        side, targets = edge.target, [each.target for each in edge.target.edges]
        is_diamond = len(targets) == 1 and targets == [each.target for each in other.target.edges]
        if not is_short(side) or not (other.target in targets or (is_diamond and is_short(other.target))):
            continue
        builder = Builder(block)
        taken = block.condition if edge is block.edges[0] else builder.negated(block.condition)
        side.values = [each for value in side.values for each in _only_if(taken, value)]
        _move_values(edge, block)
        if not side.condition:
            block.edges, block.condition = [side.edges[0], other], taken
            return True
        shared = targets.index(other.target)
        goes_on = builder.negated(side.condition) if shared == 0 else side.condition
        block.edges = [side.edges[1 - shared], _either(block, taken, side.edges[shared], other)]
        block.condition = builder.binary("and", taken, goes_on)
        entries[other.target] -= 1
        return True
    return False


def _only_if(condition: Value, value: Value) -> list[Value]:
    if value.op not in LOADS:
        return [value]
    value.args[1] = Value("and", "u32", [condition, value.args[1]])
    return [value.args[1], value]
