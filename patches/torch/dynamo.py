"""torch.compile. Dynamo records calls without running them, so devices are translated as it records."""

from __future__ import annotations

import functools
import inspect
from types import ModuleType
from typing import Any

from devshim.core.patcher import Patcher
from devshim.core.plugins import Patch
from devshim.core.state import state
from devshim.rewrite.torch_names import FROM_DATA


def _adapt(dynamo: ModuleType, patcher: Patcher) -> None:
    import torch

    from devshim.runtime import placement, plain_paths
    from devshim.runtime.dynamo import hide_from_dynamo

    graph = dynamo.output_graph.OutputGraph
    original = graph.create_proxy

    @patcher.replace(graph, "create_proxy")
    def create_proxy(self: Any, kind: str, target: Any, args: Any, kwargs: Any, *more: Any, **options: Any) -> Any:
        from .dynamo_moves import translate

        if kind not in ("call_method", "call_function"):
            return original(self, kind, target, args, kwargs, *more, **options)
        call = translate(self.current_tx, kind, target, tuple(args), dict(kwargs))
        return call.record(original(self, kind, call.target, call.args, call.kwargs, *more, **options))

    def traced_code() -> tuple[str, Any]:
        from .dynamo_moves import traced_caller

        caller = traced_caller(dynamo.symbolic_convert.InstructionTranslator.current_tx().output.current_tx)
        return caller.f_code.co_filename, caller.f_globals

    plain_paths.traced_code.append(traced_code)
    if state.backend.shares_host_memory:
        _answer_device_checks(dynamo.variables.TensorVariable, patcher)
    # These log and change state, which cannot be traced. Dynamo runs them and keeps the result.
    for function in (placement.translate, placement.request_cuda, plain_paths.avoids_traced_kernel):
        torch.compiler.assume_constant_result(function)
    # Dynamo lists what is in torch when it first compiles, and so would know only one of each pair.
    for name in FROM_DATA:
        torch.compiler.allow_in_graph([getattr(torch, name), inspect.unwrap(getattr(torch, name))])
    _keep_methods_in_graph(dynamo.trace_rules, torch, patcher)
    hide_from_dynamo("devshim")


def _keep_methods_in_graph(trace_rules: Any, torch: ModuleType, patcher: Patcher) -> None:
    """A `__torch_function__` is handed the wrapper of a tensor's method, which Dynamo would trace into."""
    original, base = trace_rules.get_tensor_method, vars(torch._C.TensorBase)

    @functools.cache
    def get_tensor_method() -> frozenset[Any]:
        functions = (each for each in vars(torch.Tensor).values() if inspect.isfunction(each))
        return frozenset(
            {*original(), *(each for each in functions if inspect.unwrap(each) is base.get(each.__name__))}
        )

    patcher.set(trace_rules, "get_tensor_method", get_tensor_method)


def _answer_device_checks(variable: Any, patcher: Patcher) -> None:
    """Dynamo answers these itself, from a fake tensor."""

    def answer(name: str) -> None:
        original = getattr(variable, name, None)

        def handler(self: Any, *args: Any, **kwargs: Any) -> Any:
            from .dynamo_moves import answer_method

            # Newer versions of torch pass the translator first.
            given = [*args[1:]] if args and hasattr(args[0], "output") else [*args]
            answered = answer_method(self, name.removeprefix("method_").removeprefix("attr_"), given, kwargs)
            return answered if answered is not None or original is None else original(self, *args, **kwargs)

        patcher.set(variable, name, functools.wraps(original)(handler) if original else handler)
        # Since torch 2.14, methods are looked up in a table.
        if entry := getattr(variable, "tp_methods", {}).get(name.removeprefix("method_")):
            patcher.on_undo(functools.partial(setattr, entry, "handler", entry.handler))
            entry.handler = getattr(variable, name)

    for name in ("attr_device", "attr_is_cuda", "attr_is_cpu", "get_device", "type"):
        answer(f"method_{name}")


PATCH = Patch(after_import={"torch._dynamo": _adapt})
