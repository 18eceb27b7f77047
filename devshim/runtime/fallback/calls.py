"""One call of an operator, with its arguments by name."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from devshim.core.state import state
from devshim.runtime.sides import HOST_DEVICE
from devshim.runtime.signatures import Signature, signature

NUMBERS = (int, float, complex)
_SEQUENCES = (list, tuple)


class Call:
    """`call.dim` is the argument `dim`, whether it was given by position, by name or not at all."""

    def __init__(self, signature: Signature, arguments: dict[str, Any]) -> None:
        self.signature, self.arguments = signature, arguments
        self.inputs = tensors_in([arguments[name] for name in signature.inputs])
        self.outputs = tensors_in([arguments[name] for name in signature.results])

    @classmethod
    def of(cls, signature: Signature, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Call:
        return cls(signature, signature.bind(args, kwargs))

    def __getattr__(self, name: str) -> Any:
        try:
            return self.arguments[name]
        except KeyError:
            raise AttributeError(f"{self.signature.operator} has no argument {name!r}") from None

    def written(self) -> list[Tensor]:
        """The outputs, and whatever else the operator changes."""
        return tensors_in([self.arguments[name] for name in self.signature.written])

    def get(self, name: str) -> Any:
        """For an argument that only some overloads have."""
        return self.arguments.get(name)

    def again(self, /, **changes: Any) -> Any:
        """Call the operator with some arguments changed. Other repairs then get their turn."""
        return self.run(self.signature.operator, changes)

    def run_original(self, /, **changes: Any) -> Any:
        """Call the device's own kernel."""
        interface = state.interface
        if changes:
            changes = {name: map_tensors(interface.kernel_operand, value) for name, value in changes.items()}
        with interface.kernel_scope:
            return self.run(functools.partial(self.signature.operator._op_dk, interface.dispatch_key), changes)

    def has_bare_numbers(self) -> bool:
        return any(isinstance(self.arguments[name], NUMBERS) for name in self.signature.inputs)

    def run(self, function: Callable[..., Any], changes: Mapping[str, Any]) -> Any:
        signature, arguments = self.signature, {**self.arguments, **changes}
        if not signature.takes_numbers:
            for name in signature.inputs:
                if isinstance(arguments[name], NUMBERS):
                    arguments[name] = self._as_tensor(arguments[name], arguments)
        return function(
            *[arguments[name] for name in signature.positional],
            **{name: arguments[name] for name in signature.keywords},
        )

    def _as_tensor(self, number: Any, arguments: Mapping[str, Any]) -> Tensor:
        # A number that torch had wrapped in a tensor reaches Python bare, and few operators take it back so.
        others = tensors_in([arguments[name] for name in self.signature.inputs if name != "condition"])
        dtype = torch.result_type(others[0], number) if others else torch.result_type(number, number)
        return torch.scalar_tensor(number, dtype=dtype, device=HOST_DEVICE)


def run_original(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The device's own kernel, for a repair that knows its arguments to be fit for it."""
    return Call.of(signature(operator), map_tensors(state.interface.kernel_operand, args), kwargs).run_original()


def tensors_in(values: Any) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, _SEQUENCES):
            found += tensors_in(value)
    return found


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, _SEQUENCES):
        mapped = [map_tensors(function, item) for item in value]
        return mapped if isinstance(value, list) else tuple(mapped)
    return function(value) if isinstance(value, Tensor) else value
