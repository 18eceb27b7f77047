"""torch.compile. Dynamo records calls without running them, so devices are translated as it records."""

from __future__ import annotations

import inspect
import sys
from types import CodeType, FunctionType, ModuleType
from typing import Any

from devshim.patcher import Patcher
from devshim.plugins import Patch
from devshim.rewrite.torch_names import FROM_DATA
from devshim.state import state


def _adapt(dynamo: ModuleType, patcher: Patcher) -> None:
    import torch

    from devshim.runtime import placement

    graph = dynamo.output_graph.OutputGraph
    native = graph.create_proxy

    @patcher.replace(graph, "create_proxy")
    def create_proxy(self: Any, kind: str, target: Any, args: Any, kwargs: Any, *more: Any, **options: Any) -> Any:
        if kind == "call_method":
            target, args, kwargs = _translate_method(target, tuple(args), dict(kwargs))
        return native(self, kind, target, args, placement.keywords(kwargs), *more, **options)

    # These log and change state, which cannot be traced. Dynamo runs them and keeps the result.
    for function in (placement.translate, placement.request_cuda):
        torch.compiler.assume_constant_result(function)
    # Dynamo lists what is in torch when it first compiles, and so would know only one of each pair.
    for name in FROM_DATA:
        torch.compiler.allow_in_graph([getattr(torch, name), inspect.unwrap(getattr(torch, name))])
    _never_compile_alone(dynamo)


def _translate_method(
    name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[str, tuple[Any, ...], dict[str, Any]]:
    from devshim.cuda.tensor_types import cuda_dtype
    from devshim.runtime import moves, placement

    tensor, *rest = args
    on_host = state.target.device.type == "cpu"
    if name == "cuda":
        device = moves.cuda_argument(rest[0] if rest else kwargs.pop("device", None))
        return "to", (tensor, placement.device(device)), kwargs
    if name == "cpu" and on_host and state.cuda_requested:
        return "to", (tensor, "cpu"), {**kwargs, "copy": True}
    if name == "to":
        copies = on_host and len(rest) < 3 and moves.is_host_copy(kwargs.get("device", rest[0] if rest else None))
        translated, kwargs = moves.translate_arguments(tuple(rest), kwargs)
        return name, (tensor, *translated), {**kwargs, "copy": True} if copies else kwargs
    if name == "type" and rest and state.target.emulates_cuda and (dtype := cuda_dtype(rest[0])):
        return "to", (tensor, placement.device("cuda"), dtype), {}
    if name == "pin_memory" and state.target.emulates_cuda:
        return "clone", (tensor,), {}
    return name, args, kwargs


def _never_compile_alone(dynamo: ModuleType) -> None:
    """After a graph break Dynamo would compile each of our functions as a graph of its own."""

    def skip(code: CodeType) -> None:
        dynamo.eval_frame.skip_code(code)
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                skip(constant)

    for name, module in list(sys.modules.items()):
        if name.startswith("devshim."):
            classes = [value for value in vars(module).values() if isinstance(value, type)]
            for value in (value for owner in (module, *classes) for value in vars(owner).values()):
                if isinstance(value, FunctionType) and value.__globals__ is vars(module):
                    skip(value.__code__)


PATCH = Patch(after_import={"torch._dynamo": _adapt})
