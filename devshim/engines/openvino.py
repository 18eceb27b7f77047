"""OpenVINO on the CPU, from the same ONNX file as onnxruntime."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from devshim.engines import onnx_model
from devshim.router.graph import Graph, Runner
from devshim.router.settings import Settings


def lacks(graph: Graph) -> str | None:
    if graph.device.type != "cpu":
        return "it is used only on the CPU"
    # It would compute them in 32 bits, and only large values would show that.
    if any(isinstance(value, Tensor) and value.dtype is torch.float64 for value in graph.inputs):
        return "it has no float64"
    return onnx_model.lacks(graph, "openvino", "openvino")


def build(graph: Graph, settings: Settings, expected: Sequence[Any]) -> Runner:
    model, layouts = onnx_model.exported(graph), onnx_model.Layouts(expected)
    return onnx_model.runner(graph, settings, lambda weights: _Request(model, weights, layouts))


@functools.cache
def _import() -> Any:
    # Importing it sends a usage event, unless its telemetry package seems to be absent.
    hidden = "openvino_telemetry" not in sys.modules
    if hidden:
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    try:
        import openvino
    finally:
        if hidden:
            del sys.modules["openvino_telemetry"]
    return openvino


class _Request:
    def __init__(self, serialized: bytes, weights: Mapping[int, Tensor], layouts: onnx_model.Layouts) -> None:
        openvino = _import()
        core = openvino.Core()
        model = core.read_model(serialized)
        self._places = []
        for parameter in model.get_parameters():
            name = next(name for name in parameter.output(0).get_names() if name.removeprefix("input").isdecimal())
            if (at := onnx_model.input_place(name)) in weights:
                parameter.output(0).replace(
                    openvino.op.Constant(weights[at].clone(memory_format=torch.contiguous_format).numpy(), True).output(
                        0
                    )
                )
                model.remove_parameter(parameter)
            else:
                self._places.append(at)
        model.validate_nodes_and_infer_types()
        settings = {
            # By default it computes in bfloat16 where the processor can.
            "EXECUTION_MODE_HINT": "ACCURACY",
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "ENABLE_HYPER_THREADING": True,
            "ENABLE_CPU_PINNING": False,
        }
        self._request = core.compile_model(model, "CPU", settings).create_infer_request()
        self._tensor, self._layouts, self._lock = openvino.Tensor, layouts, threading.Lock()

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        arrays = [onnx_model.as_array(inputs[at]) for at in self._places]
        if any(array.dtype == "int64" and array.size and abs(array).max() >= 2**31 for array in arrays):
            raise OverflowError("OpenVINO computes int64 in 32 bits")
        with self._lock:
            # Its own buffers would be overwritten by the next call, so the results are copies.
            outputs = self._request.infer(arrays, share_inputs=True).to_tuple()
        return self._layouts.restore(outputs)
