"""Decides whether the shaders serve this GPU. They are tried in a child process, since a fault could end this one."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from devshim.core import cache
from devshim.core.logging import warn_once
from devshim.hardware import probe
from devshim.quantization import formats
from devshim.quantization.weight import PackedWeight

from .. import device, raw, transfer
from ..video_memory import Adapter
from . import arithmetic, library, matmul, rounding

_TRIAL = f"""
print("{probe.IMPORTING}")
import devshim, torch
devshim.patch(backend="directml", device={{}}, strict=False, profile=False, quiet=True)
from {__name__} import try_shaders
print("trying the shaders")
try_shaders()
"""
_INPUTS, _OUTPUTS, _GROUP = 576, 40, 64


@functools.cache
def shaders_work(adapter_name: str) -> bool:
    if failure := library.why_unavailable() or _failure(adapter_name):
        warn_once(f"quantized layers run as several of DirectML's operators, which is slower, since {failure}")
    rounding.is_enabled = not failure
    return not failure


def _failure(adapter_name: str) -> str:
    import psutil

    gpu = adapter_name, Adapter(adapter_name).driver_version()
    circumstances = gpu, cache.source_stamp(os.path.dirname(__file__))
    code, boot = _TRIAL.format(device.current().index), round(psutil.boot_time(), -2)
    verdict = probe.probe(code, {}, circumstances, boot=boot, again=False)
    return "" if verdict.works else f"the fused shaders failed their trial ({verdict.text})"


def try_shaders() -> None:
    """Raise unless each shader agrees with the CPU, between operators that write its input and read its result."""
    for describe in _samples():
        reference, weight = describe(lambda tensor: tensor), describe(transfer.upload)
        matrix = reference.rows(0, _OUTPUTS).double()
        for tokens, dtype, limit in ((1, torch.float16, 2e-3), (11, torch.float32, 1e-5)):
            x = torch.randn(tokens, _INPUTS).to(dtype)
            found = transfer.download(matmul.multiply(transfer.upload(x).neg(), weight).neg())
            expected = x.double() @ matrix.T
            if not (error := (found - expected).norm() / expected.norm()) < limit:
                raise ArithmeticError(f"the shader is wrong by {error:.2g} on a {weight.name} layer")
        print(weight.name, "works")  # A child that stays silent for too long is ended.
    _try_float16()


def _try_float16() -> None:
    wide = torch.randn(1001) * 2.0 ** torch.randint(-26, 17, (1001,))
    narrow = rounding.round_into(raw.empty(wide.shape, torch.float16), transfer.upload(wide))
    if not torch.equal(transfer.download(narrow), wide.half()):
        raise ArithmeticError("the shader does not round to the nearest float16")
    # Sums of whole numbers are exact in any order.
    x, weight, bias = (torch.randint(-200, 200, shape).half() for shape in ((9, 64), (33, 64), (33,)))
    product = matmul.multiply_dense(transfer.upload(x), transfer.upload(weight).t(), transfer.upload(bias))
    expected = torch.addmm(bias.float(), x.float(), weight.float().T).half()
    for name in ("add", "mul"):
        result = arithmetic.compute(name, product, transfer.upload(bias + 0.5), 1, None)
        if result is None or not torch.equal(transfer.download(result), getattr(torch, name)(expected, bias + 0.5)):
            raise ArithmeticError("the shaders' float16 arithmetic is wrong")


def _samples() -> Iterator[Callable[[Callable[[Tensor], Tensor]], PackedWeight]]:
    """For each shader, a function that makes a weight out of tensors that it has passed through `place`."""
    torch.manual_seed(0)
    groups = _INPUTS // _GROUP

    def integers(dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max, shape, dtype=dtype)

    def sample(kind: Callable[..., PackedWeight], *parts: object) -> Callable[..., PackedWeight]:
        return lambda place: kind(*(place(part) if isinstance(part, Tensor) else part for part in parts))

    scales, order = torch.rand(groups, _OUTPUTS).half() / 64, torch.randint(groups, (_INPUTS,), dtype=torch.int32)
    for bits in (4, 8):
        yield sample(formats.RowwiseWeight, integers(torch.int8, _OUTPUTS, _INPUTS * bits // 8), scales[0], bits)
        words = integers(torch.int32, _INPUTS * bits // 32, _OUTPUTS)
        zeros = integers(torch.int32, groups, _OUTPUTS * bits // 32)
        yield sample(formats.GptqWeight, words, scales, zeros, order, bits, _GROUP, "v1")
    words, zeros = (integers(torch.int32, rows, _OUTPUTS // 8) for rows in (_INPUTS, groups))
    yield sample(formats.AwqWeight, words, scales, zeros)
    codes, table = integers(torch.uint8, _OUTPUTS * _INPUTS // 2), torch.randn(16)
    nesting = integers(torch.uint8, _OUTPUTS * groups), torch.randn(formats.NESTED_BLOCK), torch.tensor(0.5)
    yield sample(formats.CodebookWeight, codes, torch.rand(2), table, _OUTPUTS, _INPUTS, _GROUP, *nesting)
