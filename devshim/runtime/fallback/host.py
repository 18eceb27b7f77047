"""Runs an operator on the CPU for tensors that are on the device, and counts it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from devshim.core.state import state
from devshim.runtime.fallback import counter
from devshim.runtime.fallback.calls import Call, map_tensors, tensors_in
from devshim.runtime.sides import HOST_DEVICE

# These only allocate, move or describe values.
_NOT_COMPUTING = frozenset(
    """
    _to_copy copy_ clone resize_ resize_as_ empty_like new_empty new_empty_strided _local_scalar_dense is_same_size
    _unsafe_view _sparse_coo_tensor_with_dims_and_tensors _nnz sparse_dim dense_dim is_coalesced _coalesced_
    _has_compatible_shallow_copy_type
    """.split()
)


def on_host(call: Call, reason: str) -> Any:
    name = call.signature.name
    if name in _NOT_COMPUTING or torch.Tag.inplace_view in call.signature.operator.tags:
        return _run(call)
    with counter.on_cpu(name, reason):
        return _run(call)


def _run(call: Call) -> Any:
    interface, inputs = state.interface, set(map(id, call.inputs))
    hosts: dict[int, Tensor] = {}

    def to_host(tensor: Tensor) -> Tensor:
        if id(tensor) not in hosts:
            hosts[id(tensor)] = interface.download(tensor, values=id(tensor) in inputs)
        return hosts[id(tensor)]

    changes = {name: map_tensors(to_host, call.arguments[name]) for name in call.signature.tensors}
    stays = call.get("device") is not None and call.device.type != state.real_type
    if call.get("device") is not None and not stays:
        changes["device"] = HOST_DEVICE
    if call.get("dtype") is not None and not stays:
        changes["dtype"] = interface.stored_dtype(call.dtype)
    result = _compute(call, changes)

    written = {}
    for tensor in call.written():
        interface.write_back(tensor, hosts[id(tensor)])
        written[id(hosts[id(tensor)])] = tensor
    if stays:
        return result
    return map_tensors(lambda host: written[id(host)] if id(host) in written else interface.upload(host), result)


def _compute(call: Call, changes: dict[str, Any]) -> Any:
    try:
        return call.again(**changes)
    except RuntimeError as error:
        if "not implemented for 'Half'" not in str(error):
            raise
    # CUDA has float16 kernels that the CPU lacks.
    pairs = {id(host): (host, host.float()) for host in tensors_in(changes.values()) if host.dtype is torch.float16}
    widened = {name: map_tensors(lambda t: pairs.get(id(t), (t, t))[1], value) for name, value in changes.items()}
    result = call.again(**widened)
    narrow = {id(wide): state.interface.store(host, wide) for host, wide in pairs.values()}
    return map_tensors(lambda t: narrow.get(id(t), t.half() if t.dtype is torch.float32 else t), result)
