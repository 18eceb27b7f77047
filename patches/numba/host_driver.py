"""The functions of CUDA's driver that numba calls, on the host's memory. numba's arrays and streams stay its own."""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy
import psutil
from numba.core import config
from numba.cuda.cudadrv import driver, enums

from devshim.core.logging import located
from devshim.core.patcher import Patcher
from devshim.errors import NeedsCudaError
from devshim.hardware import processor
from devshim.hardware.visibility import hiding_variable
from devshim.runtime.cuda import sensors

MAX_THREADS, MAX_BLOCK, MAX_GRID, MAX_SHARED = 1024, (1024, 1024, 64), (2**31 - 1, 65535, 65535), 48 * 1024
_RESIDENT_THREADS, _ALIGNMENT, _CONTEXT = 2048, 256, 1
# The limits are those of the capability. Any other attribute is 0.
_ATTRIBUTES = {
    "COMPUTE_CAPABILITY_MAJOR": sensors.CAPABILITY[0],
    "COMPUTE_CAPABILITY_MINOR": sensors.CAPABILITY[1],
    "MULTIPROCESSOR_COUNT": os.cpu_count() or 1,
    "MAX_THREADS_PER_BLOCK": MAX_THREADS,
    "MAX_THREADS_PER_MULTI_PROCESSOR": _RESIDENT_THREADS,
    "MAX_SHARED_MEMORY_PER_BLOCK": MAX_SHARED,
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": MAX_SHARED,
    "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": MAX_SHARED,
    "WARP_SIZE": 32,
    **{f"MAX_BLOCK_DIM_{axis}": most for axis, most in zip("XYZ", MAX_BLOCK, strict=True)},
    **{f"MAX_GRID_DIM_{axis}": most for axis, most in zip("XYZ", MAX_GRID, strict=True)},
    **dict.fromkeys(("TOTAL_CONSTANT_MEMORY", "MAX_REGISTERS_PER_BLOCK", "MAX_REGISTERS_PER_MULTIPROCESSOR"), 2**16),
    **dict.fromkeys("CAN_MAP_HOST_MEMORY UNIFIED_ADDRESSING MANAGED_MEMORY COOPERATIVE_LAUNCH INTEGRATED".split(), 1),
}
# All work is done by the time that its call returns, and all memory is the host's already.
_NOTHING_TO_DO = """
    CtxSynchronize StreamSynchronize StreamWaitEvent StreamDestroy EventSynchronize EventQuery MemHostRegister
    MemHostUnregister DevicePrimaryCtxRelease DevicePrimaryCtxReset ProfilerStart ProfilerStop
"""
_allocations: dict[int, Any] = {}
_event_times: dict[int, float] = {}
# The lowest numbers are those of the default streams.
_handles = itertools.count(16)


class _Contexts(threading.local):
    depth = 0


_contexts = _Contexts()


def install(patcher: Patcher) -> None:
    def find(name: str) -> Callable[..., int]:
        function = _FUNCTIONS.get(name.removeprefix("cu").removesuffix("Async"), functools.partial(_refuse, name))

        def call(*args: Any) -> int:
            function(*args)
            return int(enums.CUDA_SUCCESS)

        return call

    if not config.DISABLE_CUDA:
        # numba has looked for NVIDIA's library by now, and has noted that there is none.
        fresh = {"_find_api": find, "_initialize_extras": lambda: None}
        for name, value in (fresh | {"is_initialized": False, "initialization_error": None}).items():
            patcher.set(driver.driver, name, value)


def version() -> tuple[int, int]:
    major, minor = map(int, sensors.CUDA_VERSION.split("."))
    return major, minor


def allocation_at(address: int) -> tuple[int, int] | None:
    """The start and the size of the allocation that an address lies in."""
    if (memory := _allocations.get(address)) is not None:
        return address, len(memory)
    sizes = ((start, len(memory)) for start, memory in list(_allocations.items()))
    return next(((start, size) for start, size in sizes if start <= address < start + size), None)


def failure(error: str, reason: str) -> Exception:
    code = f"CUDA_ERROR_{error}"
    return driver.CudaAPIError(getattr(enums, code), f"{code}: {reason}")  # type: ignore[no-any-return]


def _refuse(name: str, *args: Any) -> None:
    raise NeedsCudaError(located(f"numba called {name}, which needs NVIDIA's driver; do without that part"))


def _number(argument: Any) -> int:
    return int(getattr(argument, "value", argument) or 0)


def _store(out: Any, value: float | bytes) -> None:
    """`byref` keeps what it refers to in its one attribute."""
    getattr(out, "_obj", out).value = value


def _start(flags: int) -> None:
    if setting := hiding_variable():
        raise failure("NO_DEVICE", f"{setting} hides every GPU")


