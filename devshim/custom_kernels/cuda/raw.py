"""Kernels that are compiled from a string and launched by name, as with NVRTC."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Sequence

from devshim.core.logging import located, place
from devshim.errors import DevshimError

from .build import Build

_ENTRY = """
extern "C" __attribute__((visibility("default")))
const char* devshim_launch_{index}(const unsigned* sizes, void** arguments, size_t count) {{
  return devshim::launch_from_c(&{name}, sizes, arguments, count);
}}
"""
# No parameter is larger. CUDA reads as many bytes as the kernel declares, whatever the caller meant.
_PARAMETER_BYTES = 4096


class RawLibrary:
    """`names` are those of kernels, or expressions such as `scale<float>`. It is built at the first launch."""

    def __init__(self, code: str, names: Sequence[str], options: Sequence[str]) -> None:
        self.names = list(names)
        entries = "".join(_ENTRY.format(index=index, name=name) for index, name in enumerate(names))
        # Messages count lines in the string, and say where the program made it.
        path = os.path.abspath(" line ".join(place().rsplit(":", 1)) + ".cu")
        self._build = Build(names[0], {path: f"{code}\n#include <devshim/raw.h>\n{entries}"}, (), options)

    @functools.cached_property
    def _library(self) -> ctypes.CDLL:
        return ctypes.CDLL(self._build.library())

    def launch(
        self, name: str, grid: Sequence[int], block: Sequence[int], shared: int, values: Sequence[bytes]
    ) -> None:
        entry = self._library[f"devshim_launch_{self.names.index(name)}"]
        entry.restype = ctypes.c_char_p
        sizes = (ctypes.c_uint * 7)(*(*grid, 1, 1)[:3], *(*block, 1, 1)[:3], shared)
        buffers = [ctypes.create_string_buffer(value, _PARAMETER_BYTES) for value in values]
        addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, buffers))
        if error := entry(sizes, addresses, ctypes.c_size_t(len(values))):
            raise DevshimError(located(f"{name}: {os.fsdecode(error)}"))
