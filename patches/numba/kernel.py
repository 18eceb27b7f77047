"""A compiled kernel, in place of the driver's function object, and its launch."""

from __future__ import annotations

import ctypes
import functools
import math
import operator
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy
from numba.cuda.cudadrv import driver

from devshim.core.logging import warn_once
from devshim.errors import DevshimError

from . import bounds, host_driver, retarget, scheduler
from .host_driver import MAX_BLOCK, MAX_GRID, MAX_SHARED, MAX_THREADS
from .registers import Field

_Entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
_ALIGNMENT = 64
# Python gets its turn, and so sees Ctrl-C, after this many threads.
_THREADS_AT_ONCE = 2**16
_dynamic_shared = numpy.zeros(MAX_SHARED // 16, numpy.complex128)
_one_at_a_time = threading.RLock()


class Kernel:
    def __init__(self, modules: Sequence[Any], name: str) -> None:
        self.name = name
        self._compiled = retarget.compile_kernel(modules, name, _dynamic_shared.ctypes.data)
        self._entry = _Entry(self._compiled.entry)
        # numba passes the handle to `launch`, and asks the module for the variables that hold a thread's exception.
        self.handle = self.module = self
        self.attrs = driver.FuncAttr(0, sum(size for _, size in self._compiled.shared), 0, 0, MAX_THREADS)

    def get_global_symbol(self, name: str) -> tuple[Any, int]:
        address, size = ctypes.c_size_t(self._compiled.engine.get_global_value_address(name)), 4
        return driver.MemoryPointer(None, address, size), size

    def launch(self, *configuration: Any, cooperative: bool = False) -> None:
        *numbers, _stream, arguments = configuration
        *sizes, shared_size = map(operator.index, numbers)
        blocks, threads = math.prod(sizes[:3]), math.prod(sizes[3:])
        if threads > MAX_THREADS or not all(0 < n <= most for n, most in zip(sizes, MAX_GRID + MAX_BLOCK, strict=True)):
            raise host_driver.failure("INVALID_VALUE", f"a GPU cannot launch {sizes[:3]} blocks of {sizes[3:]} threads")
        if not 0 <= shared_size <= MAX_SHARED:
            raise host_driver.failure("INVALID_VALUE", f"a block has {MAX_SHARED} bytes of shared memory at most")
        shared = [*self._compiled.shared, (_dynamic_shared.ctypes.data, shared_size)]
        pointers = {each.value for each in arguments if isinstance(each, ctypes.c_void_p) and each.value}
        ranges = [*shared, *filter(None, map(host_driver.allocation_at, pointers))]
        # A row that is out of range is read and written here, on either side of its start. Pages cost only if touched.
        scratch = _scratch(_largest_array(arguments).bit_length())
        values = *sizes, shared_size, scratch.ctypes.data + len(scratch) // 2, *[0] * 5, len(shared), len(ranges)
        launch = (ctypes.c_uint64 * (len(values) + 2 * len(ranges)))(*values, *(n for each in ranges for n in each))
        run = functools.partial(
            self._entry, (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments)), launch
        )
        with _one_at_a_time:
            if self._compiled.frame_size:
                self._take_turns(run, launch, blocks, threads, shared)
            else:
                step = max(1, _THREADS_AT_ONCE // threads)
                for first in range(0, blocks, step):
                    run(first, min(first + step, blocks))
        if site := launch[Field.RACE]:
            reason = "a thread of this kernel reads shared memory that another writes, with no barrier between them"
            raise DevshimError(f"{bounds.sites[site]}: {reason}; add cuda.syncthreads() or cuda.syncwarp()")
        if site := launch[Field.OVERRUN]:
            message = "this kernel indexes beyond an array, which a GPU does not check; such a write is skipped"
            warn_once(f"{message}, and such a read gives 0", f"overrun at {bounds.sites[site]}", bounds.sites[site])

    def _take_turns(self, run: Any, launch: Any, blocks: int, threads: int, shared: list[tuple[int, int]]) -> None:
        size = launch[Field.FRAME_SIZE] = -(-self._compiled.frame_size // _ALIGNMENT) * _ALIGNMENT
        spare: list[tuple[Any, Any]] = []

        def run_block(block: int) -> Iterator[bool]:
            """Yields when the block waits for the grid."""
            if not spare:
                frames = numpy.empty(threads * size + _ALIGNMENT, numpy.uint8)
                table = numpy.zeros((threads, len(scheduler.Column)), numpy.uint64)
                spare.append((table, frames[-frames.ctypes.data % _ALIGNMENT :]))
            table, frames = memory = spare.pop()
            addresses, is_new = (table.ctypes.data, frames.ctypes.data), True
            while True:
                launch[Field.TABLE], launch[Field.FRAMES] = addresses
                if not run(block, is_new):
                    break
                is_new = False
                if scheduler.release(table):
                    saved = [(address, ctypes.string_at(address, length)) for address, length in shared]
                    yield True
                    for address, content in saved:
                        ctypes.memmove(address, content, len(content))
            spare.append(memory)

        unfinished = [block for block in map(run_block, range(blocks)) if next(block, False)]
        while unfinished:
            unfinished = [block for block in unfinished if next(block, False)]


def _largest_array(arguments: Sequence[Any]) -> int:
    """In bytes, and no less than any shared or local array."""
    largest = 2**20
    for at in range(len(arguments) - 4):
        # numba passes an array as two null pointers, the number of items, their size, its address, shape and strides.
        if all(isinstance(arguments[at + offset], ctypes.c_void_p) for offset in (0, 1, 4)):
            largest = max(largest, arguments[at + 2].value * arguments[at + 3].value)
    return largest


@functools.lru_cache(maxsize=1)
def _scratch(bits: int) -> Any:
    return numpy.zeros(2 << bits, numpy.uint8)
