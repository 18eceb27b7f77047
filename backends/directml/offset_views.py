"""Operators on views that start part of the way into their storage."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from devshim.runtime.fallback.calls import Call, map_tensors, tensors_in
from devshim.runtime.signatures import signature

from . import allocation, constant_folding, known_values, transfer
from .device import MAX_STORED_DIMENSIONS, aten
from .tensor_subclasses import OffsetView, dml_tensor, dml_view, set_data, storage_up_to

# A view operator is run on a meta tensor, to learn the shape and the offset that it gives.
_ANY_LENGTH = 2**48


def view_of(root: Tensor, size: Sequence[int], stride: Sequence[int], offset: int) -> Tensor:
    if 0 in size:
        return root.new_empty(size)  # DirectML's own would kill the process.
    if len(size) > MAX_STORED_DIMENSIONS:
        storage = storage_up_to(OffsetView(root, size, stride, offset))
        return allocation.reinterpret(storage, lambda host: host.as_strided(size, stride, offset))
    if offset:
        return OffsetView(root, size, stride, offset)
    return dml_view(root, size, stride)


@OffsetView.dispatches
def _dispatch(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Every operator that is given an OffsetView."""
    if operator is aten.copy_.default:
        return transfer.copy_(*args)
    if operator in allocation.REINTERPRETING:
        return allocation.REINTERPRETING[operator](*args)
    # Inside a custom operator, `to` and `contiguous` arrive whole, and their schemas call them views.
    if operator.is_view and operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        return operator.decompose(*args, **kwargs)
    if operator.is_view and operator is not aten._neg_view.default:
        return _view(operator, args, kwargs)
    if torch.Tag.inplace_view in operator.tags and isinstance(args[0], OffsetView):
        changed = _view(operator, args, kwargs)
        set_data(args[0], OffsetView(args[0].root, changed.shape, changed.stride(), changed.storage_offset()))
        return args[0]
    return _compute(Call.of(signature(operator), args, kwargs))


def _view(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    view, *rest = args
    settings = [tuple(value) if isinstance(value, list) else value for value in rest]
    outline = _outline.__wrapped__ if tensors_in([rest, *kwargs.values()]) else _outline
    return map_tensors(
        lambda part: view_of(view.root, part.shape, part.stride(), int(part.storage_offset())),
        outline(operator, view.dtype, (view.shape, view.stride(), view.storage_offset()), *settings, **kwargs),
    )


@functools.lru_cache(maxsize=1024)
def _outline(operator: Any, dtype: torch.dtype, geometry: tuple[Any, ...], /, *args: Any, **kwargs: Any) -> Any:
    return operator(torch.empty(_ANY_LENGTH, dtype=dtype, device="meta").as_strided(*geometry), *args, **kwargs)


def _compute(call: Call) -> Any:
    if constant_folding.may_fold(call) and (folded := constant_folding.fold(call)) is not None:
        return folded
    written = call.written()
    copies = {id(view): view.clone() for view in written if isinstance(view, OffsetView)}

    def real(tensor: Tensor) -> Tensor:
        if id(tensor) in copies:
            return copies[id(tensor)]
        # A clone's values are known too, which saves a wait if they are indices.
        is_known = isinstance(tensor, OffsetView) and known_values.look_up(tensor) is not None
        return tensor.clone() if is_known else dml_tensor(tensor)

    result = call.again(**{name: map_tensors(real, call.arguments[name]) for name in call.signature.tensors})
    views = {id(copies[id(view)]): transfer.store(view, copies[id(view)]) for view in written if id(view) in copies}
    return map_tensors(lambda tensor: views.get(id(tensor), tensor), result)
