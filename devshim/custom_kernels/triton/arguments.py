"""What an engine is called with: the grid, and a launch's arguments as the numbers that the kernel's IR takes."""

from __future__ import annotations

import enum
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from devshim.custom_kernels.triton import numerics
from devshim.custom_kernels.triton.ir import FLOATS, Module

Grid = tuple[int, int, int]
_ALL_MEMORY = [2**16, 2**62]


class Arguments(NamedTuple):
    # For each parameter, a number or an address.
    values: list[Any]
    # The start and the end of each piece of memory that the kernel may touch, in one flat list.
    spans: list[int]


class Order(enum.Enum):
    """In which a grid's programs run. The last two are one after another, for finding races."""

    ANY, RISING, FALLING = range(3)


class Engine(Protocol):
    def __call__(self, grid: Grid, arguments: Arguments, order: Order = Order.ANY) -> None: ...


class Binder:
    def __init__(self, module: Module, signature: Sequence[Any]) -> None:
        """`signature` has Triton's type for each argument, such as "*fp32", "constexpr" or a tuple of types."""
        self._name, self._signature = module.name, signature
        self._kinds = [parameter.type for parameter in module.parameters]
        self._reaches_other_tensors = module.makes_pointers()

    def __call__(self, given: Sequence[Any], copies: Mapping[int, Any] | None = None) -> Arguments:
        """`copies` has the tensors to use in place of the given ones, by the parameters' positions."""
        values: list[Any] = []
        spans: list[int] = []
        flat: Iterable[Any] = _flattened(self._signature, given)
        if copies:
            flat = [copies.get(position, value) for position, value in enumerate(flat)]
        for kind, value in zip(self._kinds, flat, strict=True):
            if kind in FLOATS:
                values.append(float(value))
            elif kind != "ptr" or not hasattr(value, "data_ptr"):
                values.append(numerics.signed(operator.index(value or 0)))
                spans += _ALL_MEMORY if kind == "ptr" and value else ()
            else:
                values.append(value.data_ptr())
                spans += self._span(value)
        return Arguments(values, _ALL_MEMORY if self._reaches_other_tensors else spans)

    def tensors(self, given: Sequence[Any]) -> list[Any]:
        """For each parameter, its tensor or None."""
        return [_tensor_behind(value) for value in _flattened(self._signature, given)]

    def has_bare_address(self, given: Sequence[Any]) -> bool:
        """Whether a pointer is given with no tensor behind it."""
        pairs = zip(self._kinds, _flattened(self._signature, given), strict=True)
        return any(kind == "ptr" and _tensor_behind(value) is None and value for kind, value in pairs)

    def _span(self, value: Any) -> list[int]:
        """All of its storage: a kernel that is given a view may step outside it."""
        if (tensor := _tensor_behind(value)) is None:
            return _ALL_MEMORY
        storage = tensor.untyped_storage()
        if start := storage.data_ptr():
            return [start, start + storage.nbytes()]
        if storage.nbytes():
            raise ValueError(f"the Triton kernel {self._name} was given a tensor on {storage.device}, with no data")
        return []


def _tensor_behind(value: Any) -> Any:
    """`triton.reinterpret` wraps a tensor."""
    while value is not None and not hasattr(value, "untyped_storage"):
        value = getattr(value, "base", None)
    return value


def _flattened(signature: Iterable[Any], given: Iterable[Any]) -> Iterator[Any]:
    for kind, value in zip(signature, given, strict=True):
        if isinstance(kind, tuple):
            yield from _flattened(kind, value)
        elif kind.startswith("tensordesc"):
            yield from _descriptor_parts(value)
        elif kind != "constexpr":
            yield value


def _descriptor_parts(descriptor: Any) -> list[Any]:
    """Below sm_90, Triton turns a tensor descriptor into these. Its sizes and strides come twice."""
    layout = [*descriptor.shape, *descriptor.strides]
    rounding = [descriptor.round_f32_to_tf32] if hasattr(descriptor, "round_f32_to_tf32") else []
    return [descriptor.base, *layout, descriptor.padding == "nan", *rounding, *layout]
