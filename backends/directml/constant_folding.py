"""Arithmetic on `known_values`. The CPU does it and uploads the result, which is then known too.

So `table[: positions.max() + 1]` waits for nothing, and one upload replaces the many operators that exact int64
arithmetic takes on the device.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from devshim.runtime.fallback.calls import Call, map_tensors
from devshim.runtime.fallback.repairs import deliver

from . import device, known_values, transfer

_POINTWISE = """
    add sub rsub mul neg abs eq ne lt le gt ge maximum minimum
    logical_and logical_or logical_not bitwise_and bitwise_or bitwise_not
"""
_OPERATORS = frozenset(f"{_POINTWISE} max min all any sum cumsum cat clone".split())


def may_fold(call: Call) -> bool:
    """By shapes and dtypes alone."""
    tensors = call.inputs + call.outputs
    return (
        call.signature.name.removesuffix("_") in _OPERATORS
        and bool(call.inputs)
        and all(known_values.fits(tensor) and not device.is_cpu(tensor) for tensor in tensors)
        # Broadcasting could make a large result.
        and (len(call.inputs) == 1 or bool(call.outputs))
        and call.get("dtype") in (None, *known_values.DTYPES)
    )


def fold(call: Call) -> Any:
    """The result of a call that `may_fold`, or None if the values of an input are not known."""
    hosts: dict[int, Tensor] = {}
    for tensor in call.inputs:
        if (values := known_values.look_up(tensor)) is None:
            return None
        hosts[id(tensor)] = values.clone()
    changes = {name: map_tensors(lambda each: hosts[id(each)], call.arguments[name]) for name in call.signature.inputs}
    changes |= {
        name: torch.empty(0, dtype=call.arguments[name].dtype, device=device.CPU) for name in call.signature.outs
    }
    result = call.again(**changes)
    return deliver(call, result) if call.outputs else map_tensors(transfer.upload, result)
