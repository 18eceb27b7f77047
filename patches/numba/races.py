"""Finds threads that share a cell of shared memory with no barrier between them.

A GPU runs a warp in step, so such a kernel may work there. Here each thread runs on to its next barrier alone.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from .libdevice import I32, I64

# A cell that loses its row to another is only forgotten.
_ROWS = 2**14


class Detector:
    """In a round, each thread has one turn. No barrier lies between two turns of the same round."""

    def __init__(self, module: Any) -> None:
        # A row has a cell's address, the turn that last wrote it, and the round's first turn that read it.
        kinds = {"turn": I64, "round": I64, "accesses": ir.ArrayType(ir.ArrayType(I64, 3), _ROWS)}
        variables = [ir.GlobalVariable(module, kind, f"devshim.{name}") for name, kind in kinds.items()]
        for variable in variables:
            variable.linkage, variable.initializer = "internal", variable.value_type(None)
        self._turn, self._round, self._rows = variables

    def begin_round(self, b: Any) -> None:
        b.store(b.load(self._turn), self._round)

    def begin_turn(self, b: Any) -> None:
        b.store(b.add(b.load(self._turn), I64(1)), self._turn)

    def races(self, b: Any, address: Any, is_write: Any) -> Any:
        """Records an access. Two writes are no race, since a GPU may keep either."""
        row = b.and_(b.lshr(address, I64(2)), I64(_ROWS - 1))
        cell, writer, reader = (b.gep(self._rows, [I64(0), row, I32(column)]) for column in range(3))
        turn, is_known = b.load(self._turn), b.icmp_unsigned("==", b.load(cell), address)

        def in_this_round(column: Any) -> Any:
            is_recent = b.and_(is_known, b.icmp_unsigned(">", b.load(column), b.load(self._round)))
            return b.select(is_recent, b.load(column), I64(0))

        wrote, read = in_this_round(writer), in_this_round(reader)
        # A thread that reads back its own write depends on no other.
        is_not_first = b.or_(b.icmp_unsigned("!=", read, I64(0)), b.icmp_unsigned("==", wrote, turn))
        b.store(address, cell)
        b.store(b.select(is_write, turn, wrote), writer)
        b.store(b.select(b.or_(is_write, is_not_first), read, turn), reader)
        other = b.select(is_write, read, wrote)
        return b.and_(b.icmp_unsigned("!=", other, I64(0)), b.icmp_unsigned("!=", other, turn))
