"""Tensors that share memory share it in a `copy.deepcopy` too. As on CUDA, Parameters do not."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from devshim.core.patcher import Patcher

from .saved_views import buffer_of
from .tensor_subclasses import HostTensor, OffsetView, WrapperTensor, dml_view, set_data, storage_up_to


@dataclass
class _Buffer:
    # Keeping the original keeps another buffer from getting its address.
    original: Tensor
    values: Tensor
    views: list[Tensor] = field(default_factory=list)


def install(patcher: Patcher) -> None:
    for kind in (Tensor, WrapperTensor):
        _keep_sharing(patcher, kind)


def _keep_sharing(patcher: Patcher, kind: type[Tensor]) -> None:
    original = kind.__deepcopy__

    @patcher.replace(kind, "__deepcopy__")
    def deepcopy(self: Tensor, memo: dict[Any, Any]) -> Any:
        is_on_host = isinstance(self, HostTensor) and self.mirror is None
        if isinstance(self, nn.Parameter) or not self.is_leaf or not (is_on_host or buffer_of(self)):
            return original(self, memo)  # type: ignore[no-untyped-call]
        made = HostTensor(copy.deepcopy(self.host, memo)) if isinstance(self, HostTensor) else _view_of_copy(self, memo)
        memo[id(self)] = made
        made.requires_grad_(self.requires_grad).grad = copy.deepcopy(self.grad, memo)
        own = {name: value for name, value in vars(self).items() if name not in vars(made)}
        vars(made).update(copy.deepcopy(own, memo))
        return made


def _view_of_copy(tensor: Tensor, memo: dict[Any, Any]) -> Tensor:
    """DirectML keeps no size for a buffer, so a later tensor may reach further. The earlier ones then move."""
    seen = [tensor, tensor.root] if isinstance(tensor, OffsetView) else [tensor]
    longest, key = max((storage_up_to(each.detach()) for each in seen), key=len), (__name__, buffer_of(tensor))
    if key not in memo:
        memo[key] = _Buffer(longest, longest.clone())
    elif len(longest) > len(memo[key].values):
        memo[key].values = longest.clone()
        for view in memo[key].views:
            if isinstance(view, OffsetView):
                view.root = memo[key].values
            else:
                set_data(view, dml_view(memo[key].values, view.shape, view.stride()))
    made: Tensor = memo[key].values.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()
    memo[key].views.append(made)
    return made
