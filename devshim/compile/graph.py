"""A graph from Dynamo, as the engines need it: a function of flat inputs, some of which are weights."""

from __future__ import annotations

import contextlib
import copy
import functools
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from devshim.core import plugins
from devshim.core.backend import Capabilities
from devshim.core.logging import place_of, program_frames, shown_name

# Takes a graph's inputs, and gives its outputs.
Runner = Callable[..., Sequence[Any]]
_PLACE = re.compile(r'File "([^"]+)", line (\d+), in (\S+)')


class Graph:
    def __init__(self, traced: fx.GraphModule, example_inputs: Sequence[Any]) -> None:
        self.traced, self.example_inputs = traced, list(example_inputs)
        # Dynamo's own module is lazy, and exporters cannot read its signature.
        self.module = fx.GraphModule(traced, copy.deepcopy(traced.graph))
        # Before torch 2.5 the weights are inside the module. They become inputs too, after Dynamo's.
        self._state_names = list(state_of(self.module))
        self.inputs = [_concrete(value) for value in example_inputs] + self.state()
        self.weights = [at for at, value in enumerate(self.inputs) if at >= len(example_inputs) or _is_weight(value)]
        self.device = next(
            (x.device for x in self.inputs if isinstance(x, Tensor) and not x.is_cpu), torch.device("cpu")
        )
        # As Dynamo saw them, with symbols for the sizes that may change.
        placeholders = [node for node in traced.graph.nodes if node.op == "placeholder"]
        self.symbolic = [node.meta.get("example_value") for node in placeholders] + [None] * len(self._state_names)
        self.is_dynamic = any(map(_has_symbols, self.symbolic))
        # Its trace to ATen operators, which the engines share.
        self.aten: Any = None

    @functools.cached_property
    def backend(self) -> Capabilities:
        return plugins.backend_of(self.device)

    def state(self) -> list[Any]:
        return [functools.reduce(getattr, name.split("."), self.module) for name in self._state_names]

    @property
    def has_state(self) -> bool:
        return bool(self._state_names)

    def eager(self, *inputs: Any) -> Sequence[Any]:
        outputs: Sequence[Any] = self.module.forward(*inputs[: len(self.example_inputs)])
        return outputs

    def as_function_of_inputs(self) -> nn.Module:
        """A module with no weights of its own, so that one export serves any."""
        if not self._state_names:
            return self.module
        module, names, count = self.module, self._state_names, len(self.example_inputs)

        class Lifted(nn.Module):
            def forward(self, *inputs: Any) -> Any:
                with swapped_state(module, dict(zip(names, inputs[count:], strict=True))):
                    return module(*inputs[:count])

        return Lifted()

    def identity(self) -> object:
        """Differs between graphs that could compute different things from the same inputs."""
        layers = [
            (
                name,
                type(layer),
                sorted((key, repr(value)) for key, value in vars(layer).items() if _is_setting(key, value)),
            )
            for name, layer in self.module.named_modules()
        ]
        codes = [layer.code for layer in self.module.modules() if isinstance(layer, fx.GraphModule)]
        inputs = [
            _describe(real if seen is None else seen) for real, seen in zip(self.inputs, self.symbolic, strict=True)
        ]
        autocast = torch.is_autocast_enabled(self.device.type) and torch.get_autocast_dtype(self.device.type)
        return codes, layers[1:], inputs, self.weights, autocast, torch.get_default_dtype()

    def label(self) -> str:
        """The line of the graph's first operator, or of the call if all of them are in torch's own layers."""
        for node in self.traced.graph.nodes:
            for path, line, function in _PLACE.findall(node.meta.get("stack_trace") or ""):
                if node.op.startswith("call") and "wrap" not in function and not path.startswith(_not_the_programs()):
                    return f"{os.path.basename(shown_name(path))}:{line} in {function}"
        caller = next(program_frames(), None)
        return f"the module called at {os.path.basename(place_of(caller))}" if caller else "a module"


def _not_the_programs() -> tuple[str, ...]:
    """The folders of torch and of devshim, whose plug-ins lie apart in a checkout."""
    packages = (sys.modules.get(name) for name in ("torch", "devshim", "devshim.patches", "devshim.backends"))
    return tuple(os.path.dirname(str(package.__file__)) + os.sep for package in packages if package)


def state_of(module: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers. A tied one appears under each of its names."""
    return {
        **dict(module.named_parameters(remove_duplicate=False)),
        **dict(module.named_buffers(remove_duplicate=False)),
    }


@contextlib.contextmanager
def swapped_state(module: nn.Module, state: Mapping[str, Tensor]) -> Iterator[None]:
    """As `torch.func.functional_call` does, which refuses to be traced."""
    with contextlib.ExitStack() as undo:
        for path, tensor in state.items():
            owner_path, _, name = path.rpartition(".")
            owner = module.get_submodule(owner_path)
            table: dict[str, Any] = owner._parameters if name in owner._parameters else owner._buffers
            undo.callback(table.__setitem__, name, table[name])
            table[name] = tensor
        yield


def _concrete(value: Any) -> Any:
    # int() would make Dynamo compile again for every other size.
    return value.node.hint if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) else value


def _is_weight(value: Any) -> bool:
    return isinstance(value, nn.Parameter) or getattr(value, "_dynamo_static_input_type", None) is not None


def _has_symbols(value: Any) -> bool:
    return isinstance(value, torch.SymInt) or (isinstance(value, Tensor) and any(map(_has_symbols, value.shape)))


def _is_setting(name: str, value: object) -> bool:
    return not name.startswith("_") and isinstance(value, int | float | str | tuple | list | None)


def _describe(value: Any) -> object:
    if not isinstance(value, Tensor):
        return type(value).__name__
    return (
        str(value.shape),
        str(value.stride()) if value.layout is torch.strided else value.layout,
        value.dtype,
        value.device,
    )
