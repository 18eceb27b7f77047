"""Plain versions of torch's private attention operators, which `varlen_attn` and ring attention call.

Ring attention gives the backward operator the output and the log-sum-exp of all ranks' keys together. So gradients are
computed from those two, as CUDA's kernels do, and not by running the forward pass again under autograd.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from devshim.core.logging import located
from devshim.core.state import state
from devshim.errors import NeedsCudaError
from devshim.runtime import dispatcher

from .._common.attention import Band, chunk_height, distances

# The operators' schemas have several names for one thing.
_ALIASES = {
    "attn_bias": "bias",
    "cu_seqlens_q": "cum_seq_q",
    "cu_seqlens_k": "cum_seq_k",
    "seqlen_k": "seqused_k",
    "grad_out_": "grad_out",
    "output": "out",
    "log_sumexp": "logsumexp",
    "softmax_logsumexp": "logsumexp",
    "philox_seed": "rng_state",
}
_FROM_BOTTOM_RIGHT = 2


class _Chunk(NamedTuple):
    """Some queries of one sequence with the keys that they see. Tensors are (heads, tokens, ...)."""

    sequence: int
    rows: slice
    columns: slice
    q: Tensor
    k: Tensor
    v: Tensor
    scores: Tensor
    # What dropout multiplies the probabilities by.
    kept: Tensor | float


class _Call:
    """One call's arguments by name, with each sequence's part of a tensor as a view."""

    def __init__(self, name: str, given: dict[str, Any]) -> None:
        self.given, self._is_flash, self._has_heads_first = given, "flash" in name, name.startswith("_scaled")
        query, key = given["query"], given["key"]
        self.scale = query.shape[-1] ** -0.5 if given["scale"] is None else given["scale"]
        self._bounds = {side: _numbers(given.get(f"cum_seq_{side}")) for side in "qk"}
        self._used_keys = _numbers(given.get("seqused_k"))
        self.count = len(self._bounds["q"]) - 1 if self._bounds["q"] else len(query)
        heads = 1 if self._has_heads_first else -2
        if not query.dtype == key.dtype == given["value"].dtype or query.shape[heads] % key.shape[heads]:
            raise RuntimeError(f"{name} needs one dtype, and a number of query heads that the key heads divide")
        if given.get("return_debug_mask"):
            raise NeedsCudaError(located(f"{name} with return_debug_mask needs NVIDIA; leave that out"))

    def part(self, x: Tensor, sequence: int, side: str) -> Tensor:
        """Of a tensor that is laid out as the queries ("q") or the keys ("k") are."""
        bounds, pages = self._bounds[side], self.given.get("block_table")
        if side == "k" and pages is not None:
            length = self._used_keys[sequence] if self._used_keys else bounds[sequence + 1] - bounds[sequence]
            x = x[pages[sequence, : -(-length // x.shape[1])].long()].flatten(0, 1)[:length]
        elif bounds:
            x = (x[0] if x.dim() == 4 else x)[bounds[sequence] :]
            # With lengths of their own, sequences may overlap.
            x = x if side == "k" and self._used_keys else x[: bounds[sequence + 1] - bounds[sequence]]
        else:
            x = x[sequence]
        x = x if self._has_heads_first else x.transpose(0, 1)
        return x[:, : self._used_keys[sequence]] if side == "k" and self._used_keys else x

    def sums(self, logsumexp: Tensor, sequence: int) -> Tensor:
        """The sequence's (heads, tokens), which may be padded."""
        if logsumexp.dim() == 2:
            return logsumexp[:, self._bounds["q"][sequence] : self._bounds["q"][sequence + 1]]
        return logsumexp[sequence].flatten(1)

    def _band(self, queries: int, keys: int) -> Band:
        given = self.given
        if self._is_flash:
            left, right = given.get("window_size_left"), 0 if given["is_causal"] else given.get("window_size_right")
            low, high = None if left is None or left < 0 else -left, None if right is None or right < 0 else right
            return Band(low, high).shifted(keys - queries)
        kind, window = given.get("custom_mask_type", given.get("is_causal")), given.get("window_size")
        band = Band(1 - window if window else None, 0 if kind else None)
        return band.shifted(keys - queries if kind == _FROM_BOTTOM_RIGHT else 0)

    def chunks(self, seed: int) -> Iterator[_Chunk]:
        """The same for both passes, and so is what dropout draws."""
        given, generator = self.given, torch.Generator().manual_seed(seed)
        wide, rate = torch.promote_types(given["query"].dtype, torch.float32), given["dropout_p"]
        for sequence in range(self.count):
            q = self.part(given["query"], sequence, "q").to(wide)
            k, v = (self.part(given[name], sequence, "k").to(wide) for name in ("key", "value"))
            k, v = (x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))
            queries, keys = q.shape[1], k.shape[1]
            band, height = self._band(queries, keys), chunk_height(len(q), max(keys, 1))
            for top in range(0, queries, height):
                rows = slice(top, min(top + height, queries))
                columns = band.keys_of(rows.start, rows.stop, keys)
                if columns.start >= columns.stop:
                    continue
                scores = q[:, rows] @ k[:, columns].mT * self.scale
                distance = distances(rows, columns, q.device)
                if (bias := given.get("bias")) is not None:
                    scores += bias.expand(self.count, len(q), -1, -1)[sequence].expand(-1, queries, -1)[
                        :, rows, columns
                    ]
                if (slopes := given.get("alibi_slopes")) is not None:
                    scores -= slopes.expand(self.count, -1)[sequence, :, None, None] * (distance + queries - keys).abs()
                if (hidden := band.hides(distance)) is not None:
                    scores.masked_fill_(hidden, -math.inf)
                kept = torch.empty_like(scores).bernoulli_(1 - rate, generator=generator) / (1 - rate) if rate else 1.0
                yield _Chunk(sequence, rows, columns, q[:, rows], k[:, columns], v[:, columns], scores, kept)


