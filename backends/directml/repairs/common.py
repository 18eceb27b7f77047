"""Faults that nearly all of DirectML's kernels share."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from devshim.runtime.fallback.calls import Call, map_tensors, tensors_in
from devshim.runtime.fallback.host import on_host
from devshim.runtime.fallback.repairs import Repair
from devshim.runtime.signatures import Signature

from .. import device, transfer
from ..allocation import stored_dtype
from ..device import FLOATS, INTEGERS
from ..storages import share_memory
from ..tensor_subclasses import WrapperTensor
from . import many_dimensions
from .float16_arithmetic import ARITHMETIC, HOST_SCALAR
from .widening import has_float16, in_float32

LARGEST_EXACT_INTEGER = 2**24
_COMPARISONS = frozenset("eq ne lt le gt ge isnan isinf".split())
_LOGICAL = frozenset("logical_and logical_or logical_xor logical_not".split())
_NOT_OPERANDS = frozenset({"condition", "mask", "alpha", "value"})
_POSITIONS = frozenset({"index", "indices", "mask", "condition", "target"})
# Their own rows see to it.
_TAKE_MANY_DIMENSIONS = (
    "index _index_put_impl index_select constant_pad_nd native_layer_norm native_layer_norm_backward".split()
)
_TAKE_EMPTY_TENSORS = ("cat", "native_batch_norm_backward")
_INEXACT = "its integer kernel is missing or inexact"
_POINTWISE = frozenset("floor_divide rsub".split())

_MOVING = """
    cat where fill equal index index_select gather embedding masked_fill flip repeat tril triu
    constant_pad_nd _index_put_impl scatter masked_select nonzero random randperm bernoulli
"""
_COMPARING = "eq ne lt le gt ge logical_and logical_or logical_xor logical_not all any isnan isinf"
_BITWISE = "bitwise_and bitwise_or bitwise_xor bitwise_not"
_ARITHMETIC = "add sub rsub mul neg abs sign maximum minimum sum cumsum max min amax argmax argmin arange"
# The kernels that are exact for a type of integer. The rest go through float32 or 32 bits, or refuse.
_EXACT = {
    dtype: frozenset(f"{_MOVING} {_COMPARING} {_BITWISE} {_ARITHMETIC if dtype.itemsize >= 4 else ''}".split())
    for dtype in INTEGERS
}
_READ_STRIDES = frozenset(
    f"""
    {_COMPARING} {_BITWISE} add sub mul div neg where fill sum mean cat mm addmm bmm
    index _index_put_impl constant_pad_nd
    """.split()
)
# In float16 these lose nothing, or have rows of their own for it.
_SOUND_IN_FLOAT16 = frozenset(
    f"""
    {_MOVING} {_COMPARING} arange add sub mul div neg abs relu maximum minimum max min amax argmax argmin sort topk
    mm bmm addmm baddbmm convolution_overrideable convolution_backward_overrideable uniform normal exponential
    threshold_backward max_pool2d_with_indices upsample_nearest2d
    """.split()
)


def first(signature: Signature, family: str) -> list[Repair]:
    """The rows that come before an operator's own, which can then count on tensors that DirectML can take."""
    rows = [_WRITES_TO_HOST, *([HOST_SCALAR] if family in ARITHMETIC else []), _HOST_INPUT]
    if "dtype" in signature.positional + signature.keywords:
        rows += [_BFLOAT16, _LACKING_DTYPE]
    if family not in _TAKE_EMPTY_TENSORS:
        rows.append(_EMPTY)
    if signature.outs:
        rows.append(_POINTWISE_OUT if is_pointwise(signature) else _UNSIZED_OUT)
    if family not in _TAKE_MANY_DIMENSIONS:
        rows.append(many_dimensions.repair_for(family, is_pointwise(signature)))
    if is_pointwise(signature):
        rows.append(_MIXED_TYPES)
    if family not in _READ_STRIDES:
        rows.append(_STRIDED)
    if signature.results:
        rows += [_INT64_VIEW, WRITES_TO_OPERAND]
    return rows


def last(signature: Signature, family: str) -> list[Repair]:
    inexact = {dtype for dtype in INTEGERS if family not in _EXACT[dtype]}
    rows = [Repair("", _INEXACT, lambda c: not inexact.isdisjoint(_value_types(c)))]
    if signature.scalars:
        rows.append(_LARGE_SCALAR)
    return rows if family in _SOUND_IN_FLOAT16 else [*rows, _FLOAT16]


