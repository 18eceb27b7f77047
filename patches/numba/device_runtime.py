"""What a GPU gives a kernel, as LLVM IR: barriers, warp operations, printing, and atomics, which are plain updates."""

from __future__ import annotations

import ctypes
import itertools
import re
import struct
import sys
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from . import bounds, libdevice, registers
from .libdevice import I1, I32, I64, I128, Body
from .registers import Field
from .scheduler import WARP_SIZE, State

_call_sites = itertools.count()


def _print(form: bytes, values: int) -> int:
    """numba passes each value in 8 bytes."""
    addresses = itertools.count(values, 8)

    def show(found: re.Match[str]) -> str:
        if found[1] == "%":
            return "%"
        (value,) = struct.unpack({"lld": "q", "f": "d"}.get(found[1], "Q"), ctypes.string_at(next(addresses), 8))
        return ctypes.string_at(value).decode() if found[1] == "s" else f"{value:f}" if found[1] == "f" else str(value)

    sys.stdout.write(re.sub(r"%(ll[du]|[fs%])", show, form.decode()))
    return 0


_print_from_c = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)(_print)


class Runtime:
    """A module that defines what one kernel leaves undefined."""

    def __init__(self, has_shared_memory: bool) -> None:
        self.module = ir.Module("devshim.runtime")
        self.registers = registers.Registers(self.module, has_shared_memory)
        self._field, self._lane, self._wait = self.registers.field, self.registers.lane, self.registers.wait

    def function(self, name: str) -> Body | None:
        if name.startswith("__nv_"):
            return libdevice.function(name.removeprefix("__nv_"))
        if name.startswith("__numba_wrapper_"):
            return libdevice.half_function(name.removeprefix("__numba_wrapper_"))
        if found := re.match(r"(?:___numba_atomic_[^_]+_|llvm\.nvvm\.atomic\.load\.)([a-z]+)", name):
            return _atomic(found[1])
        short = name.removeprefix("llvm.nvvm.").removeprefix("read.ptx.sreg.")
        if short in registers.NAMES:
            return lambda b: self.registers.read(b, short)
        bodies: dict[str, Body] = {
            "warpsize": lambda b: I32(WARP_SIZE),
            "laneid": self._lane,
            **dict.fromkeys(("membar.cta", "membar.gl", "membar.sys"), lambda b: None),
            "barrier0": lambda b: self._wait(b, State.BLOCK),
            "barrier0.popc": lambda b, holds: self._count(b, holds)[0],
            "barrier0.or": lambda b, holds: b.zext(cgutils.is_not_null(b, self._count(b, holds)[0]), I32),
            "barrier0.and": lambda b, holds: b.zext(b.icmp_unsigned("==", *self._count(b, holds)), I32),
            "bar.warp.sync": lambda b, mask: self._wait(b, State.WARP, mask),
            "shfl.sync.i32": self._shuffle,
            "vote.sync": self._vote,
            **{f"match.any.sync.i{bits}": lambda b, *args: self._wait(b, State.MATCH, *args)[0] for bits in (32, 64)},
            **{f"match.all.sync.i{bits}": self._match_all for bits in (32, 64)},
            "cudaCGGetIntrinsicHandle": lambda b, scope: I64(0),
            "cudaCGSynchronize": lambda b, group, flags: self._wait(b, State.GRID)[0],
            "vprintf": lambda b, *args: libdevice.call_address(
                b, I64(ctypes.cast(_print_from_c, ctypes.c_void_p).value), I32, *args
            ),
            bounds.LOCATE: self._locate,
            bounds.ACCESS: self._access,
        }
        return bodies.get(short)

    def instruction(self, text: str) -> Body | None:
        if text.startswith("activemask"):
            # Lanes are active together if they are at the same place, which stands in for the mask.
            return lambda b: self._wait(b, State.ACTIVE, I32(next(_call_sites)))[1]
        if "%lanemask_lt" in text:
            return lambda b: b.sub(b.shl(I32(1), self._lane(b)), I32(1))
        if "%dynamic_smem_size" in text:
            return lambda b: b.trunc(b.load(self._field(b, Field.SHARED_SIZE)), I32)
        return libdevice.instruction(text)

    def _count(self, b: Any, holds: Any) -> tuple[Any, Any]:
        return self._wait(b, State.BLOCK, I32(0), cgutils.is_not_null(b, holds))

    def _shuffle(self, b: Any, mask: Any, mode: Any, value: Any, operand: Any, control: Any) -> Any:
        """As PTX defines `shfl.sync`. The modes are: by index, up, down and butterfly."""
        lane, operand = self._lane(b), b.and_(operand, I32(31))
        segment = b.and_(b.lshr(control, I32(8)), I32(31))
        first = b.and_(lane, segment)
        limit = b.or_(first, b.and_(b.and_(control, I32(31)), b.not_(segment)))
        indexed = b.or_(first, b.and_(operand, b.not_(segment)))
        source = _choose(b, mode, indexed, b.sub(lane, operand), b.add(lane, operand), b.xor(lane, operand))
        below = b.icmp_signed("<=", source, limit)
        is_inside = _choose(b, mode, below, b.icmp_signed(">=", source, limit), below)
        got, _ = self._wait(b, State.SHUFFLE, mask, value, b.select(is_inside, source, lane))
        return cgutils.make_anonymous_struct(b, [got, is_inside])

    def _vote(self, b: Any, mask: Any, mode: Any, holds: Any) -> Any:
        """The modes are: all, any, equal and ballot."""
        ballot, present = self._wait(b, State.BALLOT, mask, holds)
        every, some = b.icmp_unsigned("==", ballot, present), cgutils.is_not_null(b, ballot)
        return cgutils.make_anonymous_struct(
            b, [ballot, _choose(b, mode, every, some, b.or_(every, b.not_(some)), I1(0))]
        )

    def _match_all(self, b: Any, mask: Any, value: Any) -> Any:
        equal, present = self._wait(b, State.MATCH, mask, value)
        agree = b.icmp_unsigned("==", equal, present)
        return cgutils.make_anonymous_struct(b, [b.select(agree, present, I32(0)), agree])

    def _locate(self, b: Any, start: Any, address: Any, site: Any) -> Any:
        """An address beyond a view stands if it is within the same allocation. Any other leads to zeros."""
        b.function.attributes.add("noinline")
        with cgutils.for_range(b, b.load(self._field(b, Field.RANGES))) as ranges:
            holds_both = b.and_(*(self._lies_in(b, each, ranges.index) for each in (start, address)))
            with b.if_then(holds_both):
                b.ret(address)
        b.store(site, self._field(b, Field.OVERRUN))
        scratch = b.load(self._field(b, Field.SCRATCH))
        b.store(I128(0), b.inttoptr(scratch, I128.as_pointer()), align=1)
        return scratch

    def _access(self, b: Any, address: Any, is_write: Any, site: Any) -> None:
        if detector := self.registers.detector:
            with cgutils.for_range(b, b.load(self._field(b, Field.SHARED_RANGES))) as ranges:
                is_shared = self._lies_in(b, address, ranges.index)
                with b.if_then(is_shared), b.if_then(detector.races(b, address, is_write), likely=False):
                    b.store(site, self._field(b, Field.RACE))

    def _lies_in(self, b: Any, address: Any, number: Any) -> Any:
        """In the launch's range of that number."""
        at = b.add(b.mul(number, I64(2)), I64(Field.RANGES + 1))
        first, size = b.load(self._field(b, at)), b.load(self._field(b, b.add(at, I64(1))))
        return b.icmp_unsigned("<", b.sub(address, first), size)


