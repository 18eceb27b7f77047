"""Loading what was saved on a GPU. `torch.load` and its unpickler are not touched."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from devshim.patcher import Patcher
from devshim.plugins import Patch
from devshim.state import state

# Just ahead of torch's own entry for CUDA, which is 20.
_PRIORITY = 19


def _adapt(serialization: ModuleType, patcher: Patcher) -> None:
    import torch

    from devshim.runtime import moves, placement

    def place(storage: Any, device: Any) -> Any:
        return state.target.place_storage(storage, placement.device(device))

    def restore(storage: Any, location: str) -> Any:
        return place(storage, location) if placement.names_cuda(location) and placement.cuda_visible() else None

    entry = (_PRIORITY, lambda storage: None, restore)
    serialization.register_package(*entry)
    patcher.on_undo(lambda: serialization._package_registry.remove(entry))

    # For `map_location=lambda storage, location: storage.cuda(rank)`.
    for storage_class in (torch.UntypedStorage, torch.TypedStorage):

        @patcher.replace(storage_class, "cuda")
        def cuda(self: Any, device: Any = None, non_blocking: bool = False) -> Any:
            return place(self, moves.cuda_argument(device))


PATCH = Patch(after_import={"torch.serialization": _adapt})
