"""FP8 checkpoints in transformers 4, which has only Triton kernels for them. Version 5 expands the weights itself."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import Any

from devshim.core import scope
from devshim.core.logging import warn_or_raise
from devshim.core.patcher import Patcher
from devshim.core.state import state

_LAYERS = "transformers.integrations.finegrained_fp8"


def adapt(module: ModuleType, patcher: Patcher) -> None:
    if not state.backend.shares_host_memory:
        return
    original = module.FineGrainedFP8HfQuantizer.validate_environment

    @patcher.replace(module.FineGrainedFP8HfQuantizer, "validate_environment")
    def validate_environment(self: Any, *args: Any, **kwargs: Any) -> None:
        try:
            original(self, *args, **kwargs)
        except ValueError as error:
            if "compute capability" not in str(error) or not self.pre_quantized:
                raise
            warn_or_raise("FP8 weights are expanded for each matmul, and its input is not rounded to FP8")
            # Once it is rewritten, its `import triton` succeeds without Triton.
            scope.declare([], [_LAYERS])
            patcher.set(importlib.import_module(_LAYERS).FP8Linear, "forward", _forward)


def _forward(self: Any, input: Any) -> Any:
    """The weights stay in FP8, so the model takes the memory that it would on a GPU, and can be offloaded and saved."""
    from torch.nn import functional

    weight = self.weight.detach().float()
    if self.weight.element_size() == 1:
        height, width = self.block_size
        scales = self.weight_scale_inv.repeat_interleave(width, 1)[:, : weight.shape[1]]
        for rows, scale in zip(weight.split(height), scales.detach(), strict=True):
            rows.mul_(scale)
    bias = None if self.bias is None else self.bias.float()
    return functional.linear(input.float(), weight, bias).to(input.dtype)
