"""Lays out the threads' local arrays. With the same word of eight threads side by side, one vector loads it."""

from __future__ import annotations

from collections import defaultdict

from .graph import Graph
from .ir import LOADS, STORES, UnsupportedError, Value, base_and_offset, constant, leaf, signed

_LARGEST = 64 << 10


def lay_out(graph: Graph, local_bytes: int) -> int:
    """Returns the bytes that a thread needs.

    Accesses become `load_local` and `store_local`, which take an offset. But if a pointer to an array gets out of
    sight, each thread's bytes stay together, and `frame` is their end.
    """
    frame = leaf("frame", "u64")
    users: dict[Value, list[Value]] = defaultdict(list)
    for value in graph.home:
        for operand in graph.inputs(value):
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
    if not all(_stays_in_sight(user, graph.inputs(user), pointers) for user in uses):
        return size
    stores = {user for user in uses if user.op == "store"}
    if len(distances := set(map(_distance_to_arguments, stores))) == 1 and (distance := distances.pop()) is not None:
        # All that it holds is a copy of the kernel's arguments, which GCC made to index them.
        end, size = Value("add", "u64", [leaf("closure", "u64"), constant(distance, "u64")]), 0
        for block in graph.blocks:
            block.values = [value for value in block.values if value not in stores]
        graph.blocks[0].values.insert(0, end)
    else:
        end = constant(size, "u64")
        for user in uses:
            user.op += "_local" if user.op in LOADS | STORES else ""
    for block in graph.blocks:
        for holder in block.users():
            holder.args = [end if each is frame else each for each in holder.args]
    return size


def _distance_to_arguments(store: Value) -> int | None:
    """For a store that copies an argument, its offset in `closure` less its offset in `frame`."""
    address, value = store.args
    if value.op != "load" or value.detail != store.detail:
        return None
    (target, to), (source, offset) = base_and_offset(address), base_and_offset(value.args[0])
    return offset - to if (target.op, source.op) == ("frame", "closure") else None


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
