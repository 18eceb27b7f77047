"""Two kinds of tensor that DirectML cannot hold. To the program and to autograd, both are on the device."""

from __future__ import annotations

import copy
import functools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from . import device
from .device import KEY, aten

set_data = vars(torch._C.TensorBase)["data"].__set__
_restride = functools.partial(aten._reshape_alias.default._op_dk, KEY)
# Given an offset, this returns a new tensor in spite of its name.
_restride_at = functools.partial(aten.as_strided_.default._op_dk, KEY)
_dispatchers: dict[type, Callable[..., Any]] = {}


class WrapperTensor(Tensor):
    """It has a shape but no memory of its own, and should otherwise pass for a plain tensor."""

    def __init__(self, *arguments: Any) -> None:
        """`__new__` has done it all."""

    @classmethod
    def dispatches(cls, function: Callable[..., Any]) -> None:
        """Decorates the function that gets every operator on this kind of tensor."""
        _dispatchers[cls] = function

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatchers[cls](func, args, kwargs or {})

    def tolist(self) -> Any:
        return self.detach().cpu().tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        shown = repr(self.detach().cpu())[:-1] + f", device='{self.device}'"
        if self.grad_fn is not None:
            return f"{shown}, grad_fn=<{type(self.grad_fn).__name__}>)"
        return shown + (", requires_grad=True)" if self.requires_grad else ")")

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if self.dim() == 0 else object.__format__(self, format_spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if isinstance(self, nn.Parameter):
            return torch._utils._rebuild_parameter, (self.data, self.requires_grad, OrderedDict())
        return self._reduce_ex_internal(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        made = self.detach().clone()
        made = nn.Parameter(made, self.requires_grad) if isinstance(self, nn.Parameter) else made
        made.grad = copy.deepcopy(self.grad, memo) if self.is_leaf else None
        return made.requires_grad_(self.requires_grad)


class Mirror(NamedTuple):
    """A tensor in the device's memory, and the copy of it that a view as another dtype looks into."""

    original: Tensor
    copy: Tensor


class HostTensor(WrapperTensor):
    """Complex, float64, float8 or sparse. The values are in host memory, and the CPU works on them."""

    host: Tensor
    mirror: Mirror | None

    def __new__(cls, host: Tensor, mirror: Mirror | None = None) -> HostTensor:
        geometry: Any = {} if host.is_sparse else {"strides": host.stride(), "storage_offset": host.storage_offset()}
        tensor: HostTensor = Tensor._make_wrapper_subclass(
            cls, host.shape, dtype=host.dtype, layout=host.layout, device=device.current(), **geometry
        )
        torch._C._set_conj(tensor, host.is_conj())
        torch._C._set_neg(tensor, host.is_neg())
        tensor.host, tensor.mirror = host, mirror
        return tensor

    def follow_host_shape(self) -> None:
        """After an operator that may have resized or transposed the values in place."""
        if self.shape != self.host.shape or (not self.is_sparse and self.stride() != self.host.stride()):
            set_data(self, HostTensor(self.host))


class OffsetView(WrapperTensor):
    """A view that does not start at the start of its storage, such as `x[1:]`.

    DirectML makes such a view as a copy. Writes to a view of that copy are lost, the copy goes
    stale, and its offset reads 0, which sends gradients to the wrong elements. So the copy is made
    afresh for each operator, and then dropped.
    """

    # Any of DirectML's own tensors on the same storage.
    root: Tensor

    def __new__(cls, root: Tensor, size: Sequence[int], stride: Sequence[int], offset: int) -> OffsetView:
        view: OffsetView = Tensor._make_wrapper_subclass(
            cls, size, strides=stride, storage_offset=offset, dtype=root.dtype, device=root.device
        )
        view.root = root
        return view


def dml_view(tensor: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None = None) -> Tensor:
    """DirectML's own `as_strided`, by way of two operators whose kernels are still in reach."""
    view: Tensor = _restride_at(tensor, size, stride, offset) if offset else _restride(tensor, size, stride)
    return view


def span(tensor: Tensor) -> int:
    """How many elements lie from a tensor's first to its last."""
    if tensor.is_contiguous():
        return tensor.numel()
    return sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)) + 1


def storage_up_to(view: Tensor) -> Tensor:
    """A tensor's storage as one row, from its start to the tensor's last element."""
    root = view.root if isinstance(view, OffsetView) else view
    return dml_view(root, [int(view.storage_offset()) + span(view)], [1])


def dml_tensor(tensor: Tensor) -> Tensor:
    """A tensor of DirectML's own to read the values from. Only its flat offset views are sound for every dtype."""
    if not isinstance(tensor, OffsetView):
        return tensor
    storage, offset = storage_up_to(tensor), int(tensor.storage_offset())
    return dml_view(dml_view(storage, [len(storage) - offset], [1], offset), tensor.shape, tensor.stride())


def dml_destination(tensor: Tensor) -> Tensor:
    """A tensor of DirectML's own that is good for one copy into it."""
    if not isinstance(tensor, OffsetView):
        return tensor
    return dml_view(storage_up_to(tensor), tensor.shape, tensor.stride(), int(tensor.storage_offset()))
