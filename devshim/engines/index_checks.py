"""Where torch refuses an index, ONNX wraps a negative one, and OpenVINO reads zeros past the end.

So each model gets a last output: the least room that any index had, which is negative if one was out of range.
"""

from __future__ import annotations

from typing import Any

import onnx
from onnx import TensorProto, helper


def add(serialized: bytes) -> bytes:
    model = onnx.load_from_string(serialized)
    graph = model.graph
    nodes: list[Any] = []

    def emit(operator: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(operator, inputs, [name := f"devshim_{len(nodes)}"], **attributes))
        return name

    def constant(value: int) -> str:
        return emit("Constant", value=helper.make_tensor("value", TensorProto.INT64, (), [value]))

    from_inputs = {given.name for given in graph.input}
    room = constant(0)
    for node in graph.node:
        if node.op_type in ("Gather", "GatherElements") and node.input[1] in from_inputs:
            axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 0)
            size = emit("Gather", emit("Shape", node.input[0]), constant(axis))
            index = emit("Cast", node.input[1], to=TensorProto.INT64)
            both_sides = emit("Min", index, emit("Sub", emit("Sub", size, constant(1)), index))
            room = emit("Min", room, emit("ReduceMin", both_sides, keepdims=0))
        if node.op_type not in ("Shape", "Size") and from_inputs.intersection(node.input):
            from_inputs.update(node.output)
    graph.node.extend(nodes)
    graph.output.append(helper.make_tensor_value_info(room, TensorProto.INT64, ()))
    return bytes(model.SerializeToString())