def _choose(b: Any, number: Any, *choices: Any) -> Any:
    """The last choice serves for every higher number."""
    chosen = choices[-1]
    for at, choice in enumerate(choices[:-1]):
        chosen = b.select(b.icmp_unsigned("==", number, I32(at)), choice, chosen)
    return chosen


def _atomic(operation: str) -> Body | None:
    """Those that LLVM has no instruction for."""

    def replacing(ordered: bool, operator: str) -> Body:
        def update(b: Any, old: Any, new: Any) -> Any:
            compare = b.fcmp_ordered if ordered else b.fcmp_unordered
            return b.select(b.and_(compare(operator, new, old), b.fcmp_ordered("ord", new, new)), new, old)

        return update

    def decrement(b: Any, old: Any, most: Any) -> Any:
        wraps = b.or_(cgutils.is_null(b, old), b.icmp_unsigned(">", old, most))
        return b.select(wraps, most, b.sub(old, old.type(1)))

    updates: dict[str, Body] = {
        "add": lambda b, old, value: b.fadd(old, value),
        "sub": lambda b, old, value: b.fsub(old, value),
        "max": replacing(True, ">"),
        "min": replacing(True, "<"),
        "nanmax": replacing(False, ">"),
        "nanmin": replacing(False, "<"),
        "inc": lambda b, old, most: b.select(b.icmp_unsigned(">=", old, most), old.type(0), b.add(old, old.type(1))),
        "dec": decrement,
    }

    def body(b: Any, pointer: Any, value: Any) -> Any:
        old = b.load(pointer)
        b.store(updates[operation](b, old, value), pointer)
        return old

    return body if operation in updates else None
