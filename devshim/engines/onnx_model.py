"""One ONNX file for a graph, with its weights as inputs. It serves onnxruntime and OpenVINO, and any weights."""

from __future__ import annotations

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from typing import Any

import psutil
import torch
from torch import Tensor

from devshim.engines import Unsuited
from devshim.router import store
from devshim.router.freezing import Build, Frozen
from devshim.router.graph import Graph, Runner
from devshim.router.settings import Settings

# The types that both engines and NumPy share.
DTYPES = {getattr(torch, name): name for name in "float16 float32 float64 int8 int16 int32 int64 uint8 bool".split()}
_OPSET = 17


def lacks(graph: Graph, package: str, extra: str) -> str | None:
    if missing := [name for name in (package, "onnx") if find_spec(name) is None]:
        return f"{missing[0]} is not installed; devshim's [{extra}] extra has it"
    if others := {value.dtype for value in graph.inputs if isinstance(value, Tensor)} - DTYPES.keys():
        return f"it does not take {others.pop()}"
    return None


def input_place(name: str) -> int:
    return int(name.removeprefix("input"))


def exported(graph: Graph) -> bytes:
    key = "export", graph.identity(), torch.__version__
    if (model := graph.onnx or store.read(key)) is None:
        from devshim.engines import index_checks

        store.write(key, model := index_checks.add(_export(graph)))
    graph.onnx = model
    return model


def runner(graph: Graph, settings: Settings, build: Build) -> Runner:
    if not settings.freeze or not graph.weights:
        return build({})

    def within_memory(weights: Any) -> Runner:
        # The engine copies the weights, and holds a second copy while it lays them out.
        fits = 3 * sum(weight.nbytes for weight in weights.values()) < psutil.virtual_memory().available
        return build(weights if fits else {})

    return Frozen(graph, within_memory)


def as_array(value: Tensor | int) -> Any:
    """Unlike `numpy()`, this leaves the tensor resizable."""
    import numpy

    if not isinstance(value, Tensor):
        return numpy.array(value, dtype="int64")
    tensor = (value if value.is_cpu else value.cpu()).detach().contiguous()
    return tensor.clone().numpy() if tensor.dtype is torch.bool else numpy.from_dlpack(tensor)


def weight_array(weight: Tensor) -> Any:
    # To hand out a pointer counts as a write. A mapped weight has no such mark, and needs no copy.
    return as_array(weight.clone() if weight.untyped_storage().resizable() else weight)


class Layouts:
    """Gives an engine's dense outputs the strides and the device that the unchanged graph's have."""

    def __init__(self, expected: Sequence[Tensor]) -> None:
        self.like = [
            torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="meta") for like in expected
        ]
        self.devices = [like.device for like in expected]
        self._as_they_are = all(like.is_contiguous() and like.is_cpu for like in expected)

    def restore(self, arrays: Sequence[Any]) -> list[Tensor]:
        if arrays[-1] < 0:
            raise Unsuited("an index is negative or out of range")
        outputs = list(map(torch.from_numpy, arrays[:-1]))
        return outputs if self._as_they_are else list(map(self._restore, outputs, self.like, self.devices))

    @staticmethod
    def _restore(output: Tensor, like: Tensor, device: torch.device) -> Tensor:
        if like.is_contiguous() or output.dim() != like.dim():
            return output.to(device)
        if output.shape == like.shape and 0 not in like.stride():
            return torch.empty_strided(like.shape, like.stride(), dtype=output.dtype, device=device).copy_(output)
        return torch.empty_permuted(output.shape, like.dim_order(), dtype=output.dtype, device=device).copy_(output)


def _export(graph: Graph) -> bytes:
    names = [f"input{at}" for at in range(len(graph.inputs))]
    # The older exporter is several times as quick, but bakes the sizes in.
    has_newer = find_spec("onnxscript") is not None and torch.__version__ >= "2.8"
    exporters = [_by_tracing] * (not graph.is_dynamic) + [_by_torch_export] * has_newer
    reason = "sizes that change need torch 2.8, and onnxscript from devshim's [onnx] extra"
    for exporter in exporters:
        try:
            with _quietly(), torch._guards.tracing(None), torch.no_grad():
                return exporter(graph, names)
        except Exception as error:
            cause = error.__cause__ or error
            reason = (
                f"the graph does not export ({type(cause).__name__}: {str(cause).strip().partition(chr(10))[0][:120]})"
            )
    raise Unsuited(reason)


def _by_tracing(graph: Graph, names: list[str]) -> bytes:
    file: Any = io.BytesIO()
    older: dict[str, Any] = {"dynamo": False} if torch.__version__ >= "2.5" else {}
    # Two inputs may be one tensor today and two tomorrow, and a trace tells them apart by identity.
    inputs = tuple(value.detach() for value in graph.inputs)
    module = graph.as_function_of_inputs()
    torch.onnx.export(
        module,
        inputs,
        file,
        input_names=names,
        opset_version=_OPSET,
        training=torch.onnx.TrainingMode.PRESERVE,
        **older,
    )
    return bytes(file.getvalue())


def _by_torch_export(graph: Graph, names: list[str]) -> bytes:
    free = torch.export.Dim.DYNAMIC

    def sizes(value: Any) -> Any:
        if isinstance(value, Tensor):
            return {at: free for at, size in enumerate(value.shape) if _varies(size)}
        return free if _varies(value) else None

    inputs = tuple(value.detach() if isinstance(value, Tensor) else value for value in graph.inputs)
    shapes = tuple(map(sizes, graph.symbolic)) if graph.is_dynamic else None
    program = torch.onnx.export(
        graph.as_function_of_inputs(), inputs, input_names=names, dynamic_shapes=shapes, dynamo=True, verbose=False
    )
    assert program is not None
    return bytes(program.model_proto.SerializeToString())


def _varies(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """An export is a trial. What goes wrong in it is reported as the engine's reason."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