@functools.cache
def is_pointwise(signature: Signature) -> bool:
    name = signature.name.removesuffix("_")
    return name in _POINTWISE or (torch.Tag.pointwise in signature.operator.tags and name != "masked_fill")


def _value_types(call: Call) -> list[torch.dtype]:
    """The types of what is computed on, as against indices and masks."""
    values = [call.arguments[name] for name in call.signature.inputs if name not in _POSITIONS]
    return [value.dtype for value in values if isinstance(value, Tensor)] or [out.dtype for out in call.outputs[:1]]


def _upload_inputs(call: Call) -> Any:
    def upload(tensor: Tensor) -> Tensor:
        if not tensor.is_cpu:
            return tensor
        # Beside a tensor with dimensions, a number's own precision does not count.
        narrows = tensor.dtype is torch.float64 and tensor.dim() == 0
        return transfer.upload(tensor.float() if narrows else tensor)

    return call.again(**{name: map_tensors(upload, call.arguments[name]) for name in call.signature.inputs})


def _broadcast_shape(call: Call) -> torch.Size:
    return functools.reduce(torch._C._infer_size, [tensor.shape for tensor in call.inputs])


def _resize_pointwise_out(call: Call) -> Any:
    call.outputs[0].resize_(_broadcast_shape(call))
    return call.again()


def size_outs(call: Call) -> bool:
    """Give each `out=` the shape of its result, unless that depends on the values."""
    on_meta = {
        name: map_tensors(lambda tensor: torch.empty_like(tensor, device="meta"), call.arguments[name])
        for name in call.signature.inputs
    }
    on_meta |= {name: call.arguments[name].new_empty(0, device="meta") for name in call.signature.outs}
    try:
        call.again(**on_meta)
    except NotImplementedError:
        return False
    for name in call.signature.outs:
        if call.arguments[name].shape != on_meta[name].shape:
            call.arguments[name].resize_(on_meta[name].shape)
    return True


def _resize_outs(call: Call) -> Any:
    if not size_outs(call):
        return on_host(call, "the size of out= depends on the values")
    return call.again() if call.outputs[0].numel() else call.outputs[0]


def _operands(call: Call) -> dict[str, Any]:
    names = call.signature.inputs + call.signature.scalars
    return {name: value for name in names if name not in _NOT_OPERANDS and (value := call.arguments[name]) is not None}


def _pointwise_types(call: Call) -> tuple[torch.dtype, torch.dtype]:
    """The type to compute in, and the type of the result."""
    name = call.signature.name.removesuffix("_")
    if name in _LOGICAL:
        return torch.bool, torch.bool
    head, *rest = _operands(call).values()
    dtype = functools.reduce(torch.promote_types, [torch.result_type(head, other) for other in rest or [head]])
    if name in ("eq", "ne") and call.self.dtype is torch.bool and type(call.other) is int and call.other in (0, 1):
        dtype = torch.bool  # `mask == 0` need not go by way of int64.
    if name in _COMPARISONS:
        return dtype, torch.bool
    if dtype in INTEGERS and call.outputs and call.outputs[0].dtype in FLOATS:
        dtype = call.outputs[0].dtype  # As in `sin` or `/` of integers.
    dtype = stored_dtype(dtype)
    return dtype, dtype


def _has_mixed_types(call: Call) -> bool:
    # DirectML would take `torch.div(2, x)` for `x / 2`.
    if call.signature.takes_numbers and (isinstance(call.get("other"), bool) or isinstance(call.self, int | float)):
        return True
    if call.signature.takes_numbers and all(tensor.dtype is torch.float32 for tensor in call.inputs + call.outputs):
        return False
    dtype, result = _pointwise_types(call)
    for name, value in _operands(call).items():
        if value.dtype is not dtype if isinstance(value, Tensor) else _needs_tensor(call, name, dtype):
            return True
    return any(out.dtype is not result for out in call.outputs)


def _needs_tensor(call: Call, name: str, dtype: torch.dtype) -> bool:
    """Beside a Python number, DirectML computes on integers in 32 bits. Beside `True`, it may compute on bools."""
    serves = dtype in FLOATS and name != "self" and call.signature.takes_numbers
    return name in call.signature.inputs and (not serves or isinstance(call.arguments[name], bool))


