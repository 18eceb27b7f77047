"""Seeds and RNG states. The device may draw from the host's own generator."""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from typing import Any

import torch

from devshim.notices import say_once
from devshim.state import state

# A CUDA state is a seed and an offset. Before torch 2.1, 800 unused bytes came first.
_CUDA_STATE_SIZES = (16, 816)


def manual_seed(seed: int) -> None:
    generator, seeded = state.target.generator(), torch.Generator().manual_seed(int(seed))
    if generator is torch.default_generator:
        # After torch.manual_seed(n), a device that has drawn nothing is at the start of n already.
        unused = not state.cuda_requested and generator.initial_seed() == seeded.initial_seed()
        if unused or torch.equal(generator.get_state(), seeded.get_state()):
            return
        _say_host_is_reseeded()
    generator.manual_seed(int(seed))


def seed() -> None:
    if state.target.generator() is torch.default_generator:
        _say_host_is_reseeded()
    state.target.generator().seed()


def _say_host_is_reseeded() -> None:
    from devshim.runtime.call_sites import seeds_host_next

    if not seeds_host_next():
        say_once("seeding CUDA also reseeds random draws on the host, as the two share one generator here")


def initial_seed() -> int:
    return state.target.generator().initial_seed()


def get_rng_state(device: Any = "cuda") -> torch.Tensor:
    return state.target.generator().get_state()


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state() for _ in range(state.target.count())]


def set_rng_state(new_state: torch.Tensor, device: Any = "cuda") -> None:
    new_state = new_state.cpu()
    if new_state.numel() not in _CUDA_STATE_SIZES:
        state.target.generator().set_state(new_state)
        return
    say_once(
        "an RNG state from a real GPU cannot be resumed here, so it reseeds the generator, which the "
        "host shares; the draws repeat from run to run, but are not the GPU's"
    )
    state.target.generator().manual_seed(zlib.crc32(bytes(new_state.tolist())))


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for new_state in list(new_states)[: state.target.count()]:
        set_rng_state(new_state)


manual_seed_all, seed_all = manual_seed, seed
