"""Float16 arithmetic in one operator, by csrc/arithmetic.hlsl. By way of float32 it would take four, or twelve."""

from __future__ import annotations

import ctypes
import functools

import torch
from torch import Tensor

from .. import raw
from ..storages import share_memory
from ..tensor_subclasses import span
from . import launch, rounding

_OPERATIONS = {"ADD": 0, "MUL": 1, "DIV": 2}
_DIMENSIONS = 4
# A shape, and its strides.
_Geometry = tuple[tuple[int, ...], tuple[int, ...]]


def compute(name: str, left: Tensor, right: Tensor | float, alpha: float, out: Tensor | None) -> Tensor | None:
    """`torch.add`, `sub`, `mul` or `div` of DirectML's own tensors, or None if the shader cannot do it.

    The result is `out` if the shader could write there.
    """
    operands = (left, right) if isinstance(right, Tensor) else (left, left)
    if any(each.dtype is not torch.float16 or span(each) >= 2**30 for each in operands):
        return None
    shape = torch._C._infer_size(operands[0].shape, operands[1].shape)
    # DirectML binds a buffer of its own for a carrier whose output is an input too.
    if out is None or out.shape != shape or not _is_dense(out) or any(share_memory(each, out) for each in operands):
        out = raw.empty(shape, torch.float16)
    walk = _walk((shape, out.stride()), *((each.shape, each.stride()) for each in operands))
    if walk is None or (count := out.numel()) >= 2**30:
        return None
    number = float(alpha) * (1 if isinstance(right, Tensor) else right) * (-1 if name == "sub" else 1)
    operation, groups = _OPERATIONS["ADD" if name == "sub" else name.upper()], rounding.groups_for(count)
    bits = ctypes.c_uint32.from_buffer(ctypes.c_float(number)).value
    constants = (*walk, count, groups, operation, isinstance(right, Tensor), bits)
    launch.load("arithmetic", THREADS=rounding.THREADS, **_OPERATIONS)((groups, 1), out, operands, constants)
    return out


def _is_dense(tensor: Tensor) -> bool:
    """Contiguous, but for the order of its dimensions."""
    step = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != step:
            return False
        step *= size
    return True


@functools.lru_cache(maxsize=1024)
def _walk(out: _Geometry, *operands: _Geometry) -> tuple[int, ...] | None:
    """The shader's strides and sizes, for the elements in the order of the result's memory."""
    shape, order = out
    sizes: list[int] = []
    steps: list[list[int]] = []
    for dim in sorted((dim for dim in range(-len(shape), 0) if shape[dim] > 1), key=order.__getitem__):
        step = [strides[dim] if len(own) >= -dim and own[dim] > 1 else 0 for own, strides in operands]
        if sizes and step == [inner * sizes[-1] for inner in steps[-1]]:
            sizes[-1] *= shape[dim]
        else:
            sizes.append(shape[dim])
            steps.append(step)
    if (unused := _DIMENSIONS - len(sizes)) < 0:
        return None
    left, right = zip(*steps, *[[0, 0]] * unused, strict=True)
    return (*left, *right, *(sizes + [1] * unused)[:-1])
