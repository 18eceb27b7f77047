"""One thread's code, in SSA form with block parameters.

A value's type is u32, u64, f32 or f64. Narrower integers are u32, whose upper bits mean nothing. A condition is a u32
of all ones or zero. An operation that is not listed here is arithmetic, named as in csrc/arithmetic.h.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

BITS = {"u32": 32, "u64": 64, "f32": 32, "f64": 64}

# These belong to no block. `launch` is a field of blockIdx, blockDim or gridDim, and `frame` the thread's stack.
LEAVES = {"constant", "symbol", "closure", "launch", "thread_index", "frame"}
# Loads take an address and a condition, and stores an address and a value. Their detail is an `Access`.
LOADS = {"load", "load_local"}
STORES = {"store", "store_local"}
# These look at the other threads that are at the same instruction.
AMONG_WARP = {"shuffle", "ballot", "match", "sync_warp"}
AMONG_BLOCK = {"count", "total"}
# These happen even if nothing uses their result. `call` is made for each thread, and `refused` stops the compilation.
EFFECTS = STORES | {"call", "copy_bytes", "fill_bytes", "barrier", "sync_warp", "fence", "check", "refused"}
IMPURE = EFFECTS | LOADS | AMONG_WARP | AMONG_BLOCK


class UnsupportedError(Exception):
    """Says what keeps the kernel on fibers."""


@dataclass(frozen=True)
class Access:
    size: int
    is_volatile: bool = False


@dataclass(eq=False, slots=True)
class Value:
    op: str
    type: str
    args: list[Value] = field(default_factory=list, repr=False)
    detail: Any = None


@dataclass(eq=False, slots=True)
class Edge:
    target: Block
    args: list[Value] = field(default_factory=list)


@dataclass(eq=False, slots=True, repr=False)
class Block:
    parameters: list[Value] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)
    # With two edges, the first is taken if the condition holds. With none, the thread ends.
    edges: list[Edge] = field(default_factory=list)
    condition: Value | None = None

    def users(self) -> list[Value | Edge]:
        return [*self.values, *self.edges]

    def operands(self) -> Iterator[Value]:
        for user in self.users():
            yield from user.args
        if self.condition:
            yield self.condition


@functools.cache
def leaf(op: str, type: str, detail: object = None) -> Value:
    """Equal leaves are one object."""
    return Value(op, type, [], detail)


def constant(bits: int, type: str = "u32") -> Value:
    return leaf("constant", type, bits % (1 << BITS[type]))


def signed(value: Value) -> int:
    """Of a constant."""
    half = 1 << BITS[value.type] - 1
    return int((value.detail ^ half) - half)


def base_and_offset(address: Value) -> tuple[Value, int]:
    if address.op == "add" and address.args[1].op == "constant":
        return address.args[0], signed(address.args[1])
    return address, 0


TRUE, FALSE = constant(-1), constant(0)
