"""A thread's place in the launch, and the compiled loops over threads. One runs at a time, so the place is global."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from . import coroutines, races
from .libdevice import I32, I64, Body
from .scheduler import WARP_SIZE, Column, State

# The places in the array of 64-bit numbers that describes a launch. After RANGES come that many pairs of a start and
# a size, one for each allocation that the kernel was given. The first SHARED_RANGES of them are shared memory.
Field = enum.IntEnum(
    "Field", "GX GY GZ BX BY BZ SHARED_SIZE SCRATCH OVERRUN RACE TABLE FRAMES FRAME_SIZE SHARED_RANGES RANGES", start=0
)
# If the kernel never waits, entry(arguments, launch, first, end) runs those blocks. Otherwise, entry(arguments,
# launch, block, is_new) runs one until it needs the scheduler, and returns how many of its threads are left.
ENTRY = "devshim.entry"
_THREAD, _BLOCK, _GRID_SIZE, _BLOCK_SIZE = (
    [f"{name}.{axis}" for axis in "xyz"] for name in ("tid", "ctaid", "nctaid", "ntid")
)
NAMES = *_THREAD, *_BLOCK, *_GRID_SIZE, *_BLOCK_SIZE
_NUMBERS, _VOID = I64.as_pointer(), ir.VoidType()


class Registers:
    def __init__(self, module: Any, has_shared_memory: bool) -> None:
        self._module = module
        self.detector = races.Detector(module) if has_shared_memory else None
        # Whether the kernel's threads wait for each other, and so must take turns.
        self.waits = False
        kinds = dict.fromkeys(NAMES, I32) | {"launch": _NUMBERS, "row": _NUMBERS}
        self._variables = {name: ir.GlobalVariable(module, kind, name) for name, kind in kinds.items()}
        for variable in self._variables.values():
            variable.linkage, variable.initializer = "internal", variable.value_type(None)

    def read(self, b: Any, name: str) -> Any:
        return b.load(self._variables[name])

    def field(self, b: Any, place: Any) -> Any:
        """The address of a number of the launch."""
        return b.gep(self.read(b, "launch"), [I64(int(place)) if isinstance(place, int) else place])

    def lane(self, b: Any) -> Any:
        return b.urem(self._thread_number(b), I32(WARP_SIZE))

    def wait(self, b: Any, state: State, *operands: Any) -> tuple[Any, Any]:
        """Lets other threads run. Returns the low and the high half of the reply."""
        self.waits = True
        for column, value in enumerate((I64(int(state)), *operands, *[I64(0)] * (3 - len(operands)))):
            b.store(b.zext(value, I64), self._cell(b, column))
        _call(b, coroutines.SUSPEND, _VOID)
        reply = b.load(self._cell(b, Column.REPLY))
        return b.trunc(reply, I32), b.trunc(b.lshr(reply, I64(32)), I32)

    def add_entry(self, kernel: Any) -> None:
        """Call last, once it is known whether the kernel waits."""
        declared = ir.Function(self._module, kernel.function_type, kernel.name)

        def bind(b: Any, arguments: Any) -> Callable[[], object]:
            addresses = (b.load(b.gep(arguments, [I64(at)])) for at in range(len(declared.args)))
            kinds = (argument.type.as_pointer() for argument in declared.args)
            values = [b.load(b.inttoptr(address, kind)) for address, kind in zip(addresses, kinds, strict=True)]
            return lambda: b.call(declared, values)

        def run_blocks(b: Any, arguments: Any, launch: Any, first: Any, end: Any) -> Any:
            self._enter(b, launch)
            call = bind(b, arguments)
            with cgutils.for_range(b, end, first) as blocks:
                self._set_block(b, blocks.index)
                with self._each_thread(b):
                    call()
            return I64(0)

        if self.waits:
            define(self._module, coroutines.THREAD, ir.FunctionType(_VOID, [_NUMBERS]), lambda b, x: bind(b, x)())
        kind = ir.FunctionType(I64, [_NUMBERS, _NUMBERS, I64, I64])
        define(self._module, ENTRY, kind, self._take_turns if self.waits else run_blocks)

    def _take_turns(self, b: Any, arguments: Any, launch: Any, block: Any, is_new: Any) -> Any:
        self._enter(b, launch)
        self._set_block(b, block)
        frames, size = b.load(self.field(b, Field.FRAMES)), b.load(self.field(b, Field.FRAME_SIZE))
        is_starting = cgutils.alloca_once_value(b, cgutils.is_not_null(b, is_new))
        # How many threads are left, how many of them are at the barrier, and for how many its predicate holds.
        counts = [cgutils.alloca_once(b, I64) for _ in range(3)]
        b.branch(again := b.append_basic_block())
        b.position_at_end(again)
        for count in counts:
            b.store(I64(0), count)
        with self._each_row(b) as number:
            with b.if_then(b.or_(b.load(is_starting), self._is_in(b, State.READY))):
                b.store(I64(int(State.DONE)), self._cell(b, Column.STATE))
                frame = b.inttoptr(b.add(frames, b.mul(number, size)), cgutils.voidptr_t)
                with b.if_else(b.load(is_starting)) as (starting, resuming):
                    with starting:
                        _call(b, coroutines.START, I64, arguments, frame)
                    with resuming:
                        _call(b, coroutines.RESUME, _VOID, frame)
            is_at_barrier = self._is_in(b, State.BLOCK)
            flags = b.not_(self._is_in(b, State.DONE)), is_at_barrier
            votes = b.select(is_at_barrier, b.load(self._cell(b, Column.VALUE)), I64(0))
            for count, added in zip(counts, (*(b.zext(flag, I64) for flag in flags), votes), strict=True):
                b.store(b.add(b.load(count), added), count)
        b.store(cgutils.false_bit, is_starting)
        left, arrived, votes = map(b.load, counts)
        with b.if_then(b.and_(cgutils.is_not_null(b, left), b.icmp_unsigned("==", left, arrived))):
            with self._each_row(b), b.if_then(self._is_in(b, State.BLOCK)):
                b.store(I64(int(State.READY)), self._cell(b, Column.STATE))
                b.store(b.or_(b.shl(left, I64(32)), votes), self._cell(b, Column.REPLY))
            b.branch(again)
        return left

    def _enter(self, b: Any, launch: Any) -> None:
        b.store(launch, self._variables["launch"])
        for field, name in enumerate((*_GRID_SIZE, *_BLOCK_SIZE)):
            b.store(b.trunc(b.load(self.field(b, field)), I32), self._variables[name])

    def _set_block(self, b: Any, number: Any) -> None:
        for name, size_name in zip(_BLOCK, _GRID_SIZE, strict=True):
            size = b.zext(self.read(b, size_name), I64)
            b.store(b.trunc(b.urem(number, size), I32), self._variables[name])
            number = b.udiv(number, size)

    @contextlib.contextmanager
    def _each_thread(self, b: Any) -> Iterator[None]:
        if self.detector:
            self.detector.begin_round(b)
        with cgutils.loop_nest(b, [self.read(b, name) for name in reversed(_BLOCK_SIZE)], I32) as indices:
            for index, name in zip(indices, reversed(_THREAD), strict=True):
                b.store(index, self._variables[name])
            if self.detector:
                self.detector.begin_turn(b)
            yield

    @contextlib.contextmanager
    def _each_row(self, b: Any) -> Iterator[Any]:
        table = b.inttoptr(b.load(self.field(b, Field.TABLE)), _NUMBERS)
        with self._each_thread(b):
            number = b.zext(self._thread_number(b), I64)
            b.store(b.gep(table, [b.mul(number, I64(len(Column)))]), self._variables["row"])
            yield number

    def _thread_number(self, b: Any) -> Any:
        x, y, z, width, height = (self.read(b, name) for name in (*_THREAD, *_BLOCK_SIZE[:2]))
        return b.add(x, b.mul(width, b.add(y, b.mul(height, z))))

    def _cell(self, b: Any, column: int) -> Any:
        return b.gep(self.read(b, "row"), [I64(int(column))])

    def _is_in(self, b: Any, state: State) -> Any:
        return b.icmp_unsigned("==", b.load(self._cell(b, Column.STATE)), I64(int(state)))


def define(module: Any, name: str, kind: Any, body: Body) -> None:
    function = ir.Function(module, kind, name)
    builder = ir.IRBuilder(function.append_basic_block())
    result = body(builder, *function.args)
    if kind.return_type == _VOID:
        builder.ret_void()
    else:
        builder.ret(result)


def _call(b: Any, name: str, result: Any, *args: Any) -> Any:
    return b.call(cgutils.get_or_insert_function(b.module, ir.FunctionType(result, [a.type for a in args]), name), args)
