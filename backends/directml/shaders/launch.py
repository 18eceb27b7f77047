"""Compiles a shader and launches it on tensors. csrc/dispatch.c says how it gets into torch-directml's queue."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from devshim.core import cache
from devshim.core.logging import located

from .. import raw
from ..tensor_subclasses import dml_view
from . import library
from .library import ShaderError

_CONSTANTS = struct.Struct("16I")
_RECEIVER = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t)
MAX_GROUPS = 2**16 - 1


class Shader:
    def __init__(self, source: str) -> None:
        code = bytes.fromhex(cache.remembered(("shader", source), None, lambda: _compile(source).hex()))
        self._library = library.load()
        self._handle = self._library.devshim_create_shader(code, len(code))
        if not self._handle:
            raise MemoryError

    def __call__(
        self, groups: tuple[int, int], out: Tensor, inputs: Sequence[Tensor | None], constants: Sequence[int]
    ) -> None:
        """`out` is register u0, and the inputs follow. The first of several has the dtype of `out`, and a lone one not.

        All are tensors of DirectML's own, and none is empty. The shader gets the address of the first element.
        """
        carriers = _carriers(tuple([None if tensor is None else tensor.dtype for tensor in inputs]))
        heads = [None if tensor is None else dml_view(tensor, (1,), (1,)) for tensor in (out, *inputs)]
        settings = _CONSTANTS.pack(*constants, *[0] * (_CONSTANTS.size // 4 - len(constants)))
        registers = b"".join(carriers)
        self._library.devshim_begin(self._handle, registers, len(registers), len(carriers[0]), settings, *groups)
        try:
            for carried in carriers:
                first, *others = (heads[register] for register in carried)
                assert first is not None
                if not others:
                    raw.copy(first, heads[0])
                else:
                    carrier = raw.mul if first.dtype.is_floating_point else raw.bitwise_and
                    carrier(first, *others, out=heads[0] if carried is carriers[-1] else _unused_output(first.dtype))
        finally:
            result = self._library.devshim_end()
        if result:
            problem = f"DirectML did not take devshim's shader (0x{result & 0xFFFFFFFF:08X})"
            raise ShaderError(located(f"{problem}; update the GPU's driver, or run the program with --backend cpu"))


@functools.cache
def load(name: str, **macros: int) -> Shader:
    """The shader in csrc/ of that name."""
    folder, parts = Path(__file__).with_name("csrc"), [f"#define {macro} {value}" for macro, value in macros.items()]
    for file in ("half.hlsl", f"{name}.hlsl"):
        parts += [f'#line 1 "{file}"', (folder / file).read_text(encoding="ascii")]
    return Shader("\n".join(parts))


def _compile(source: str) -> bytes:
    """By Windows' own compiler, d3dcompiler_47.dll."""
    answer = bytearray()
    receive = _RECEIVER(lambda address, size: answer.extend(ctypes.string_at(address, size)))
    if result := library.load().devshim_compile(source.encode(), receive):
        messages = " ".join(answer.decode(errors="replace").strip("\0").split())
        raise ShaderError(f"the shader does not compile (0x{result & 0xFFFFFFFF:08X}): {messages}")
    return bytes(answer)


@functools.cache
def _carriers(dtypes: tuple[torch.dtype | None, ...]) -> list[bytes]:
    """The registers of each: one for a cast, or else two of one dtype. The last has the dtype of the output."""
    if len(dtypes) == 1:
        return [bytes([1])]
    registers: list[int] = []
    for dtype in reversed(dict.fromkeys(dtypes)):
        if dtype is not None:
            alike = [register for register, other in enumerate(dtypes, 1) if other is dtype]
            registers += alike + alike[: len(alike) % 2]
    return [bytes(registers[at : at + 2]) for at in range(0, len(registers), 2)]


@functools.cache
def _unused_output(dtype: torch.dtype) -> Tensor:
    return raw.empty((1,), dtype)
