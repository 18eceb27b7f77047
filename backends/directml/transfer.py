"""Exact copies to, from and on the device.

DirectML's own `copy_` does not broadcast an upload, ignores the dtype and the memory of a
download's destination, and cuts int64 to 32 bits on most of its paths.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from . import device, float16, known_values, raw
from .device import CPU, aten
from .shaders import rounding
from .tensor_subclasses import HostTensor, OffsetView, dml_destination, dml_tensor, storage_up_to

# Taking bytes apart needs 24 times their memory.
_MAX_BYTES_TAKEN_APART = 2**23


def _dml_copy(source: Tensor, target: Tensor) -> Tensor:
    with device.inside_kernel:
        result = raw.copy(dml_tensor(source), dml_destination(target))
    known_values.forget(target)
    return result


def _upload_into(target: Tensor, host: Tensor, owner: Tensor) -> None:
    def transfer() -> Tensor:
        if host.numel() == 1 and host.itemsize >= 4 and not isinstance(target, OffsetView):
            # DirectML would fill the whole buffer, of which `target` may be only the start.
            _copy_whole(target, _one_element(host))
        else:
            _dml_copy(host, target)
        return host

    known_values.remember(target, transfer, owner)


def _one_element(host: Tensor) -> Tensor:
    if host.is_floating_point():
        return _dml_copy(host, raw.empty(host.shape, host.dtype))
    return _integer(int(host), host.shape, host.dtype)


@functools.lru_cache(maxsize=128)
def _integer(value: int, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Each layer of a model comes up with the same positions and counts."""
    return _dml_copy(torch.full(shape, value, dtype=dtype, device=CPU), raw.empty(shape, dtype))


def download(tensor: Tensor) -> Tensor:
    """The values on the CPU, which may be the tensor's own memory."""
    if isinstance(tensor, HostTensor):
        if tensor.mirror is not None:
            tensor.mirror.copy.copy_(download(tensor.mirror.original))
        return tensor.host
    if not device.holds(tensor):
        return tensor
    host = torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU)
    if (known := known_values.look_up(tensor)) is not None:
        return host.copy_(known)
    return known_values.remember(tensor, lambda: _dml_copy(tensor, host), tensor) if tensor.numel() else host


def upload(host: Tensor) -> Tensor:
    """A result of the CPU's, as a tensor on the device."""
    if host.is_sparse or (host.dtype not in device.DTYPES and host.dtype is not torch.bfloat16):
        return HostTensor(host)
    return copy_(torch.empty(host.shape, dtype=host.dtype, device=device.current()), host)


def write_back(tensor: Tensor, host: Tensor) -> None:
    """Make a tensor show what the CPU wrote to `host`, which came from `download`."""
    if isinstance(tensor, HostTensor):
        tensor.follow_host_shape()
        if tensor.mirror is not None:
            copy_(tensor.mirror.original, tensor.mirror.copy)
    elif tensor is not host:
        store(tensor, host)


def store(out: Tensor, value: Tensor) -> Tensor:
    """Put a result in an `out=` argument."""
    if out is value:
        return out
    if out.shape != value.shape:
        out.resize_(value.shape)
    return copy_(out, value)


