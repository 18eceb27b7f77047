"""What Triton gets in place of its `CompiledKernel`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from devshim.core.state import state
from devshim.custom_kernels.triton import engines, faults, front_end, pointers, races
from devshim.custom_kernels.triton.arguments import Binder, Engine, Grid
from devshim.runtime.cuda import graphs
from devshim.runtime.fallback import counter


class HostKernel:
    # Programs divide by the registers and the shared memory to work out how many blocks fit a multiprocessor.
    n_regs, n_spills, n_max_threads = 32, 0, 1024
    function = packed_metadata = None

    def __init__(self, source: Any, options: dict[str, Any] | None) -> None:
        parsed = front_end.parse_options(options)
        self._module, text = front_end.translate(source, parsed)
        self._bind = Binder(self._module, list(source.signature.values()))
        self.src, self.name, self.hash, self.asm = source, self._module.name, source.hash(), {"ttir": text}
        self.metadata = SimpleNamespace(**vars(parsed), name=self.name, shared=1024, target=front_end.TARGET)

    @functools.cached_property
    def _engine(self) -> Engine:
        """Built at the first launch, as a program may warm up kernels that it never uses."""
        return engines.choose(self._module, self.metadata.enable_fp_fusion)

    def _init_handles(self) -> None:
        """Programs call this before they read `n_regs`."""

    def launch_metadata(self, *arguments: Any) -> None:
        """It is only for Triton's profiler."""

    def run(self, x: int, y: int, z: int, *rest: Any) -> None:
        """Six things that concern a GPU come between the grid and the arguments."""
        self._launch((x, y, z), rest[6:])

    def __getitem__(self, grid: Sequence[int]) -> Callable[..., None]:
        return lambda *arguments, stream=None: self._launch((*grid, 1, 1)[:3], arguments)

    def _launch(self, grid: Sequence[int], arguments: Sequence[Any]) -> None:
        x, y, z = map(operator.index, grid)
        if x <= 0 or y <= 0 or z <= 0:
            return
        if state.backend.makes_host_copies:
            self._launch_on_copies((x, y, z), arguments)
        elif graphs.is_current_stream_capturing():
            self._capture((x, y, z), arguments)
        else:
            self._engine((x, y, z), self._bind(arguments))

    @functools.cached_property
    def _written(self) -> set[int]:
        return pointers.written(self._module)

    @functools.cached_property
    def _narrow(self) -> set[int]:
        return pointers.narrow(self._module)

    def _launch_on_copies(self, grid: Grid, arguments: Sequence[Any]) -> None:
        """The device's own operators would not do: a kernel needs addresses, shifts and bit casts."""
        engine, tensors = self._engine, self._bind.tensors(arguments)
        if self._module.makes_pointers() or self._bind.has_bare_address(arguments):
            raise faults.needs_addresses(self.name)
        if any(tensors[at] is not None and state.interface.may_have_widened(tensors[at]) for at in self._narrow):
            raise faults.needs_bfloat16_bits(self.name)
        positions = [position for position, tensor in enumerate(tensors) if tensor is not None]
        written = [at for at, position in enumerate(positions) if position in self._written]

        def launch(*given: torch.Tensor) -> None:
            with (
                counter.on_cpu(f"the Triton kernel {self.name}", "the device cannot run Triton"),
                state.interface.host_copies(given, written) as copies,
            ):
                engine(grid, self._bind(arguments, dict(zip(positions, copies, strict=True))))

        given = [tensors[position] for position in positions]
        if graphs.is_current_stream_capturing():
            graphs.capture_call(launch, given, {}, [given[at] for at in written])
        else:
            launch(*given)

    def _capture(self, grid: Grid, arguments: Sequence[Any]) -> None:
        """The launch also runs now, so that later operators get valid input, if what it writes can be put back."""
        bound, tensors = self._bind(arguments), self._bind.tensors(arguments)
        written = [tensors[position] for position in self._written]
        runs_now = (
            not self._module.makes_pointers()
            and all(tensor is not None for tensor in written)
            and sum(tensor.untyped_storage().nbytes() for tensor in written) <= races.LARGEST_COPY
        )
        with torch._C._DisableTorchDispatch():
            saved = [_all_bytes(tensor) for tensor in written if runs_now]
        # The tensors are given only so that the graph keeps their memory.
        graphs.capture_call(lambda *kept: self._engine(grid, bound), tensors, {}, saved, runs_now)


def _all_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage())
