"""Launches a compiled kernel on torch's threads. csrc/runtime.h declares the structure that is packed here."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import struct
from typing import Any

import torch

from devshim.custom_kernels.triton import faults
from devshim.custom_kernels.triton.arguments import Arguments, Grid, Order
from devshim.custom_kernels.triton.c import build, generator
from devshim.custom_kernels.triton.faults import Fault
from devshim.custom_kernels.triton.ir import FLOATS, Module
from devshim.runtime import threads

# With fewer elements than this in the whole grid, waking the other threads takes longer than the work.
_LEAST_PARALLEL_WORK = 1 << 14
# Each thread takes about this many turns, which evens out programs of different lengths.
_TURNS = 32


class CompiledEngine:
    def __init__(self, module: Module, fuses_multiply_add: bool = True) -> None:
        source, self._sites = generator.generate(module)
        self._name, self._may_wait = module.name, module.may_wait()
        self._work = _LEAST_PARALLEL_WORK if module.has("scf.for", "scf.while", "tt.dot") else module.largest_tile()
        self._format = "10q" + "".join("d" if each.type in FLOATS else "q" for each in module.parameters)
        self._launch = build.load(source, fuses_multiply_add).devshim_launch
        self._launch.argtypes, self._launch.restype = [ctypes.c_char_p, ctypes.c_void_p], ctypes.c_uint64

    def __call__(self, grid: Grid, arguments: Arguments, order: Order = Order.ANY) -> None:
        programs, (values, spans) = math.prod(grid), arguments
        team, parallel = torch.get_num_threads(), _torchs_threads()
        if self._may_wait and team < programs <= (os.cpu_count() or 1):
            # A program is told of one multiprocessor for each of the CPU's threads, and may count on all running.
            team, parallel = programs, threads.python_parallel
        elif order is not Order.ANY or programs == 1 or programs * self._work < _LEAST_PARALLEL_WORK:
            team = 1
        at_a_time = 1 if self._may_wait else max(1, programs // (team * _TURNS))
        schedule = *grid, team, at_a_time, order is Order.FALLING
        head = *schedule, len(values), len(spans) // 2, faults.READ_SLACK, faults.WRITE_SLACK
        if status := self._launch(struct.pack(f"{self._format}{len(spans)}q", *head, *values, *spans), parallel):
            self._report(status & 0xFF, (status & 0xFFFFFFFF) >> 8, status >> 32)

    def _report(self, fault: int, site: int, stray_site: int) -> None:
        if fault == Fault.NO_MEMORY:
            raise MemoryError(f"no memory is left for the tiles of the Triton kernel {self._name}")
        if fault:
            raise faults.error(Fault(fault), self._name, self._sites[site])
        faults.warn_of_stray_access(self._name, self._sites[stray_site - 1])


@functools.cache
def _torchs_threads() -> Any:
    return threads.exported_by_torch("GOMP_parallel") or threads.python_parallel
