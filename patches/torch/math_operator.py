"""Chunked attention as one operator, for torch.compile.

A compiler that saw the chunks would keep the scores of them all for the backward pass, and unroll them for each length.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from devshim.core.state import state

from .math_chunks import height_for, in_chunks, one_chunk, original, widened

_ARGUMENTS = "Tensor q, Tensor k, Tensor v, Tensor? mask, float dropout_p, bool causal, float? scale, bool gqa"


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout_p: float, causal: bool, scale: float | None, gqa: bool
) -> Any:
    # The compiler merges equal calls of any operator but torch's own random ones. This draws nothing, and is unique.
    token = torch.rand(0, device=q.device) if dropout_p else None
    return torch.ops.devshim.chunked_attention(q, k, v, mask, dropout_p, causal, scale, gqa, token)[0]


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    causal: bool,
    scale: float | None,
    gqa: bool,
    token: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The result, and the state of the generator that the backward pass must drop the same weights with."""
    random = _generator(q).get_state() if dropout_p else torch.empty(0, dtype=torch.uint8, device="cpu")
    height = height_for(q, k) or max(1, q.shape[-2])
    with torch.no_grad(), torch.autocast(q.device.type, enabled=False):
        return in_chunks(q, k, v, mask, dropout_p, causal, _options(scale, gqa), height).contiguous(), random


def _forward_like(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *settings: Any) -> tuple[Tensor, Tensor]:
    dropout_p, causal, scale, gqa, _ = settings
    shape = original(q, k, v, mask, 0.0, causal and mask is None, **_options(scale, gqa))[0].shape
    with _disable_current_modes():
        state_bytes = len(_generator(q).get_state()) if dropout_p else 0
    return q.new_empty(shape), torch.empty(state_bytes, dtype=torch.uint8, device="cpu")


def _gradients(
    gradient: Tensor,
    random: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    gqa: bool,
    for_mask: bool,
) -> list[Tensor]:
    chunk = functools.partial(one_chunk, dropout, causal, _options(scale, gqa), q.dtype)
    height, originals = height_for(q, k) or max(1, q.shape[-2]), (q, k, v, mask)
    with _with_autograd(q), _replaying(q, random):
        q, k, v = (x.detach().requires_grad_() for x in widened(q, k, v))
        mask = None if mask is None else mask.detach().requires_grad_(for_mask)
        for top in range(0, max(1, q.shape[-2]), height):
            rows = slice(top, top + height)
            chunk(q[..., rows, :], k, v, mask, top).backward(gradient[..., rows, :])
    leaves: Any = zip((q, k, v, mask)[: 3 + for_mask], originals, strict=False)
    return [leaf.grad.to(given.dtype).contiguous() for leaf, given in leaves]


def _gradients_like(gradient: Tensor, random: Tensor, *arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in arguments[: 3 + arguments[-1]]]


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(output[1], *inputs[:4])
    ctx.settings = inputs[4:8]


def _backward(ctx: Any, gradient: Tensor, unused: Any) -> tuple[Tensor | None, ...]:
    arguments = gradient, *ctx.saved_tensors, *ctx.settings, ctx.needs_input_grad[3]
    gradients = torch.ops.devshim.chunked_attention_backward(*arguments)
    return *gradients, *[None] * (9 - len(gradients))


def _options(scale: float | None, gqa: bool) -> dict[str, Any]:
    return {"scale": scale, "enable_gqa": True} if gqa else {"scale": scale}  # torch 2.4 has no enable_gqa.


def _generator(q: Tensor) -> torch.Generator:
    if q.is_cuda:
        return torch.cuda.default_generators[q.get_device()]
    return state.interface.generator if state.marks_storages else torch.default_generator


@contextlib.contextmanager
def _replaying(q: Tensor, random: Tensor) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        if random.numel():
            undo.callback(_generator(q).set_state, _generator(q).get_state())
            _generator(q).set_state(random.clone())
        yield


@contextlib.contextmanager
def _with_autograd(q: Tensor) -> Iterator[None]:
    """Inside an operator, torch has switched autograd off."""
    keys = torch._C.DispatchKey
    with (
        torch._C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False),
        torch.enable_grad(),
        torch.autocast(q.device.type, enabled=False),
    ):
        yield


torch.library.define(
    "devshim::chunked_attention",
    f"({_ARGUMENTS}, Tensor? token) -> (Tensor, Tensor)",
    tags=[torch.Tag.nondeterministic_seeded],
)
torch.library.define(
    "devshim::chunked_attention_backward", f"(Tensor gradient, Tensor random, {_ARGUMENTS}, bool for_mask) -> Tensor[]"
)
torch.library.impl("devshim::chunked_attention", "default", _forward)
torch.library.impl("devshim::chunked_attention_backward", "default", _gradients)
torch.library.register_fake("devshim::chunked_attention", _forward_like)
torch.library.register_fake("devshim::chunked_attention_backward", _gradients_like)
torch.library.register_autograd("devshim::chunked_attention", _backward, setup_context=_save)
