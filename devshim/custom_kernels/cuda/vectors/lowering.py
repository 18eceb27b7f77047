"""Replaces what a kernel does through memory and symbols with what it means for a block of threads."""

from __future__ import annotations

import ctypes

from .builder import Builder
from .conversions import restore_unsigned_conversions
from .graph import Graph
from .ir import BITS, LEAVES, TRUE, Access, Block, UnsupportedError, Value, base_and_offset, constant, leaf
from .listing import Listing
from .simplify import rewrite, simplify

_LONGEST_COPY = 4096
_BUILT_IN = ("threadIdx", "blockIdx", "blockDim", "gridDim")


def lower(entry: Block, listing: Listing, shape: tuple[int, ...]) -> None:
    """`shape` is the block's, with 0 for a size that only the launch knows."""
    rewrite(entry)
    restore_unsigned_conversions(entry, listing)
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
        if name in _BUILT_IN:
            raise UnsupportedError(f"the address of {name}")
        if name in listing.symbols and not listing.symbols[name] and not listing.address_of(name):
            raise UnsupportedError(f"the symbol {name}, which GCC dropped")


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
        parts = [
            builder.emit("load", "u32", builder.binary("add", source, at), TRUE, detail=each) for at, each in pieces
        ]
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
    if name not in _BUILT_IN or offset % 4 or not 0 <= offset <= 12 - size:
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
