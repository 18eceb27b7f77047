"""The parts of DataParallel, from which programs build their own. Every "GPU" is the one device."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from devshim.patcher import Patcher
from devshim.plugins import Patch
from devshim.state import state


def _scatter(targets: Any, chunk_sizes: Any, dim: int, tensor: Any) -> tuple[Any, ...]:
    parts = tensor.split(list(chunk_sizes), dim) if chunk_sizes else tensor.chunk(len(targets), dim)
    return tuple(part.cuda() for part in parts)


def _gather(target: Any, dim: int, *tensors: Any) -> Any:
    joined = sys.modules["torch"].cat([tensor if tensor.dim() else tensor[None] for tensor in tensors], dim)
    return joined.cpu() if target in (-1, "cpu") else joined


def _adapt(parallel: ModuleType, patcher: Patcher) -> None:
    if not state.target.emulates_cuda:
        return
    patcher.set(parallel._functions.Scatter, "apply", staticmethod(_scatter))
    patcher.set(parallel._functions.Gather, "apply", staticmethod(_gather))

    @patcher.replace(parallel, "replicate")
    def replicate(network: Any, devices: Any, detach: bool = False) -> list[Any]:
        return [network] * len(devices)

    @patcher.replace(parallel, "parallel_apply")
    def parallel_apply(modules: Any, inputs: Any, kwargs_tup: Any = None, devices: Any = None) -> list[Any]:
        arguments = [given if isinstance(given, list | tuple) else (given,) for given in inputs]
        keywords = kwargs_tup or [{}] * len(modules)
        return [module(*args, **kwargs) for module, args, kwargs in zip(modules, arguments, keywords, strict=True)]

    # Each is also known in the module that defines it, and in DataParallel's.
    for name, function in (("replicate", replicate), ("parallel_apply", parallel_apply)):
        for module in (name, "data_parallel"):
            patcher.set(sys.modules[f"torch.nn.parallel.{module}"], name, function)


PATCH = Patch(after_import={"torch.nn.parallel": _adapt})
