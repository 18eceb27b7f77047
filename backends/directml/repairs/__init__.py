"""The table of what is wrong or missing in DirectML, and what is done instead.

To repair an operator, add a `Repair` to the file for its kind. The first row that applies to a call is used.
"""

from __future__ import annotations

import functools

from ..calls import Signature
from . import common, convolution, indexing, layers, matmul, pointwise, pooling, recurrent, reductions, rows, shapes
from .repair import Repair

TABLE = [
    repair
    for module in (pointwise, reductions, indexing, rows, shapes, matmul, pooling, layers)
    for repair in module.REPAIRS
]
# Kernels in place of torch's own composite ones, which read the storage that DirectML hides.
REPLACEMENTS = shapes.REPLACEMENTS
# Kernels above autograd, which then derives the backward pass from the operators that they call.
DIFFERENTIABLE = recurrent.KERNELS | convolution.KERNELS
# The ways to a first sparse tensor. From there on it is a HostTensor.
SPARSE = ("_to_copy", "empty.memory_format", "_sparse_coo_tensor_with_dims_and_tensors")


@functools.cache
def _by_operator() -> dict[str, list[Repair]]:
    rows: dict[str, list[Repair]] = {}
    for repair in TABLE:
        for name in repair.operators.split():
            rows.setdefault(name, []).append(repair)
    return rows


def own(family: str) -> list[Repair]:
    return _by_operator().get(family, [])


def for_native_kernel(signature: Signature, family: str) -> list[Repair]:
    if signature.operator.is_view or family == "_unsafe_view":
        return own(family)
    return [*common.first(signature, family), *own(family), *common.last(signature, family)]


def for_missing_kernel(family: str) -> list[Repair]:
    return own(family)
