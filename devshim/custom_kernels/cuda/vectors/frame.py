"""Lays out the threads' local arrays. With the same word of eight threads side by side, one vector loads it."""

from __future__ import annotations

from collections import defaultdict

from .graph import Graph
from .ir import LOADS, STORES, UnsupportedError, Value, constant, leaf, signed

_LARGEST = 64 << 10


def lay_out(graph: Graph, local_bytes: int) -> int:
    """Returns the bytes that a thread needs.

    Accesses become `load_local` and `store_local`, which take an offset. But if a pointer to an array gets out of
    sight, each thread's bytes stay together, and `frame` is their end.
    """
    frame = leaf("frame", "u64")
    users: dict[Value, list[Value]] = defaultdict(list)
    sources = {each: graph.sources(block, at) for block in graph.blocks for at, each in enumerate(block.parameters)}
    for value in graph.home:
        for operand in sources.get(value, value.args):
            users[operand].append(value)
    pointers, waiting = {frame}, [frame]
    while waiting:
        for user in users[waiting.pop()]:
            is_difference = user.op == "sub" and user.args[1] in pointers
            if user.op in ("add", "sub", "select", "parameter") and user not in pointers and not is_difference:
                pointers.add(user)
                waiting.append(user)
    if not users[frame]:
        return 0
    # GCC does not list its own temporaries, which lie below the arrays.
    offsets = [signed(each.args[1]) for each in pointers if each.op == "add" and each.args[1].op == "constant"]
    size = (max(local_bytes, -min(offsets, default=0)) + 127) // 64 * 64
    if size > _LARGEST:
        raise UnsupportedError("over 64 KiB of local arrays")
    uses = {user for pointer in pointers for user in users[pointer]}
    if all(_stays_in_sight(user, sources.get(user, user.args), pointers) for user in uses):
        for user in uses:
            user.op += "_local" if user.op in LOADS | STORES else ""
        for block in graph.blocks:
            for holder in (*block.values, *block.edges):
                holder.args = [constant(size, "u64") if each is frame else each for each in holder.args]  # type: ignore[attr-defined]
    return size


def _stays_in_sight(user: Value, operands: list[Value], pointers: set[Value]) -> bool:
    are_pointers = [each in pointers for each in operands]
    if user.op in ("select", "parameter"):
        # An unset pointer is null.
        choices = operands[1:] if user.op == "select" else operands
        return all(each in pointers or each is constant(0, "u64") for each in choices)
    if user.op == "add":
        return sum(are_pointers) == 1
    if user.op == "sub":
        return are_pointers[0] and are_pointers[1] != (user in pointers)
    if user.op in ("eq", "lt", "slt"):
        return all(are_pointers) or constant(0, "u64") in operands
    return user.op in ("load", "store") and are_pointers == [True, False]
