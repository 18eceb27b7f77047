"""TorchScript. It runs torch's own kernels without Python between them, and needs nothing installed."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from devshim.engines import Unsuited
from devshim.router.graph import Graph, Runner
from devshim.router.settings import Settings


def lacks(graph: Graph) -> str | None:
    if not hasattr(torch.jit, "script"):
        return "this torch no longer has it"
    # A scripted module would keep the tensors that it was made with.
    return "it cannot follow this torch's weights, which are inside the graph" if graph.has_state else None


def build(graph: Graph, settings: Settings, expected: Sequence[Any]) -> Runner:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That it is deprecated is not the user's concern.
        try:
            compiled = (
                _script(graph)
                if graph.is_dynamic
                else torch.jit.trace(graph.module, tuple(graph.inputs), check_trace=False)
            )
        except (RuntimeError, torch.jit.frontend.FrontendError) as error:
            raise Unsuited(
                f"it cannot compile this graph ({str(error).strip().partition(chr(10))[0][:120]})"
            ) from error

    def run(*inputs: Any) -> Sequence[Any]:
        # Its optimiser would compile again in the middle of later calls, unchecked.
        with torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
            outputs: Sequence[Any] = compiled(*inputs)
        return outputs

    return run


def _script(graph: Graph) -> Any:
    typed = copy.deepcopy(graph.module.graph)
    for node, value in zip((node for node in typed.nodes if node.op == "placeholder"), graph.inputs, strict=True):
        node.type = torch.Tensor if isinstance(value, torch.Tensor) else type(value)
    return torch.jit.script(fx.GraphModule(graph.module, typed))
