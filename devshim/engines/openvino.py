"""OpenVINO on the CPU, from the same ONNX file as onnxruntime."""

from __future__ import annotations

import functools
import math
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from devshim.engines import onnx_model, openvino_sines
from devshim.router.graph import Graph, Runner
from devshim.router.settings import Settings

_LARGE_OUTPUT = 2**15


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
        self._serialized, self._weights, self._layouts = serialized, weights, layouts
        self._lock = threading.Lock()
        self._compile(with_polynomials=True)

    def _compile(self, with_polynomials: bool) -> None:
        openvino, weights = _import(), self._weights
        core = openvino.Core()
        model = core.read_model(self._serialized)
        self._places = []
        for parameter in model.get_parameters():
            name = next(name for name in parameter.output(0).get_names() if name.removeprefix("input").isdecimal())
            if (at := onnx_model.input_place(name)) in weights:
                copy = weights[at].clone(memory_format=torch.contiguous_format).numpy()
                parameter.output(0).replace(openvino.op.Constant(copy, True).output(0))
                model.remove_parameter(parameter)
            else:
                self._places.append(at)
        model.validate_nodes_and_infer_types()
        self._has_polynomials = with_polynomials and openvino_sines.replace(model)
        settings = {
            # By default it computes in bfloat16 where the processor can.
            "EXECUTION_MODE_HINT": "ACCURACY",
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "ENABLE_HYPER_THREADING": True,
            "ENABLE_CPU_PINNING": False,
        }
        compiled = core.compile_model(model, "CPU", settings)
        self._request, self._tensor = compiled.create_infer_request(), openvino.Tensor
        self._large_outputs = {
            at: (tuple(port.shape), port.element_type.to_dtype())
            for at, port in enumerate(compiled.outputs)
            if port.partial_shape.is_static and math.prod(port.shape) >= _LARGE_OUTPUT
        }

    def _infer(self, arrays: Sequence[Any]) -> list[Any]:
        import numpy

        # Its own buffers would be overwritten by the next call. Large outputs get new ones, and the rest are copied.
        fresh = {at: numpy.empty(*like) for at, like in self._large_outputs.items()}
        for at, array in fresh.items():
            self._request.set_output_tensor(at, self._tensor(array, shared_memory=True))
        outputs = self._request.infer(arrays, share_inputs=True, share_outputs=True).to_tuple()
        return [fresh[at] if at in fresh else output.copy() for at, output in enumerate(outputs)]

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        arrays = [onnx_model.as_array(inputs[at]) for at in self._places]
        if any(array.dtype == "int64" and array.size and abs(array).max() >= 2**31 for array in arrays):
            raise OverflowError("OpenVINO computes int64 in 32 bits")
        with self._lock:
            outputs = self._infer(arrays)
            if self._has_polynomials and outputs[-1] <= openvino_sines.LARGEST_ANGLE:
                outputs = outputs[:-1]
            elif self._has_polynomials:
                self._compile(with_polynomials=False)
                outputs = self._infer(arrays)
        return self._layouts.restore(outputs)