def _promote(call: Call) -> Any:
    dtype, result = _pointwise_types(call)
    changes = {}
    for name, value in _operands(call).items():
        if isinstance(value, Tensor):
            changes[name] = value.to(dtype)
        elif _needs_tensor(call, name, dtype):
            changes[name] = transfer.upload(torch.tensor(value, device=device.CPU, dtype=_widest(value)).to(dtype))
    for name in call.signature.outs:
        if call.arguments[name].dtype is not result:
            changes[name] = torch.empty_like(call.arguments[name], dtype=result)
    return call.again(**changes)


def _widest(number: Any) -> torch.dtype | None:
    return torch.float64 if isinstance(number, float) else None


@functools.cache
def _copyable(signature: Signature) -> list[str]:
    """All but running statistics, whose update would be lost in a copy."""
    return [name for name in signature.tensors if name in signature.results or name not in signature.written]


def _made_contiguous(call: Call) -> Any:
    names = _copyable(call.signature)
    return call.again(**{name: map_tensors(Tensor.contiguous, call.arguments[name]) for name in names})


def _through_a_copy(call: Call) -> Any:
    copy = torch.empty_like if call.signature.outs else torch.clone
    return call.again(**{name: copy(call.arguments[name]) for name in call.signature.results})


def _overwritten(call: Call) -> list[Tensor]:
    """The operands that the result goes into, besides the first, which DirectML expects of an in-place operator."""
    operands = [tensor for tensor in call.inputs[1:] if not isinstance(tensor, WrapperTensor) and tensor.numel()]
    return [tensor for tensor in operands if any(share_memory(tensor, out) for out in call.outputs)]


def _with_copied_operands(call: Call) -> Any:
    copies = {id(tensor): tensor.clone() for tensor in _overwritten(call)}
    names = [name for name in call.signature.inputs if name not in call.signature.written]
    return call.again(**{name: map_tensors(lambda t: copies.get(id(t), t), call.arguments[name]) for name in names})


def _numbers(call: Call) -> list[Any]:
    values = [call.arguments[name] for name in call.signature.inputs + call.signature.scalars]
    return [value for value in values if isinstance(value, int | float)]


_WRITES_TO_HOST = Repair("", "it writes to a tensor on the CPU", lambda c: any(out.is_cpu for out in c.outputs))
_HOST_INPUT = Repair(
    "", "a CPU scalar or index is refused", lambda c: any(tensor.is_cpu for tensor in c.inputs), _upload_inputs
)
_BFLOAT16 = Repair(
    "", "bfloat16 aborts", lambda c: c.dtype is torch.bfloat16, lambda c: c.again(dtype=stored_dtype(c.dtype))
)
_LACKING_DTYPE = Repair("", "DirectML lacks the dtype", lambda c: c.dtype is not None and c.dtype not in device.DTYPES)
_EMPTY = Repair("", "empty tensors raise or crash", lambda c: not all(tensor.numel() for tensor in c.inputs))
_POINTWISE_OUT = Repair(
    "", "out= is not resized", lambda c: c.outputs[0].shape != _broadcast_shape(c), _resize_pointwise_out
)
_UNSIZED_OUT = Repair("", "out= is not resized", lambda c: not c.outputs[0].numel(), _resize_outs)
_MIXED_TYPES = Repair("", "types are not promoted: float * bool is bool", _has_mixed_types, _promote)
_STRIDED = Repair(
    "",
    "many kernels take every tensor for contiguous",
    lambda c: not all(t.is_contiguous() for t in tensors_in([c.arguments[name] for name in _copyable(c.signature)])),
    _made_contiguous,
)
_INT64_VIEW = Repair(
    "",
    "writing to an int64 view cuts it to 32 bits",
    lambda c: any(out.dtype is torch.int64 and not out.is_contiguous() for out in c.outputs),
    _through_a_copy,  # Wine?
)
WRITES_TO_OPERAND = Repair("", "x -= x doubles x", _overwritten, _with_copied_operands, is_volatile=True)
_LARGE_SCALAR = Repair(
    "",
    "a large integer is rounded to float32",
    lambda c: any(abs(n) > LARGEST_EXACT_INTEGER for n in _numbers(c)) and not INTEGERS.isdisjoint(_value_types(c)),
)
_FLOAT16 = Repair("", "float16 is summed in float16", has_float16, in_float32)
