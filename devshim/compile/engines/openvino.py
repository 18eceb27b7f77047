"""OpenVINO on the CPU, from an ONNX model."""

from __future__ import annotations

import functools
import math
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from devshim.compile.engines import exactness, onnx_model, openvino_sines
from devshim.compile.engines.availability import why_unavailable
from devshim.compile.engines.installation import Installation
from devshim.compile.graph import Graph, Runner
from devshim.compile.settings import Settings
from devshim.hardware.packages import Packages

if TYPE_CHECKING:
    from devshim.compile.engines.lowering import Model

_LARGE_OUTPUT = 2**15


def unavailable_reason(graph: Graph) -> str | None:
    return why_unavailable("openvino", graph.backend, Packages())


def build(graph: Graph, settings: Settings, expected: Sequence[Any]) -> Runner:
    exactness.require(installation(), graph)
    return onnx_model.runner(graph, settings, expected, installation())


def installation() -> Installation:
    return Installation("openvino", _import().__version__.partition("-")[0], _Request)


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


@functools.cache
def _core() -> Any:
    return _import().Core()


class _Request:
    def __init__(self, model: Model, layouts: onnx_model.Layouts, weights: Mapping[int, Tensor]) -> None:
        self._model, self._layouts = model, layouts
        # It may go on reading these. That is safe, as it is never called again once they have changed.
        self._weights = {f"input{at}": onnx_model.as_array(weight) for at, weight in weights.items()}
        self._lock = threading.Lock()
        self._compile(with_polynomials=True)

    def _compile(self, with_polynomials: bool) -> None:
        openvino, core, names = _import(), _core(), []
        model = core.read_model(self._model.serialized)
        for parameter in model.get_parameters():
            name = next(name for name in parameter.output(0).get_names() if name.startswith(("input", "size")))
            if name in self._weights:
                parameter.output(0).replace(openvino.op.Constant(self._weights[name], True).output(0))
                model.remove_parameter(parameter)
            else:
                names.append(name)
        self._feed = onnx_model.feeder(self._model, names)
        model.validate_nodes_and_infer_types()
        self._has_polynomials = with_polynomials and openvino_sines.replace(model)
        settings = {
            # By default it computes in bfloat16 where the processor can.
            "EXECUTION_MODE_HINT": "ACCURACY",
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "ENABLE_HYPER_THREADING": True,
            "ENABLE_CPU_PINNING": False,
        }
        if torch.backends.cpu.get_cpu_capability() != "AVX512":
            settings["SNIPPETS_MODE"] = "DISABLE"  # With AVX2, some of its fused elementwise kernels give zeros.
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
        arrays = self._feed(inputs)
        with self._lock:
            outputs = self._infer(arrays)
            if self._has_polynomials and outputs[-1] <= openvino_sines.LARGEST_ANGLE:
                outputs = outputs[:-1]
            elif self._has_polynomials:
                self._compile(with_polynomials=False)
                outputs = self._infer(arrays)
        return self._layouts.restore(outputs)
