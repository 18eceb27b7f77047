"""`torch.compile` goes to devshim's router, unless it names a backend that needs no help."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from devshim.patcher import Patcher
from devshim.plugins import Patch
from devshim.state import state

# Each needs NVIDIA, a compiler or a package that may be absent, or has gone from torch.
_IN_DOUBT = frozenset(
    """
    inductor cudagraphs aot_cudagraphs tensorrt torch_tensorrt torch_tensorrt_backend fx2trt onnx2tensorrt
    onnxrt onnxrt_cuda onnxrt_cpu nvfuser aot_nvfuser nvprims_nvfuser nvprims_aten aot_ts_nvfuser ts_nvfuser
    tvm openxla openxla_eval torchxla_trace_once ts aot_ts ipex hidet
    """.split()
)


def _adapt(torch: ModuleType, patcher: Patcher) -> None:
    if state.target.device.type not in ("cpu", "cuda"):
        return  # Dynamo cannot trace its tensors, so its backend has a `torch.compile` of its own.
    native = torch.compile

    @patcher.replace(torch, "compile")
    def compile(*args: Any, backend: Any = None, **kwargs: Any) -> Any:
        from devshim.router.backend import devshim
        from devshim.router.named import Named

        if backend is None:
            chosen = getattr(torch.compiler, "get_default_backend", lambda: "inductor")()
            backend = devshim if chosen == "inductor" else chosen
        return native(
            *args, backend=Named(backend) if isinstance(backend, str) and backend in _IN_DOUBT else backend, **kwargs
        )


PATCH = Patch(after_import={"torch": _adapt})