def copy_(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if not isinstance(source, Tensor):
        return target.fill_(source)
    if source.is_meta:
        raise NotImplementedError("Cannot copy out of meta tensor; no data!")
    if source.dim() > target.dim() and source.numel() == target.numel() == 1:
        source = source.reshape(target.shape)  # DirectML's own kernels read a count so.
    if isinstance(target, HostTensor) or not device.holds(target):
        write_back(target, download(target).copy_(download(source)))
    elif not target.numel():
        source.expand(target.shape)  # The shapes must still agree.
    elif target.dim() > device.MAX_DIMENSIONS:
        _copy_with_fewer_dimensions(target, source)
    elif isinstance(source, HostTensor) or source.is_cpu:
        _copy_from_host(target, download(source))
    elif known_values.fits(target) and (known := known_values.look_up(source)) is not None:
        _copy_from_host(target, known)
    else:
        _copy_on_device(target, source if source.shape == target.shape else source.expand(target.shape))
    return target


def _copy_with_fewer_dimensions(target: Tensor, source: Tensor) -> None:
    if isinstance(source, HostTensor) or source.is_cpu:
        flat = download(source).expand(target.shape).reshape(-1)
        if target.is_contiguous():
            _copy_from_host(target.view(-1), flat)
            return
        source = upload(flat.to(target.dtype)).view(target.shape)
    source = source.expand(target.shape)
    # Neighbouring dimensions merge where both tensors step through them evenly.
    sizes: list[int] = []
    outer = (0, 0)
    for size, *strides in zip(target.shape, target.stride(), source.stride(), strict=True):
        if size > 1:
            merges = sizes and outer == (strides[0] * size, strides[1] * size)
            sizes.append(sizes.pop() * size if merges else size)
            outer = (strides[0], strides[1])
    target, source = target.view(sizes), source.view(sizes)
    if len(sizes) <= device.MAX_DIMENSIONS:
        copy_(target, source)
        return
    shortest = sizes.index(min(sizes))
    for part, values in zip(target.unbind(shortest), source.unbind(shortest), strict=True):
        copy_(part, values)


def _copy_from_host(target: Tensor, host: Tensor) -> None:
    if host.dtype is not target.dtype or host.shape != target.shape or host.is_neg() or not host.is_contiguous():
        host = torch.empty(target.shape, dtype=target.dtype, device=CPU).copy_(host)
    if host.dtype is not torch.int64 or _is_whole(target):
        _upload_into(target, host, target)
        return
    storage = storage_up_to(target)
    values = download(storage)
    values.as_strided(target.shape, target.stride(), target.storage_offset()).copy_(host)
    _upload_into(storage, values, target)


def _is_whole(target: Tensor) -> bool:
    """A write to any other tensor goes by way of 32 bits."""
    return not isinstance(target, OffsetView) and target.is_contiguous()


def _copy_on_device(target: Tensor, source: Tensor) -> None:
    wanted, given = target.dtype, source.dtype
    # DirectML would convert to and from bool and uint8 on the CPU.
    if given is torch.bool and wanted is not torch.bool:
        _copy_on_device(target, torch.where(source, raw.constant(1, wanted), raw.constant(0, wanted)))
    elif wanted is torch.bool and given is not torch.bool:
        _dml_copy(source != 0, target)
    elif given is torch.uint8 and wanted.itemsize > 1 and source.numel() <= _MAX_BYTES_TAKEN_APART:
        _copy_on_device(target, _sum_of_bits(source))
    elif wanted in (torch.int8, torch.int16) and given.itemsize > wanted.itemsize and given in device.INTEGERS:
        _dml_copy(_wrapped(source, torch.iinfo(wanted).min), target)
    elif wanted is torch.int64:
        _copy_64_bits(target, source)
    elif wanted is torch.float16 and given.itemsize > 1 and given is not torch.float16:
        _round_to_float16(target, dml_tensor(source.float().contiguous()))
    else:
        _dml_copy(source, target)


def _round_to_float16(target: Tensor, wide: Tensor) -> None:
    if rounding.takes(target) and not float16.casts_are_exact():
        rounding.round_into(target, wide)
    else:
        _dml_copy(float16.ready_to_cast(wide), target)


def _wrapped(integers: Tensor, least: int) -> Tensor:
    """For a narrower type, where DirectML's cast would give the nearest number and not the low bits."""
    half, mask, minus_half = (raw.constant(number, torch.int32) for number in (-least, -2 * least - 1, least))
    return ((integers.int() + half) & mask) + minus_half


@functools.cache
def _bits(dtype: torch.dtype) -> Tensor:
    return upload(torch.tensor([1 << place for place in range(8)], dtype=dtype, device=CPU))


def _sum_of_bits(source: Tensor) -> Tensor:
    """To DirectML, a uint8 is also a condition."""
    bits = torch.bitwise_and(source.reshape(-1, 1), _bits(torch.uint8))
    worths = raw.where(bits, _bits(torch.float16), raw.constant(0, torch.float16))
    return raw.sum(worths, [1], out=raw.empty([len(worths)], torch.float16)).view(source.shape)


def _copy_64_bits(target: Tensor, source: Tensor) -> None:
    if not _is_whole(target):
        _copy_from_host(target, download(source))
    else:
        _copy_whole(target, source)


def _copy_whole(target: Tensor, source: Tensor) -> None:
    if source.dtype is torch.int64:
        # Unlike a copy, this keeps every bit.
        source = dml_tensor(source)
        aten.bitwise_or.Tensor_out._op_dk(device.KEY, source, source, out=target)
        known_values.forget(target)
    else:
        _dml_copy(source, target)
