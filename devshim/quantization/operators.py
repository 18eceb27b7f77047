"""One operator in `torch.ops.devshim` for each format. Each gives `x @ weight.T`, or `x @ weight` if `transposed`.

The arguments after `transposed` are those of the format's class in `formats`. The gradient for `x` is the same
operator with `transposed` flipped, so training keeps no dense weight.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from devshim.core import events
from devshim.quantization import formats, launch_cache, matmul
from devshim.quantization.weight import PackedWeight

_library = torch.library.Library("devshim", "FRAGMENT")


def _is_watched() -> bool:
    """Whether a compiler, a tracer or a mode must see the operator."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
    )


def _is_traced_before_dispatch() -> bool:
    """A cached launch need not ask this: its tensor guard fails when the dispatch keys change."""
    return torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)


def _declare(name: str, weight_schema: str, describe: Callable[..., PackedWeight]) -> Callable[..., Tensor]:
    _library.define(f"{name}(Tensor x, bool transposed, {weight_schema}) -> Tensor", tags=[torch.Tag.pt2_compliant_tag])
    operator: Callable[..., Tensor] = getattr(torch.ops.devshim, name).default

    def compute(x: Tensor, transposed: bool, *weight: Any) -> Tensor:
        # Autograd would refuse `out += bias` if the result were a view.
        return matmul.multiply(x, describe(*weight), transposed).detach()

    def compute_shape(x: Tensor, transposed: bool, *weight: Any) -> Tensor:
        return x.new_empty(matmul.result_shape(x, describe(*weight), transposed))

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.transposed, *weight = inputs
        ctx.save_for_backward(*(part if isinstance(part, Tensor) else None for part in weight))
        ctx.settings = [None if isinstance(part, Tensor) else part for part in weight]

    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        parts = zip(ctx.saved_tensors, ctx.settings, strict=True)
        weight = [setting if tensor is None else tensor for tensor, setting in parts]
        for_x = operator(gradient, not ctx.transposed, *weight) if ctx.needs_input_grad[0] else None
        return for_x, None, *(None for _ in weight)

    _library.impl(name, compute, "CompositeExplicitAutograd")
    torch.library.register_fake(f"devshim::{name}", compute_shape, lib=_library)
    torch.library.register_autograd(f"devshim::{name}", backward, setup_context=remember, lib=_library)

    def linear(x: Tensor, transposed: bool, *weight: Any) -> Tensor:
        """At one token, the dispatcher would add a sixth to the CPU's time. It is skipped where it can be."""
        if transposed or _is_watched():
            return operator(x, transposed, *weight)
        out = launch_cache.lookup(describe, x, weight) if events.listener is None else None
        if out is not None:
            return out
        if type(x) is not Tensor or not (x.is_cpu or x.is_cuda) or x.requires_grad or _is_traced_before_dispatch():
            return operator(x, transposed, *weight)
        described = describe(*weight)
        out = matmul.multiply(x, described)
        launch_cache.store(described, x, weight, out)
        return out

    linear.__name__ = name
    return linear


rowwise_linear = _declare("rowwise_linear", "Tensor weight, Tensor scale, int bits", formats.RowwiseWeight)
gptq_linear = _declare(
    "gptq_linear",
    "Tensor qweight, Tensor scales, Tensor qzeros, Tensor? g_idx, int bits, SymInt group_size, str zero_format",
    formats.GptqWeight,
)
awq_linear = _declare("awq_linear", "Tensor qweight, Tensor scales, Tensor qzeros", formats.AwqWeight)
codebook_linear = _declare(
    "codebook_linear",
    "Tensor weight, Tensor absmax, Tensor table, SymInt out_features, SymInt in_features, int block_size, "
    "Tensor? nested_codes, Tensor? nested_table, Tensor? nested_offset",
    formats.CodebookWeight,
)
