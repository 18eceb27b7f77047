"""Guards a kernel's indexing. A small overrun is harmless on a GPU, and here it would corrupt the process's heap."""

from __future__ import annotations

import functools
import sys
from types import FrameType, SimpleNamespace
from typing import Any

from llvmlite import ir
from numba.core import cgutils
from numba.core.ir import SetItem, StaticSetItem
from numba.core.lowering import BaseLower
from numba.cuda import cudaimpl
from numba.cuda.target import CUDATargetContext
from numba.np import arrayobj

from devshim.core.logging import shown_name
from devshim.core.patcher import Patcher

# Given an array's start, an address outside the array and a site, this function returns the address to use.
LOCATE = "devshim.locate"
# This one is told of each access to an element: its address, whether it is a write, and the site.
ACCESS = "devshim.access"
# The program's file and line, by the number of each site. 0 stands for none.
sites = [""]
_I64 = ir.IntType(64)


def install(patcher: Patcher) -> None:
    original = arrayobj.basic_indexing

    @patcher.replace(arrayobj, "basic_indexing")
    def basic_indexing(context: Any, builder: Any, kind: Any, array: Any, *args: Any, **kwargs: Any) -> Any:
        pointer, shape, strides = original(context, builder, kind, array, *args, **kwargs)
        if isinstance(context, CUDATargetContext):
            pointer = _guarded(builder, kind, array, pointer, shape)
            if not shape:
                _report_access(builder, pointer)
        return pointer, shape, strides

    def for_atomic(context: Any, builder: Any, kind: Any, array: Any, *args: Any, **kwargs: Any) -> Any:
        return _guarded(builder, kind, array, cgutils.get_item_pointer(context, builder, kind, array, *args, **kwargs))

    patcher.set(cudaimpl, "cgutils", SimpleNamespace(**vars(cgutils) | {"get_item_pointer": for_atomic}))


def _guarded(builder: Any, kind: Any, array: Any, pointer: Any, view_shape: Any = ()) -> Any:
    """Only the address counts, since `a[i, j]` with too large a `j` reaches the next row on a GPU too."""
    start, address = builder.ptrtoint(array.data, _I64), builder.ptrtoint(pointer, _I64)
    shape, strides = (cgutils.unpack_tuple(builder, part, kind.ndim) for part in (array.shape, array.strides))
    lowest, span = start, _I64(0)
    for size, stride in zip(shape, strides, strict=True):
        reach = builder.mul(builder.sub(size, _I64(1)), stride)
        backwards = builder.select(builder.icmp_signed("<", reach, _I64(0)), reach, _I64(0))
        lowest = builder.add(lowest, backwards)
        span = builder.add(span, builder.sub(builder.sub(reach, backwards), backwards))
    is_outside = builder.or_(builder.icmp_unsigned(">", builder.sub(address, lowest), span), _is_empty(builder, shape))
    # An empty slice may start at the end.
    is_outside = builder.and_(is_outside, builder.not_(_is_empty(builder, view_shape)))
    chosen = cgutils.alloca_once_value(builder, pointer)
    with builder.if_then(is_outside, likely=False):
        locate = cgutils.get_or_insert_function(builder.module, ir.FunctionType(_I64, [_I64] * 3), LOCATE)
        builder.store(builder.inttoptr(builder.call(locate, [start, address, _I64(_site())]), pointer.type), chosen)
    return builder.load(chosen)


def _report_access(builder: Any, pointer: Any) -> None:
    is_write = cgutils.bool_t(isinstance(_lowering().get("inst"), SetItem | StaticSetItem))
    kind = ir.FunctionType(ir.VoidType(), [_I64, cgutils.bool_t, _I64])
    report = cgutils.get_or_insert_function(builder.module, kind, ACCESS)
    builder.call(report, [builder.ptrtoint(pointer, _I64), is_write, _I64(_site())])


def _is_empty(builder: Any, shape: Any) -> Any:
    return functools.reduce(builder.or_, (cgutils.is_null(builder, size) for size in shape), cgutils.false_bit)


def _site() -> int:
    location = getattr(_lowering().get("self"), "loc", None)
    sites.append(f"{shown_name(location.filename)}:{location.line}" if location else "")
    return len(sites) - 1


def _lowering() -> dict[str, Any]:
    """numba tells an operation's implementation nothing of its statement. The variables of its caller do."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == "lower_inst" and isinstance(frame.f_locals.get("self"), BaseLower):
            return dict(frame.f_locals)
        frame = frame.f_back
    return {}