def _push(context: Any) -> None:
    _contexts.depth += 1


def _pop(out: Any) -> None:
    _contexts.depth -= 1
    _store(out, _CONTEXT)


def _attribute(out: Any, code: int, device: int) -> None:
    _store(out, next((value for name, value in _ATTRIBUTES.items() if driver.DEVICE_ATTRIBUTES.get(name) == code), 0))


def _allocate(out: Any, size: int, flags: int = 0) -> None:
    try:
        # Programs get away with counting on zeros, which a GPU's fresh memory holds too.
        memory = numpy.zeros(_number(size) + _ALIGNMENT, numpy.uint8)
    except MemoryError:
        raise failure("OUT_OF_MEMORY", f"{size} bytes do not fit in the host's memory") from None
    memory = memory[-memory.ctypes.data % _ALIGNMENT :][: _number(size)]
    _allocations[memory.ctypes.data] = memory
    _store(out, memory.ctypes.data)


def _range(start: Any, size: Any, address: Any) -> None:
    if (found := allocation_at(_number(address))) is None:
        raise failure("NOT_FOUND", "numba did not allocate this memory")
    _store(start, found[0])
    _store(size, found[1])


def _copy(target: Any, source: Any, size: int, stream: Any = None) -> None:
    ctypes.memmove(_number(target), _number(source), size)


def _memory(free: Any, total: Any) -> None:
    memory = psutil.virtual_memory()
    _store(free, memory.available)
    _store(total, memory.total)


def _elapsed(out: Any, start: Any, end: Any) -> None:
    if _number(start) not in _event_times or _number(end) not in _event_times:
        raise failure("INVALID_HANDLE", "an event has not been recorded")
    _store(out, 1000 * (_event_times[_number(end)] - _event_times[_number(start)]))


def _block_size(grid: Any, block: Any, kernel: Any, shared_for: Any, shared: int, limit: int, flags: int = 0) -> None:
    _store(grid, _ATTRIBUTES["MULTIPROCESSOR_COUNT"])
    _store(block, min(limit or MAX_THREADS, MAX_THREADS))


def _resident_blocks(out: Any, kernel: Any, threads: int, shared: int, flags: int = 0) -> None:
    _store(out, min(32, _RESIDENT_THREADS // threads))


_FUNCTIONS: dict[str, Callable[..., object]] = {
    **dict.fromkeys(_NOTHING_TO_DO.split(), lambda *args: None),
    "Init": _start,
    "DriverGetVersion": lambda out: _store(out, version()[0] * 1000 + version()[1] * 10),
    "DeviceGetCount": lambda out: _store(out, 1),
    **dict.fromkeys(("DeviceGet", "CtxGetDevice"), lambda out, *index: _store(out, 0)),
    "DeviceGetName": lambda out, size, device: _store(out, f"{processor.name()} (CPU)".encode()[: size - 1]),
    "DeviceGetUuid": lambda out, device: ctypes.memset(out, 0, 16),
    "DeviceGetAttribute": _attribute,
    "CtxPushCurrent": _push,
    "CtxPopCurrent": _pop,
    "CtxGetCurrent": lambda out: _store(out, _CONTEXT if _contexts.depth else 0),
    "DevicePrimaryCtxRetain": lambda out, device: _store(out, _CONTEXT),
    **dict.fromkeys(("MemAlloc", "MemAllocManaged", "MemHostAlloc"), _allocate),
    **dict.fromkeys(("MemFree", "MemFreeHost"), lambda address: _allocations.pop(_number(address), None)),
    **dict.fromkeys(("MemcpyHtoD", "MemcpyDtoH", "MemcpyDtoD"), _copy),
    "MemsetD8": lambda target, value, size, stream=None: ctypes.memset(_number(target), value, size),
    "MemHostGetDevicePointer": lambda out, address, flags: _store(out, _number(address)),
    "PointerGetAttribute": lambda out, attribute, address: _store(out, _number(address)),
    "MemGetAddressRange": _range,
    "MemGetInfo": _memory,
    **dict.fromkeys(("StreamCreate", "EventCreate"), lambda out, flags: _store(out, next(_handles))),
    "StreamAddCallback": lambda stream, callback, data, flags: callback(stream, enums.CUDA_SUCCESS, data),
    "EventRecord": lambda event, stream: _event_times.update({_number(event): time.perf_counter()}),
    "EventDestroy": lambda event: _event_times.pop(_number(event), None),
    "EventElapsedTime": _elapsed,
    **{f"OccupancyMaxPotentialBlockSize{form}": _block_size for form in ("", "WithFlags")},
    **{f"OccupancyMaxActiveBlocksPerMultiprocessor{form}": _resident_blocks for form in ("", "WithFlags")},
}
