"""Programs that allow only CUDA's fused attention kernels still get attention."""

from __future__ import annotations

from types import ModuleType

from devshim.patcher import Patcher
from devshim.plugins import Patch
from devshim.state import state


def _adapt(torch: ModuleType, patcher: Patcher) -> None:
    if not state.target.emulates_cuda:
        return
    native = torch._C._set_sdp_use_math

    # sdp_kernel, sdpa_kernel and enable_math_sdp all end here.
    @patcher.replace(torch._C, "_set_sdp_use_math")
    def set_sdp_use_math(enabled: bool) -> None:
        native(True)  # It is the last resort, used only where no allowed kernel can serve.


PATCH = Patch(after_import={"torch": _adapt})
