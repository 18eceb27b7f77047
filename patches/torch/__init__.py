"""torch's own API, outside `torch.cuda`."""

from importlib import import_module

from devshim.core.plugins import Patch

# They are applied in this order, after the backend's own changes to torch, and so wrap those.
_PARTS = """
    amp attention checkpoints collectives compile cpp_extension cuda_operators data_parallel distributed dtensor_random
    dynamo flex_attention fsdp nvidia_tools optimizers rng scatter_gather sync_batch_norm torchscript
"""
PATCH = Patch(parts=[import_module(f"{__name__}.{name}").PATCH for name in _PARTS.split()])
