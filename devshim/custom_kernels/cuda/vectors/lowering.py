"""Replaces what a kernel does through memory and symbols with what it means for a block of threads."""

from __future__ import annotations

import ctypes
import re
from collections import defaultdict

from .builder import Builder
from .graph import Graph
from .ir import BITS, LEAVES, TRUE, Access, Block, UnsupportedError, Value, base_and_offset, constant, leaf
from .listing import Listing
from .simplify import rewrite, simplify

_LONGEST_COPY = 4096
_FLOAT_ADD = re.compile(r"_ZN7devshim10atomicallyILb1E[fd]")


def lower(entry: Block, listing: Listing, shape: tuple[int, ...]) -> None:
    """`shape` is the block's, with 0 for a size that only the launch knows."""
    rewrite(entry)
    rewrite(entry, _Conversions(Graph(entry), listing).rule)
    rewrite(entry, _copies)
    rewrite(entry, lambda builder, value: _known_load(builder, value, listing, shape))
    simplify(entry)
    rewrite(entry, _votes)
    simplify(entry)
    graph = Graph(entry)
    for value in graph.values():
        if value.op in ("unknown", "refused"):
            raise UnsupportedError(value.detail)
    for name in {each.detail for block in graph.blocks for each in block.operands() if each.op == "symbol"}:
        if name in ("threadIdx", "blockIdx", "blockDim", "gridDim"):
            raise UnsupportedError(f"the address of {name}")
        if name in listing.symbols and not listing.symbols[name] and not listing.address_of(name):
            raise UnsupportedError(f"the symbol {name}, which GCC dropped")


def is_float_addition(value: Value) -> bool:
    """Whether it calls atomicAdd."""
    return value.op == "call" and _FLOAT_ADD.match(value.args[0].detail) is not None


class _Conversions:
    """RTL converts a float to most unsigned types by way of a signed one, which would not saturate at zero.

    UndefinedBehaviorSanitizer's check of each conversion describes the true type.
    """

    def __init__(self, graph: Graph, listing: Listing) -> None:
        # For each float, the widths and signedness that it is converted to.
        self._targets: dict[object, set[tuple[int, bool]]] = defaultdict(set)
        for check in (value for value in graph.values() if value.op == "check"):
            # If GCC dropped the description, it proved that the value fits.
            if description := listing.address_of(check.args[0].detail):
                to_type = (ctypes.c_size_t * 4).from_address(description)[3]
                info = (ctypes.c_uint16 * 2).from_address(to_type)[1]
                self._targets[_origin(check.args[1])].add((1 << (info >> 1), bool(info & 1)))
        self._origins = {value: _origin(value.args[0]) for value in graph.values() if value.op == "to_signed"}

    def rule(self, builder: Builder, value: Value) -> Value | None:
        if value.op == "check":
            return TRUE
        if value.op != "to_signed":
            return None
        # x86 converts to a u32 by way of 64 bits. A GPU converts to narrower types by way of 32.
        is_wide = value.type == "u64"
        targets = {each for each in self._targets[self._origins[value]] if (each[0] == 64 or each == (32, False)) == is_wide}
        is_unsigned = {bits < 64 and not is_signed for bits, is_signed in targets}
        if len(is_unsigned) > 1:
            raise UnsupportedError("one float that is converted to a signed and to an unsigned type")
        if True not in is_unsigned:
            return None
        return builder.from_words([builder.emit("to_unsigned", "u32", *value.args)], value.type)


def _origin(value: Value) -> object:
    while value.op in ("zext", "bit_cast"):
        value = value.args[0]
    return value.detail if value.op == "constant" else value


def _copies(builder: Builder, value: Value) -> Value | None:
    if value.op not in ("copy_bytes", "fill_bytes"):
        return None
    target, source, size = value.args
    if size.op != "constant" or size.detail > _LONGEST_COPY:
        raise UnsupportedError("a long or variable memcpy or memset")
    whole = size.detail // 4 * 4
    pieces = [(at, Access(4)) for at in range(0, whole, 4)] + [(at, Access(1)) for at in range(whole, size.detail)]
    if value.op == "fill_bytes":
        parts = [builder.binary("mul", builder.extended(source, 8, False), 0x01010101)] * len(pieces)
    else:
        parts = [builder.emit("load", "u32", builder.binary("add", source, at), TRUE, detail=each) for at, each in pieces]
    for (at, access), part in zip(pieces, parts, strict=True):
        builder.emit("store", "u32", builder.binary("add", target, at), part, detail=access)
    return TRUE


def _known_load(builder: Builder, value: Value, listing: Listing, shape: tuple[int, ...]) -> Value | None:
    if value.op != "load":
        return None
    (base, offset), size = base_and_offset(value.args[0]), value.detail.size
    name = base.detail if base.op == "symbol" else ""
    if name.startswith(".LC") and (address := listing.address_of(name)) and 0 <= offset <= 64 - size:
        return constant(int.from_bytes(ctypes.string_at(address + offset, size), "little"), value.type)
    if name not in ("threadIdx", "blockIdx", "blockDim", "gridDim") or offset % 4 or not 0 <= offset <= 12 - size:
        return None

    def field(axis: int) -> Value:
        if name == "threadIdx":
            return constant(0) if shape[axis] == 1 else leaf("thread_index", "u32", axis)
        return constant(shape[axis]) if name == "blockDim" and shape[axis] else leaf("launch", "u32", (name, axis))

    return builder.from_words([field(offset // 4 + at) for at in range(BITS[value.type] // 32)], value.type)


def _votes(builder: Builder, value: Value) -> Value | None:
    if value.op != "match" or value.args[1].op not in LEAVES - {"thread_index", "frame"}:
        return None
    return builder.emit("ballot", "u32", builder.emit("eq", "u32", *value.args))
