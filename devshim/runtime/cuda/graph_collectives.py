"""Collectives in a CUDA graph. There a stream orders them; here they run in gloo's threads, and must be waited for."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves


def writes_arguments(func: Any) -> bool:
    """These write to tensors, though their schemas do not say so."""
    return getattr(func, "namespace", "") == "c10d"


def finished(func: Any, result: Any) -> Any:
    """gloo ends some collectives in `wait()`, with a copy from a buffer of its own that a graph must not record."""
    if getattr(func, "namespace", "") == "_c10d_functional":
        for each in tree_leaves(result):
            if type(each) is torch.Tensor:
                torch.ops._c10d_functional.wait_tensor(each)
    if not writes_arguments(func) or _is_between_two(func) or result is None:
        return result
    *values, work = result if isinstance(result, tuple) else (result,)
    torch.distributed.Work.unbox(work).wait()
    future: Any = torch.futures.Future()
    future.set_result(tree_leaves(values))
    c10d: Any = torch._C._distributed_c10d
    done = c10d._create_work_from_future(future).boxed()
    return (*values, done) if values else done


def _is_between_two(func: Any) -> bool:
    return writes_arguments(func) and func.__name__.startswith(("send", "recv"))


class InFlight:
    """Sends and receives. To wait at once would deadlock two ranks that each send before they receive."""

    def __init__(self) -> None:
        self._works: list[tuple[Any, set[int]]] = []

    def __bool__(self) -> bool:
        return bool(self._works)

    def add(self, func: Any, result: Any, memory: Iterable[int]) -> None:
        if _is_between_two(func):
            self._works.append((torch.distributed.Work.unbox(result), set(memory)))

    def wait(self, memory: Iterable[int] | None = None) -> None:
        """For those that use any of this memory, or for all."""
        wanted = None if memory is None else set(memory)
        for entry in [entry for entry in self._works if wanted is None or not wanted.isdisjoint(entry[1])]:
            self._works.remove(entry)
            entry[0].wait()
