"""DataParallel and DistributedDataParallel on one device that torch does not know as a GPU."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

from devshim.patcher import Patcher
from devshim.plugins import Patch
from devshim.rules import WORKS, Rule
from devshim.state import state

from ._calls import Arguments, wrap_call


def _adapt(parallel: ModuleType, patcher: Patcher) -> None:
    if state.target.emulates_cuda:
        _adapt_data_parallel(parallel, patcher)
        wrap_call(patcher, parallel.DistributedDataParallel, "__init__", _init_distributed)


def _on_device(inputs: Any) -> Any:
    import torch
    from torch.utils._pytree import tree_map_only

    if state.target.device.type == "cpu":
        return inputs
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(state.target.device), inputs)


def _adapt_data_parallel(parallel: ModuleType, patcher: Patcher) -> None:
    import torch

    from devshim.runtime import placement

    wrapper = parallel.DataParallel
    native_init, native_forward = wrapper.__init__, wrapper.forward

    @patcher.replace(wrapper, "__init__")
    def init(self: Any, module: Any, device_ids: Any = None, output_device: Any = None, dim: int = 0) -> None:
        if not placement.cuda_visible():
            native_init(self, module, device_ids, output_device, dim)
            return
        torch.nn.Module.__init__(self)
        self.module, self.dim = module, dim
        self.device_ids = [state.current_index]
        self.output_device = state.current_index
        self.src_device_obj = torch.device("cuda", state.current_index)
        # As with one real GPU. On the CPU nothing need move, and a CPU program has not asked for CUDA.
        if state.target.device.type != "cpu":
            module.cuda()

    @patcher.replace(wrapper, "forward")
    def forward(self: Any, *inputs: Any, **kwargs: Any) -> Any:
        if not self.device_ids:
            return native_forward(self, *inputs, **kwargs)
        return self.module(*_on_device(inputs), **_on_device(kwargs))

    def get_state(self: Any) -> dict[str, Any]:
        # With no ids it calls its module directly, so the pickle also runs without devshim.
        return {**vars(self), "device_ids": []}

    patcher.set(wrapper, "__getstate__", get_state)

    @patcher.replace(parallel, "data_parallel")
    def data_parallel(
        module: Any,
        inputs: Any,
        device_ids: Any = None,
        output_device: Any = None,
        dim: int = 0,
        module_kwargs: Any = None,
    ) -> Any:
        arguments = inputs if isinstance(inputs, tuple) else () if inputs is None else (inputs,)
        return module(*_on_device(arguments), **_on_device(module_kwargs or {}))


def _init_distributed(arguments: Arguments, init: Callable[[], None]) -> None:
    # torch refuses these for a module that is not on a GPU. Their one effect is to move the inputs.
    arguments.pop("output_device", None)
    moves_inputs = arguments.pop("device_ids", None) and state.target.device.type != "cpu"
    init()
    if moves_inputs:
        arguments["self"].register_forward_pre_hook(lambda module, *inputs: _on_device(inputs), with_kwargs=True)


PATCH = Patch(
    after_import={"torch.nn.parallel": _adapt},
    rules=[
        Rule(
            WORKS,
            "runs on the devices that there are",
            names="""
                torch.nn.DataParallel torch.nn.parallel.DataParallel torch.nn.parallel.data_parallel
                torch.nn.parallel.DistributedDataParallel torch.nn.parallel.distributed.DistributedDataParallel
            """,
        )
    ],
)
