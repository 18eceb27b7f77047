"""Adapts torch, once it is imported, and switches rewritten code on."""

from __future__ import annotations

import torch

from devshim import runtime
from devshim.patcher import Patcher
from devshim.runtime import answering, dispatcher, factories, moves, placement, views
from devshim.state import state


def install(patcher: Patcher) -> None:
    patcher.on_undo(dispatcher.kernels_in_front.clear)
    target = state.target
    state.real_type = target.device.type
    placement.watched_dtypes.update(target.watched_dtypes)
    patcher.on_undo(placement.reset)
    moves.install(patcher)
    factories.install(patcher)

    helpers = {
        placement: "device device_name mark_host dtype pinning keywords callee",
        views: "view",
        factories: "unwrapped",
    }
    if target.emulates_cuda:
        from devshim.cuda import namespace, tensor_types

        _hide_unused_gpus(patcher)
        tensor_types.install(patcher)
        views.install(patcher, {**namespace.overrides(), **target.view_overrides()}, namespace.substitute)
        helpers[answering] = "asked unless_denied reanswer operands as_host as_cuda_type compare answer_for_caller"
        patcher.set(runtime, "view_unless_rocm", views.view)
        patcher.on_undo(answering.remembered.cache_clear)
    else:
        views.install(patcher, target.view_overrides(), lambda module, attribute, real: real)
        patcher.set(runtime, "compare", answering.compare_mapped)
    for module, names in helpers.items():
        for name in names.split():
            patcher.set(runtime, name, getattr(module, name))
    target.install(patcher)


def _hide_unused_gpus(patcher: Patcher) -> None:
    """torch may list a GPU that does not work, or was not chosen. Libraries that ask it must not take that one."""
    if torch.version.cuda or torch.version.hip:
        # Each gets a function of its own, as Dynamo knows them by identity.
        patcher.replace(torch.cuda, "is_available")(lambda: False)
        patcher.replace(torch.cuda, "device_count")(lambda: 0)
