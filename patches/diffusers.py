"""diffusers. Its modules that place a model are rewritten. This sees to its CUDA attention."""

from __future__ import annotations

import functools
import re
from types import ModuleType
from typing import Any

from devshim.core.logging import warn_once
from devshim.core.patcher import Patcher
from devshim.core.plugins import Patch
from devshim.core.rules import CHANGES, Rule
from devshim.core.state import state

_PLACING_MODELS = """
    hooks.group_offloading loaders models.model_loading_utils models.modeling_utils pipelines.pipeline_utils
    quantizers.bitsandbytes utils.torch_utils
"""
_INSTEAD = "diffusers uses PyTorch's own attention in place of"
_NEEDS_CUDA = re.compile("flash|sage|xformers|aiter|cudnn|efficient")
# From 0.44, the first only warns and calls the second.
_SWITCHES = "set_use_memory_efficient_attention_xformers", "_set_use_memory_efficient_attention_xformers"


def _make_xformers_optional(module: ModuleType, patcher: Patcher) -> None:
    def wrap(owner: type, name: str) -> None:
        original = getattr(owner, name)

        # The layer keeps its own processor, which computes the same and needs as little memory.
        @patcher.replace(owner, name)
        def switch(self: Any, use_memory_efficient_attention_xformers: bool, *args: Any, **kwargs: Any) -> None:
            if module.is_xformers_available() and not state.backend.emulates_cuda:
                original(self, use_memory_efficient_attention_xformers, *args, **kwargs)
            elif use_memory_efficient_attention_xformers:
                warn_once(f"{_INSTEAD} xformers")

    for owner in list(vars(module).values()):
        if isinstance(owner, type) and owner.__module__ == module.__name__:
            for name in vars(owner).keys() & _SWITCHES:
                wrap(owner, name)


def _adapt_backends(dispatch: ModuleType, patcher: Patcher) -> None:
    registry, plain = dispatch._AttentionBackendRegistry, dispatch.AttentionBackendName.NATIVE
    tables = registry._backends, registry._constraints, registry._supported_arg_names
    original_check = dispatch._check_attention_backend_requirements

    def can_run(backend: Any) -> bool:
        try:
            original_check(backend)
        except RuntimeError:
            return False
        return not state.backend.emulates_cuda

    @patcher.replace(dispatch, "_check_attention_backend_requirements")
    def check(backend: Any) -> None:
        if not _NEEDS_CUDA.search(backend.value) or can_run(backend):
            original_check(backend)
            return
        warn_once(f"{_INSTEAD} its {backend.value!r} backend")
        for table in tables:
            patcher.on_undo(functools.partial(table.__setitem__, backend, table[backend]))
            table[backend] = table[plain]

    if original_download := getattr(dispatch, "_maybe_download_kernel_for_backend", None):

        @patcher.replace(dispatch, "_maybe_download_kernel_for_backend")
        def download(backend: Any) -> None:
            if tables[0].get(backend) is not tables[0][plain]:
                original_download(backend)


PATCH = Patch(
    device_aware=["diffusers"],
    rewrites=[f"diffusers.{name}" for name in _PLACING_MODELS.split()],
    after_import={
        "diffusers.models.attention": _make_xformers_optional,
        "diffusers.models.attention_processor": _make_xformers_optional,
        "diffusers.models.attention_dispatch": _adapt_backends,
    },
    rules=[
        Rule(
            CHANGES,
            "becomes PyTorch's own attention",
            names=".enable_xformers_memory_efficient_attention .set_attention_backend",
        )
    ],
)
