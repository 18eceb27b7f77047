"""Points the devices in compiled TorchScript graphs at the real one, before their first call."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, TypeVar

import torch

from devshim.runtime import placement
from devshim.state import state

_Scripted = TypeVar("_Scripted")

_HELPERS = """
def device(d: Device) -> Device:
    return torch.device("{real}") if d.type == "cuda" else d

def optional_device(d: Optional[Device]) -> Optional[Device]:
    if d is None:
        return d
    return torch.device("{real}") if d.type == "cuda" else d

def cuda(x: Tensor) -> Tensor:
    return x.to(torch.device("{real}"))

def cpu(x: Tensor) -> Tensor:
    return x.to(torch.device("cpu"), None, False, True)

def pin_memory(x: Tensor) -> Tensor:
    return x.clone()
"""
# These read a device without using it, and must see the one that the program named.
_READERS = {"aten::eq", "aten::ne", "aten::str", "aten::format", "aten::__is__", "aten::__isnot__", "aten::append"}


def retarget(scripted: _Scripted, loaded: bool = False) -> _Scripted:
    if placement.cuda_visible():
        for graph in _graphs(scripted):
            if loaded and any(map(_names_cuda, _nodes(_inlined(graph.copy())))):
                _inlined(graph)  # An archive's functions can be reached in no other way.
            _retarget_graph(graph)
    return scripted


def _graphs(scripted: object) -> Iterator[Any]:
    if isinstance(scripted, torch.jit.ScriptFunction):
        yield scripted.graph
    elif isinstance(scripted, torch.jit.ScriptModule):
        for module in scripted.modules():
            compiled: Any = module._c
            yield from (compiled._get_method(name).graph for name in compiled._method_names())


def _retarget_graph(graph: Any) -> None:
    nodes = list(_nodes(graph))
    helpers = _helpers(str(state.target.device))
    replaced = {"aten::cuda": helpers.cuda, "aten::pin_memory": helpers.pin_memory}
    if state.cuda_requested or any(map(_names_cuda, nodes)):
        replaced["aten::cpu"] = helpers.cpu
    for node in nodes:
        if node.kind() in replaced:
            node.output().replaceAllUsesWith(_insert(graph, node, replaced[node.kind()], node.inputsAt(0)))
            node.destroy()
        elif node.kind().startswith("aten::") and node.kind() not in _READERS:
            for at, value in enumerate(list(node.inputs())):
                helper = {"Device": helpers.device, "Optional[Device]": helpers.optional_device}.get(str(value.type()))
                if helper and _may_be_cuda(value.node()):
                    node.replaceInput(at, _insert(graph, node, helper, value))


def _may_be_cuda(source: Any) -> bool:
    return source.kind() != "prim::device" and (source.kind() != "prim::Constant" or _names_cuda(source))


def _names_cuda(node: Any) -> bool:
    is_text = node.kind() == "prim::Constant" and node.hasAttribute("value") and node.kindOf("value") == "s"
    return bool(node.kind() == "aten::cuda" or (is_text and placement.names_cuda(node.s("value"))))


def _insert(graph: Any, before: Any, helper: Any, value: Any) -> Any:
    with graph.insert_point_guard(before):
        return graph.insertGraph(helper.graph, [value])[0]


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)


def _inlined(graph: Any) -> Any:
    torch._C._jit_pass_inline(graph)
    return graph


@functools.cache
def _helpers(real: str) -> Any:
    return torch.jit.CompilationUnit(_HELPERS.format(real=real))
