"""onnxruntime, with the best provider that is installed."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from devshim.engines import onnx_model
from devshim.router.graph import Graph, Runner
from devshim.router.settings import Settings
from devshim.state import state

_BEST_FIRST = [f"{name}ExecutionProvider" for name in ("CUDA", "MIGraphX", "Dml", "CPU")]
# Shapes and the like must be in the model itself. The rest stays outside, as a model cannot pass 2 GB.
_MOST_INLINE_BYTES = 1024


def lacks(graph: Graph) -> str | None:
    return onnx_model.lacks(graph, "onnxruntime", "onnx")


def build(graph: Graph, settings: Settings, expected: Sequence[Any]) -> Runner:
    model, layouts = onnx_model.exported(graph), onnx_model.Layouts(expected)
    return onnx_model.runner(graph, settings, lambda weights: _Session(model, weights, layouts))


def has_gpu() -> bool:
    return find_spec("onnxruntime") is not None and _best_provider() != _BEST_FIRST[-1]


def _best_provider() -> str:
    if state.options.backend == "cpu":
        return _BEST_FIRST[-1]
    installed = _import().get_available_providers()
    usable = _BEST_FIRST if torch.cuda.is_available() else _BEST_FIRST[1:]
    return next(name for name in usable if name in installed)


@functools.cache
def _import() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


class _Session:
    def __init__(self, model: bytes, weights: Mapping[int, Tensor], layouts: onnx_model.Layouts) -> None:
        runtime = _import()
        options = runtime.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = torch.get_num_threads()
        # Its threads would go on spinning while torch's need the processors.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        model, arrays = _with_weights(model, weights)
        values = [runtime.OrtValue.ortvalue_from_numpy(array) for array in arrays.values()]
        if values:
            options.add_external_initializers(list(arrays), values)
        best = _best_provider()
        self._session = runtime.InferenceSession(
            model, options, list(dict.fromkeys([best, _BEST_FIRST[-1]])), enable_fallback=False
        )
        self._inputs = [(given.name, onnx_model.input_place(given.name)) for given in self._session.get_inputs()]
        self._layouts = layouts
        # DirectML's provider takes one call at a time.
        self._lock = threading.Lock() if best.startswith("Dml") else contextlib.nullcontext()

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        feed = {name: onnx_model.as_array(inputs[at]) for name, at in self._inputs}
        with self._lock:
            return self._layouts.restore(self._session.run(None, feed))


def _with_weights(serialized: bytes, weights: Mapping[int, Tensor]) -> tuple[bytes, dict[str, Any]]:
    """The model with these inputs as constants, and the values of those that are stored outside it."""
    import onnx

    model, outside = onnx.load_from_string(serialized), {}
    for given in list(model.graph.input):
        if (weight := weights.get(onnx_model.input_place(given.name))) is None:
            continue
        model.graph.input.remove(given)
        array = onnx_model.weight_array(weight)
        if array.nbytes <= _MOST_INLINE_BYTES:
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, given.name))
            continue
        outside[given.name] = array
        constant = model.graph.initializer.add(
            name=given.name, data_type=given.type.tensor_type.elem_type, dims=array.shape
        )
        constant.data_location = onnx.TensorProto.EXTERNAL
        constant.external_data.add(key="location", value="memory")
    return model.SerializeToString(), outside
