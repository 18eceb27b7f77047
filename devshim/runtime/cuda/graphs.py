"""CUDA graphs: capture records the operators, and replay runs them again into the same tensors."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves, tree_map_only

from devshim.core.logging import located
from devshim.errors import NeedsCudaError
from devshim.runtime import placement, sides
from devshim.runtime.cuda import graph_collectives
from devshim.runtime.signatures import signature

_TORCHS_NAMESPACES = ("aten", "prims", "profiler", "c10d", "_c10d_functional", "fsdp")
_pool_numbers = itertools.count(1)
_capturing: list[CUDAGraph] = []


class _Step(NamedTuple):
    func: Callable[..., Any]
    args: Any
    kwargs: Any
    outputs: list[torch.Tensor]
    # What it wrote, and the values before. Capture on a GPU runs nothing, so they have to be put back.
    overwritten: list[tuple[torch.Tensor, torch.Tensor]]

    def is_on_device(self) -> bool:
        """Call once capture is over: a move or a factory marks its result only after the operator has run."""
        operands = _tensors((self.args, self.kwargs))
        return any(sides.side_of(tensor) != sides.HOST for tensor in (*self.outputs, *operands))


class _Recorder(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: list[_Step] = []
        self._produced: set[int] = set()
        # Each storage, with its size when it was used. FSDP frees and allocates them in place.
        self._sizes: dict[torch.UntypedStorage, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(map(is_traceable_wrapper_subclass, tree_leaves((args, kwargs)))):
            return NotImplemented  # A DTensor or the like comes back with the operators on its contents.
        tensors = _tensors((args, kwargs))
        is_tracing = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
        if is_tracing or any(isinstance(tensor, FakeTensor) for tensor in tensors):
            return func(*args, **kwargs)
        if isinstance(func, torch._ops.HigherOrderOperator):
            _refuse_lost_gradients(args)
            result = func(*args, **kwargs)
            self.add(_Step(func, args, kwargs, _tensors(result), []))
            return result
        operands = set(map(sides.side_of, tensors))
        on_host = operands == {sides.HOST}
        if func is torch.ops.aten._local_scalar_dense.default and _identity(args[0]) in self._produced and not on_host:
            raise NeedsCudaError(located("a tensor's value was read while a graph was captured; CUDA forbids that too"))
        # In inference mode, `to`, `reshape` and the like arrive whole. They count as views, and yet may copy.
        if func.is_view and torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), "CompositeImplicitAutograd"):
            with self:
                return func.decompose(*args, **kwargs)
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        given = signature(func).bind(args, kwargs)
        written = _tensors([given[name] for name in signature(func).written])
        # An extension's schema is often inferred from its C++ signature, which does not say what is written.
        is_extensions = func.namespace not in _TORCHS_NAMESPACES and not func._defined_in_python
        written = tensors if is_extensions or graph_collectives.writes_arguments(func) else written
        overwritten = [(tensor.detach(), tensor.clone()) for tensor in written]
        copies = func in (torch.ops.aten.copy_.default, torch.ops.aten._to_copy.default)
        # A kernel takes a scalar on the host by value. Only a copy reads the host's memory again at each replay.
        baked = (args, kwargs) if copies or on_host else tree_map_only(torch.Tensor, _by_value, (args, kwargs))
        result = graph_collectives.finished(func, func(*args, **kwargs))
        outputs = _tensors(result)
        if on_host and "device" not in kwargs:
            for output in outputs:
                sides.mark(output, sides.HOST)
        if outputs or written:
            self.add(_Step(func, baked[0], baked[1], outputs, overwritten))
        return result

    def add(self, step: _Step) -> None:
        self._produced.update(map(_identity, step.outputs + [tensor for tensor, _ in step.overwritten]))
        # Aliases keep the shapes that the tensors have now.
        args, kwargs, outputs = tree_map_only(torch.Tensor, torch.Tensor.detach, (step.args, step.kwargs, step.outputs))
        self.steps.append(step._replace(args=args, kwargs=kwargs, outputs=outputs))
        for tensor in _tensors((args, kwargs, outputs)):
            if tensor.is_cpu and tensor.layout is torch.strided:
                storage = tensor.untyped_storage()
                self._sizes[storage] = max(storage.nbytes(), self._sizes.get(storage, 0))

    @contextlib.contextmanager
    def allocated(self) -> Iterator[None]:
        """On a GPU the graph keeps the memory that the program has freed since."""
        freed = {storage: now for storage, size in self._sizes.items() if (now := storage.nbytes()) < size}
        for storage in freed:
            storage.resize_(self._sizes[storage])
        try:
            yield
        finally:
            for storage, size in freed.items():
                storage.resize_(size)


def capture_call(
    kernel: Callable[..., Any], args: Any, kwargs: Any, written: Sequence[torch.Tensor], runs_now: bool = True
) -> Any:
    """Records one step for what stands in for a CUDA kernel, and reads tensors where the recorder cannot see it."""
    with _disable_current_modes():
        overwritten = [(tensor.detach(), tensor.clone()) for tensor in written]
        capturing = _capturing.pop()
        try:
            result = kernel(*args, **kwargs) if runs_now else None
        finally:
            _capturing.append(capturing)
        capturing._captured().add(_Step(kernel, args, kwargs, _tensors(result), overwritten))
    return result


def _by_value(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone() if sides.side_of(tensor) == sides.HOST and not tensor.dim() else tensor


def _tensors(value: Any) -> list[torch.Tensor]:
    found = []
    for leaf in tree_leaves(value):
        if is_traceable_wrapper_subclass(leaf):
            found += _tensors([getattr(leaf, name) for name in leaf.__tensor_flatten__()[0]])
        elif isinstance(leaf, torch.Tensor):
            found.append(leaf)
    return found


def _refuse_lost_gradients(args: Any) -> None:
    """Without Dynamo, a tensor that a `score_mod` reads is a constant of the traced backward pass."""
    for traced in (each for each in args if isinstance(each, torch.fx.GraphModule)):
        constants = _tensors([*vars(traced).values(), *traced.buffers(), *traced.parameters()])
        if any(tensor.requires_grad for tensor in constants):
            problem = "a tensor that flex_attention's score_mod reads gets no gradient in a CUDA graph here"
            raise NeedsCudaError(located(f"{problem}; turn the program's CUDA graphs off"))


def _identity(tensor: torch.Tensor) -> int:
    """The same for a tensor and its views, where the device lets storage be seen."""
    return tensor.untyped_storage().data_ptr() if tensor.is_cpu and not tensor.is_sparse else id(tensor)


def _memory_of(value: Any) -> Iterator[int]:
    yield from map(_identity, _tensors(value))


class CUDAGraph:
    def __init__(self, keep_graph: bool = False, **options: Any) -> None:
        self._recorder: _Recorder | None = None
        self._pool = graph_pool_handle()

    def __enter__(self) -> None:
        """As `torch.accelerator.Graph`, it is its own context."""
        self.capture_begin()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.capture_end()

    def capture_begin(self, *args: Any, **kwargs: Any) -> None:
        placement.request_cuda()
        self._recorder = _Recorder()
        self._capture = contextlib.ExitStack()
        # Dynamo skips what runs under a dispatch mode, which `fullgraph=True` would take for a failure.
        if hasattr(torch.compiler, "set_stance"):
            outside: Any = torch.compiler.disable  # The stance cannot change inside a compiled function.
            stance = outside(lambda: torch.compiler.set_stance("force_eager"))()
            self._capture.callback(outside(lambda: stance.__exit__(None, None, None)))
        self._capture.enter_context(self._recorder)
        _capturing.append(self)

    def capture_end(self) -> None:
        recorder = self._captured()
        _capturing.remove(self)
        self._capture.close()
        # The host's work was done at once, and is not done again.
        recorder.steps = [step for step in recorder.steps if step.is_on_device()]
        with torch.inference_mode(), recorder.allocated():
            for step in reversed(recorder.steps):
                while step.overwritten:
                    tensor, before = step.overwritten.pop()
                    tensor.data.copy_(before)

    def replay(self) -> None:
        recorder, in_flight = self._captured(), graph_collectives.InFlight()
        # The steps lie below autograd and autocast, and a replay is invisible to both.
        with torch.inference_mode(), torch.autocast("cpu", enabled=False), recorder.allocated():
            for func, args, kwargs, outputs, _ in recorder.steps:
                if in_flight:
                    in_flight.wait(_memory_of((args, kwargs, outputs)))
                result = graph_collectives.finished(func, func(*args, **kwargs))
                in_flight.add(func, result, _memory_of((args, kwargs)))
                for output, value in zip(outputs, _tensors(result), strict=True):
                    if _identity(output) != _identity(value):
                        output.data.copy_(value)
            in_flight.wait()

    def reset(self) -> None:
        self._recorder = None

    def pool(self) -> tuple[int, int]:
        return self._pool

    def instantiate(self) -> None:
        self._captured()

    def register_generator_state(self, generator: torch.Generator) -> None:
        """A replay draws from whichever generator the operator was given."""

    def _captured(self) -> _Recorder:
        if self._recorder is None:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        return self._recorder


class graph:
    def __init__(self, cuda_graph: CUDAGraph, *args: Any, **kwargs: Any) -> None:
        self.cuda_graph = cuda_graph

    def __enter__(self) -> None:
        self.cuda_graph.capture_begin()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.cuda_graph.capture_end()


def graph_pool_handle() -> tuple[int, int]:
    return 0, next(_pool_numbers)


def is_current_stream_capturing() -> bool:
    return bool(_capturing)


def make_graphed_callables(callables: Any, sample_args: Any, *args: Any, **kwargs: Any) -> Any:
    """Graphing saves only the cost of launching kernels, so the callables serve as they are."""
    return callables
