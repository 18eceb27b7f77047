"""The steps of the usual optimizers, on lists of float32 tensors.

torch's own kernels call an operator for each tensor, which then passes a guard. Their numbers would also be compiled
into DirectML's operators, and Adam has new ones at each step. Here a number is a tensor.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from devshim.runtime import dispatcher

from .. import raw
from ..device import MAX_DIMENSIONS, aten, holds, inside_kernel
from ..storages import share_memory
from ..tensor_subclasses import dml_view

# The arguments for one tensor of the list.
_Row = tuple[Any, ...]
_ONE_BY_ONE = torch._C.DispatchKey.CompositeExplicitAutograd
# Joining copies the tensors, which for larger ones would take the GPU longer than the operators that it saves.
_MAX_JOINED, _MAX_JOINED_SIZE = 32, 2**16
_cat, _div, _sqrt = raw.kernel(aten.cat.out), raw.kernel(aten.div.out), raw.kernel(aten.sqrt.out)
# These change at each step, and would push the lasting ones out of the cache of `raw.constant`.
_number = functools.lru_cache(maxsize=128)(raw.constant.__wrapped__)


def _add(x: Tensor, other: Tensor, alpha: float = 1) -> Tensor:
    return raw.add(x, _times(other, alpha), out=raw.empty(x.shape))


def _add_(x: Tensor, other: Tensor, alpha: float = 1) -> Tensor:
    if alpha == 1 and share_memory(x, other):
        return raw.copy(_add(x, other), x)
    return raw.add(x, _times(other, alpha), out=x)


def _times(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else raw.mul(x, _number(factor), out=raw.empty(x.shape))


def _add_combined_(combine: Callable[..., Tensor], x: Tensor, left: Tensor, right: Tensor, value: float = 1) -> Tensor:
    term = combine(left, right, out=raw.empty(x.shape))
    return raw.add(x, raw.mul(term, _number(value), out=term), out=x)


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    rows = [dml_view(tensor, [tensor.numel()], [1]) for tensor in tensors]
    return rows[0] if len(rows) == 1 else _cat(rows, 0, out=raw.empty([sum(row.numel() for row in rows)]))


def _lerp_together_(rows: Sequence[_Row]) -> None:
    """As in torch, from the nearer end. Three of its four operators serve all the tensors at once."""
    starts, ends, (weight, *_) = zip(*rows, strict=True)
    is_near_start, negated = abs(weight) < 0.5, _joined(starts)
    negated = raw.neg(negated, out=raw.empty(negated.shape))
    steps, offset = raw.add(negated, _joined(ends), out=negated), 0
    raw.mul(steps, _number(weight if is_near_start else weight - 1), out=steps)
    for start, end in zip(starts, ends, strict=True):
        step = dml_view(steps, start.shape, raw.contiguous_strides(start.shape), offset)
        raw.add(*((start, step) if is_near_start else (step, end)), out=start)
        offset += start.numel()


def _lerp_(rows: Sequence[_Row]) -> None:
    small = [row for row in rows if row[0].numel() <= _MAX_JOINED_SIZE]
    for at in range(0, len(small), _MAX_JOINED):
        _lerp_together_(small[at : at + _MAX_JOINED])
    for row in rows:
        if row[0].numel() > _MAX_JOINED_SIZE:
            _lerp_together_([row])


def _with_number_(combine: Callable[..., Tensor], x: Tensor, number: float) -> Tensor:
    return combine(x, _number(number), out=x)


def _are_fit(values: _Row) -> bool:
    """Whether they can go to DirectML's kernels."""
    shape = values[0].shape
    for value in values:
        if isinstance(value, Tensor):
            if not (value.dtype is torch.float32 and value.shape == shape and value.is_contiguous() and holds(value)):
                return False
        elif type(value) not in (int, float):
            return False
    return len(shape) <= MAX_DIMENSIONS and 0 not in shape


def _in_turn(step: Callable[..., Tensor], rows: Sequence[_Row]) -> list[Tensor]:
    return [step(*row) for row in rows]


def _for_each(name: str, run: Callable[[Sequence[_Row]], list[Tensor] | None]) -> dispatcher.Kernel:
    is_in_place = name.partition(".")[0].endswith("_")

    def kernel(tensors: list[Tensor], *args: Any, **kwargs: Any) -> list[Tensor] | None:
        columns = [each if isinstance(each, list) else [each] * len(tensors) for each in (*args, *kwargs.values())]
        rows = list(zip(tensors, *columns, strict=False))
        if any(len(column) != len(tensors) for column in columns) or not all(map(_are_fit, rows)):
            return dispatcher.operator(name)._op_dk(_ONE_BY_ONE, tensors, *args, **kwargs)  # type: ignore[no-any-return]
        with inside_kernel:
            results = run(rows)
        if not is_in_place:
            return results
        for tensor in tensors:  # torch leaves this to the kernel of a foreach operator.
            torch.autograd.graph.increment_version(tensor)
        return None

    return kernel


# For each operator, its work on one tensor of the list.
_STEPS: dict[str, Callable[..., Tensor]] = {
    "_foreach_add.List": _add,
    "_foreach_add_.List": _add_,
    "_foreach_sqrt": lambda x: _sqrt(x, out=raw.empty(x.shape)),
    **{
        f"_foreach_{name}_.{overload}": functools.partial(step, combine)
        for name, step, combine in (
            ("add", _with_number_, raw.add),
            ("mul", _with_number_, raw.mul),
            ("div", _with_number_, _div),
            ("addcmul", _add_combined_, raw.mul),
            ("addcdiv", _add_combined_, _div),
        )
        for overload in ("Scalar", "ScalarList")
    },
}
REPLACEMENTS = {name: _for_each(name, functools.partial(_in_turn, step)) for name, step in _STEPS.items()}
REPLACEMENTS["_foreach_lerp_.Scalar"] = _for_each("_foreach_lerp_.Scalar", _lerp_)
