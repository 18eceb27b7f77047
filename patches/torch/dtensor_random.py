"""Random DTensors. On a mesh of CPUs torch gives every rank the same numbers, so each shard of a weight is a copy."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from devshim.core.patcher import Patcher
from devshim.core.plugins import Patch
from devshim.core.state import state


class _ShardSeeds:
    """torch's RNG tracker, as on CUDA: shards differ, and replicas agree. A CPU generator has no offset to move."""

    distribute_region_enabled = True

    def __init__(self, mesh: Any, run_state_sync: bool = True) -> None:
        import torch.distributed as dist

        if run_state_sync:
            shared = state.interface.generator.get_state()
            dist.broadcast(shared, 0)
            state.interface.generator.set_state(shared)

    def _manual_seed(self, seed: int) -> None:
        state.interface.generator.manual_seed(seed)

    @contextlib.contextmanager
    def _distribute_region(self, spec: Any, generator: Any = None) -> Iterator[None]:
        import torch
        from torch.utils._python_dispatch import _disable_current_modes

        # The operator on the local shard may draw from either.
        both: Any = torch.default_generator, state.interface.generator
        with _disable_current_modes():
            # The dispatcher hands on another object for the same generator.
            source = both[1] if generator is None or generator._cdata == both[0]._cdata else generator
            seed = int(torch.randint(2**62, (), generator=source, device="cpu")) + _shard_number(spec)
            before = [each.get_state() for each in both]
        for each in both:
            each.manual_seed(seed)
        try:
            yield
        finally:
            for each, saved in zip(both, before, strict=True):
                each.set_state(saved)


def _shard_number(spec: Any) -> int:
    number = 0
    for placement, size, at in zip(spec.placements, spec.mesh.shape, spec.mesh.get_coordinate(), strict=True):
        if not (placement.is_replicate() or placement.is_partial()):
            number = number * size + at
    return number


def _adapt(random: ModuleType, patcher: Patcher) -> None:
    if not state.backend.shares_host_memory:
        return
    original = random.is_rng_supported_mesh

    def is_rng_supported_mesh(device_mesh: Any) -> bool:
        # A program that never asks for CUDA keeps the numbers that it has without devshim.
        return (state.cuda_requested and device_mesh.device_type == "cpu") or bool(original(device_mesh))

    patcher.set(random, "OffsetBasedRNGTracker", _ShardSeeds)
    patcher.on_undo(lambda: setattr(random, "_rng_tracker", None))
    for module in filter(None, (random, sys.modules.get(f"{random.__package__}._dispatch"))):
        patcher.set(module, "is_rng_supported_mesh", is_rng_supported_mesh)


PATCH = Patch(after_import={"torch.distributed.tensor._random": _adapt, "torch.distributed._tensor.random": _adapt})