def _numbers(tensor: Tensor | None) -> list[int]:
    return [] if tensor is None else tensor.tolist()


def _by_name(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    pairs = itertools.zip_longest(operator._schema.arguments, args)
    values = {
        each.name: value if at < len(args) else kwargs.get(each.name, each.default_value)
        for at, (each, value) in enumerate(pairs)
    }
    return {_ALIASES.get(name, name): value for name, value in values.items()}


def _zeroed_results(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Their shapes and strides vary with the release of torch, whose meta kernels state them."""
    args, kwargs = tree_map_only(Tensor, lambda x: x.to("meta"), (args, kwargs))

    def zeros(like: Tensor) -> Tensor:
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="cpu").zero_()

    results = tree_map_only(Tensor, zeros, operator(*args, **kwargs))
    return results if isinstance(results, tuple) else (results,)


def _forward(name: str, *args: Any, **kwargs: Any) -> Any:
    operator = dispatcher.operator(name)
    call, results = _Call(name, _by_name(operator, args, kwargs)), _zeroed_results(operator, args, kwargs)
    named = {_ALIASES.get(each.name, each.name): x for each, x in zip(operator._schema.returns, results, strict=True)}
    out = named["out"] if "out" in named else call.given["out"].zero_()
    # Where a query sees no key, flash attention gives infinity and the others 0.
    nothing_seen = math.inf if "flash" in name else 0.0
    logsumexp, seed = named["logsumexp"].fill_(nothing_seen), 0
    if call.given["dropout_p"]:
        seed = int(torch.randint(2**62, (), generator=state.interface.generator, device="cpu"))
        named["rng_state"].view(torch.int64).fill_(seed)
    for chunk in call.chunks(seed):
        sums = chunk.scores.logsumexp(-1)
        sums.masked_fill_(sums == -math.inf, nothing_seen)
        weights = (chunk.scores - sums[..., None]).exp() * chunk.kept
        call.part(out, chunk.sequence, "q")[:, chunk.rows] = weights @ chunk.v
        if logsumexp.numel():
            call.sums(logsumexp, chunk.sequence)[:, chunk.rows] = sums
    return results if len(results) > 1 else results[0]


def _backward(name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    operator = dispatcher.operator(name)
    call = _Call(name, given := _by_name(operator, args, kwargs))
    if not given["logsumexp"].numel() and given["query"].numel():
        raise RuntimeError(f"{name} needs the log-sum-exp; call the forward operator with compute_log_sumexp=True")
    results = _zeroed_results(operator, args, kwargs)
    wants_bias = given.get("bias") is not None and given.get(
        "bias_requires_grad", len(results) > 3 and results[3] is not None
    )
    wide = torch.promote_types(given["query"].dtype, torch.float32)
    of_query, of_key, of_value, *of_bias = (x.to(wide) for x in results[: 4 if wants_bias else 3])
    seed = int(given["rng_state"].view(torch.int64).flatten()[0]) if given["dropout_p"] else 0
    for chunk in call.chunks(seed):
        sequence, rows, columns = chunk[:3]
        out, of_out = (call.part(given[each], sequence, "q")[:, rows].to(wide) for each in ("out", "grad_out"))
        weights = (chunk.scores - call.sums(given["logsumexp"], sequence)[:, rows, None]).exp()
        of_scores = weights * (of_out @ chunk.v.mT * chunk.kept - (of_out * out).sum(-1, keepdim=True))
        call.part(of_query, sequence, "q")[:, rows] = of_scores @ chunk.k * call.scale
        for total, part in (
            (of_key, of_scores.mT @ chunk.q * call.scale),
            (of_value, (weights * chunk.kept).mT @ of_out),
        ):
            own = call.part(total, sequence, "k")
            own[:, columns] += part.unflatten(0, (len(own), -1)).sum(1)
        for total in of_bias:
            own = total[sequence % len(total)]
            own = own[:, rows if own.shape[1] > 1 else slice(None), columns]
            own += of_scores.sum_to_size(own.shape)
    for result, total in zip(results, (of_query, of_key, of_value, *of_bias), strict=False):
        result.copy_(total)
    return results


_KINDS = [f"_scaled_dot_product_{kind}_attention" for kind in ("flash", "efficient", "cudnn")]
_FORWARD = (
    *_KINDS,
    "_flash_attention_forward",
    "_flash_attention_forward_no_dropout_inplace",
    "_efficient_attention_forward",
)
_BACKWARD = [f"{name}_backward" for name in (*_KINDS, "_flash_attention", "_efficient_attention")]
KERNELS: dict[str, dispatcher.Kernel] = {
    **{name: functools.partial(_forward, name) for name in _FORWARD},
    **{name: functools.partial(_backward, name) for name in _BACKWARD},
}
