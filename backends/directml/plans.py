"""Remembers which repairs a call needs. Each step of a program repeats the shapes and dtypes of the last."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from devshim.runtime.dispatcher import Kernel
from devshim.runtime.fallback.calls import Call
from devshim.runtime.fallback.repairs import Repair, deliver, repaired
from devshim.runtime.signatures import Signature

from . import constant_folding, known_values
from .device import KEY, inside_kernel, is_cpu
from .repairs.common import LARGEST_EXACT_INTEGER, WRITES_TO_OPERAND
from .storages import share_memory

_MAX_PLANS = 1024
# An optimizer gives these new numbers at each step. Their rows ask only whether a number is 1, or is large.
_SCALING = frozenset("add sub mul div addcmul addcdiv lerp fill".split())


class _Plan(NamedTuple):
    # The volatile rows that are still to be asked, and then the first other one that applies.
    rows: Sequence[Repair]
    # Whether the arguments can go to DirectML's kernel as they are, unless the result overwrites an operand.
    is_direct: bool
    may_fold: bool = False
    writes_integers: bool = False


def planned_kernel(signature: Signature, family: str, table: Sequence[Repair]) -> Kernel:
    plans: dict[tuple[Any, ...], _Plan] = {}
    original, scales = functools.partial(signature.operator._op_dk, KEY), family in _SCALING
    out_name = signature.outs[0] if signature.outs else None
    writes_first = bool(signature.results) and not signature.outs

    def kernel(*args: Any, **kwargs: Any) -> Any:
        key = (*kwargs, *_describe((*args, *kwargs.values()), scales))
        plan = plans.get(key)
        if plan is None:
            if len(plans) >= _MAX_PLANS:
                plans.clear()
            plan = plans[key] = _with_known_values(table, Call.of(signature, args, kwargs))
        if plan.may_fold or plan.writes_integers:
            return _on_integers(plan, Call.of(signature, args, kwargs))
        out = args[0] if writes_first else kwargs[out_name] if out_name else None
        if not plan.is_direct or (out is not None and _overwrites(out, args)):
            return repaired(plan.rows, Call.of(signature, args, kwargs))
        inside_kernel.depth += 1
        try:
            result = original(*args, **kwargs)
        finally:
            inside_kernel.depth -= 1
        return result if out is None or result is out else deliver(Call.of(signature, args, kwargs), result)

    return kernel


def _describe(values: Iterable[Any], scales: bool) -> list[Any]:
    """All that a row may ask of the arguments, unless it is volatile."""
    described: list[Any] = []
    for value in values:
        kind = type(value)
        if isinstance(value, Tensor):
            described.append((value.dtype, value.shape, value.stride(), is_cpu(value)))
        elif kind is list:
            described.append(tuple(value if value and type(value[0]) is int else _describe(value, scales)))
        elif kind is float and scales:
            described.append((kind, value == 1, abs(value) > LARGEST_EXACT_INTEGER))
        else:
            described.append((kind, value))
    return described


def _with_known_values(table: Sequence[Repair], call: Call) -> _Plan:
    writes_integers = any(tensor.dtype in known_values.DTYPES for tensor in call.written())
    return _plan(table, call)._replace(may_fold=constant_folding.may_fold(call), writes_integers=writes_integers)


def _on_integers(plan: _Plan, call: Call) -> Any:
    if plan.may_fold and (folded := constant_folding.fold(call)) is not None:
        return folded
    written = call.written()
    for tensor in written:
        known_values.forget(tensor)
    try:
        return repaired(plan.rows, call)
    finally:
        for tensor in written:  # A repair may have uploaded to it, and then run DirectML's kernel.
            known_values.forget(tensor)


def _plan(table: Sequence[Repair], call: Call) -> _Plan:
    rows = []
    for row in table:
        if row.is_volatile:
            rows.append(row)
        elif row.when is None or row.when(call):
            return _Plan([*rows, row._replace(when=None)], False)
    signature = call.signature
    has_lists = any(isinstance(call.arguments[name], list) for name in signature.tensors)
    is_simple = (
        len(signature.results) <= 1 and not has_lists and (signature.takes_numbers or not call.has_bare_numbers())
    )
    return _Plan(rows, is_simple and all(row is WRITES_TO_OPERAND for row in rows))


def _overwrites(out: Tensor, args: Sequence[Any]) -> bool:
    """Whether the result goes into any tensor but the first."""
    is_first = True
    for operand in args:
        if isinstance(operand, Tensor):
            if not is_first and share_memory(operand, out):
                return True
            is_first = False
    return False
