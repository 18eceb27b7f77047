"""The table of what is wrong or missing in DirectML, and what is done instead.

To repair an operator, add a `Repair` to the file for its kind. The first row that applies to a call is used.
A row that is marked "Wine?" may be for a fault of Wine's shader translation: nothing shows that it happens on Windows.
"""

from __future__ import annotations

from devshim.runtime.fallback.repairs import Repair
from devshim.runtime.signatures import Signature

from . import (
    angles,
    batch_norm,
    common,
    composites,
    convolution,
    float16_arithmetic,
    float16_products,
    foreach,
    indexing,
    layers,
    loss_scaling,
    matmul,
    pointwise,
    pooling,
    recurrent,
    reductions,
    rows,
    sampling,
    shapes,
    widening,
)

_KINDS = (
    widening,
    pointwise,
    float16_arithmetic,
    angles,
    reductions,
    sampling,
    indexing,
    rows,
    shapes,
    matmul,
    float16_products,
    pooling,
    layers,
    batch_norm,
    loss_scaling,
)
TABLE = [repair for module in _KINDS for repair in module.REPAIRS]
# Kernels in place of DirectML's, or of torch's composite ones. Most are for views, whose storage DirectML hides.
REPLACEMENTS = shapes.REPLACEMENTS | rows.REPLACEMENTS | foreach.REPLACEMENTS
# Kernels above autograd, which then derives the backward pass from the operators that they call.
DIFFERENTIABLE = {
    name: kernel
    for module in (recurrent, convolution, composites, batch_norm, matmul, pooling)
    for name, kernel in module.KERNELS.items()
}
# No call gets to DirectML's kernel, so the repair takes its place, where tensors on the CPU do not meet it.
ALWAYS_REPLACED = frozenset(
    """
    embedding embedding_dense_backward index _index_put_impl constant_pad_nd rsub relu hardtanh var std_mean
    nll_loss2d_forward nll_loss2d_backward _cdist_forward multinomial floor_divide _to_sparse tril triu _unique2
    """.split()
)
# The ways to a first sparse tensor. From there on it is a HostTensor.
SPARSE = ("_to_copy", "empty.memory_format", "_sparse_coo_tensor_with_dims_and_tensors")


def with_common_faults(own: list[Repair], signature: Signature, family: str) -> list[Repair]:
    if family == "as_strided":  # A change of shape has none of them.
        return own
    rows = [*common.first(signature, family), *own, *common.last(signature, family)]
    return [*rows, Repair("", "its kernel is not sound")] if family in ALWAYS_REPLACED else rows
