"""RTL converts a float to most unsigned types by way of a signed one, which would not saturate at zero.

UndefinedBehaviorSanitizer's check of each conversion describes the true type.
"""

from __future__ import annotations

import ctypes
from collections import defaultdict

from .builder import Builder
from .graph import Graph
from .ir import TRUE, Block, UnsupportedError, Value, constant
from .listing import Listing
from .simplify import rewrite

# A check may load and compute its operand a second time, so operands are compared by how they are made.
_DEPTH = 6
_TOP_BITS = constant(0x5F000000, "f32"), constant(0x43E0000000000000, "f64")


def restore_unsigned_conversions(entry: Block, listing: Listing) -> None:
    """It also removes the checks."""
    graph = Graph(entry)
    # For an operand and the type that RTL converts it to, the unsigned type that a GPU would, or "" for that one.
    checked: dict[tuple[object, str], set[str]] = defaultdict(set)
    for check in (value for value in graph.values() if value.op == "check"):
        # If GCC dropped the description, it proved that the value fits.
        if description := listing.address_of(check.args[0].detail):
            bits, is_signed = _target_type(description)
            # x86 converts to a u32 by way of 64 bits, and to narrower types by way of 32, as a GPU does.
            type = "u64" if bits + (not is_signed) > 32 else "u32"
            checked[_formula(graph, check.args[1]), type].add("" if is_signed else f"u{max(bits, 32)}")
    conversions = {each: (_formula(graph, each.args[0]), each.type) for each in graph.values() if _is_conversion(each)}
    present = set(conversions.values())
    unsigned = {key: max(found) for key, found in checked.items() if any(found)}
    is_one_lost = unsigned.keys() - present and present - checked.keys()
    if is_one_lost or any(len(found) > 1 for found in checked.values()):
        raise UnsupportedError("conversions of floats to signed and to unsigned types that cannot be told apart")

    def rule(builder: Builder, value: Value) -> Value | None:
        if value in conversions and (type := unsigned.get(conversions[value])):
            return builder.from_words(builder.words(builder.emit("to_unsigned", type, *value.args)), value.type)
        return TRUE if value.op == "check" else None

    rewrite(entry, rule)


def _is_conversion(value: Value) -> bool:
    """GCC converts the upper half of a u64's range in a second step, which subtracts 2^63. That saturates as it is."""
    operand = value.args[0] if value.op == "to_signed" else None
    return operand is not None and not (operand.op == "sub" and operand.args[1] in _TOP_BITS)


def _target_type(description: int) -> tuple[int, bool]:
    """The description has a place in the source, of 16 bytes, and pointers to the two types."""
    type = (ctypes.c_size_t * 4).from_address(description)[3]
    info = (ctypes.c_uint16 * 2).from_address(type)[1]
    return 1 << (info >> 1), bool(info & 1)


def _formula(graph: Graph, value: Value, depth: int = _DEPTH) -> object:
    while value.op in ("zext", "bit_cast", "convert"):
        value = value.args[0]
    if value.op == "parameter":
        block = graph.home[value]
        if graph.back_edges(block) or not any(
            each.op == "check" for source, _ in graph.incoming[block] for each in source.values
        ):
            return value
        return _formula(graph, graph.inputs(value)[0], depth)
    return value.op, value.detail, *(_formula(graph, each, depth - 1) for each in value.args if depth)
