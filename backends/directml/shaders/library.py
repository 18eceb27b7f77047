"""Finds and loads the C library that records shaders. This imports no torch, so that `devshim report` can ask."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import sys
from ctypes import c_char_p, c_size_t, c_uint, c_void_p
from importlib import metadata
from pathlib import Path

_INTERFACE_VERSION = 2
PATH = Path(__file__).with_name("devshim_directml.dll")
# The library changes DirectML's method tables, and relies on how torch-directml calls them. These were checked.
_TORCH_DIRECTML = "0.2.5.dev240914"
_DIRECTML_SHA256 = "5ab77cc5db8e1544d386fd28586598317da8dcbef098fb86d8d8a60e739e0e5d"


class ShaderError(RuntimeError):
    """Says why a shader cannot run."""


def why_unavailable() -> str:
    if sys.platform != "win32":
        return "the fused shaders need Windows itself, not WSL2"
    if not PATH.exists():
        return "devshim was installed without its shader library; install its wheel for Windows"
    if (
        metadata.version("torch-directml") != _TORCH_DIRECTML
        or hashlib.sha256(_directml().read_bytes()).hexdigest() != _DIRECTML_SHA256
    ):
        return f"the fused shaders were checked only with torch-directml {_TORCH_DIRECTML} and its own DirectML.dll"
    return ""


def _directml() -> Path:
    return Path(str(metadata.distribution("torch-directml").locate_file("torch_directml/DirectML.dll")))


@functools.cache
def load() -> ctypes.CDLL:
    """From the first call on, every operator of DirectML's passes through the library."""
    library = ctypes.CDLL(str(PATH))
    if library.devshim_interface_version() != _INTERFACE_VERSION:
        raise ShaderError("the shader library is left from another version of devshim")
    library.devshim_create_shader.argtypes, library.devshim_create_shader.restype = [c_char_p, c_size_t], c_void_p
    library.devshim_begin.argtypes = [c_void_p, c_char_p, c_uint, c_uint, c_char_p, c_uint, c_uint]
    library.devshim_begin.restype = None
    # PyDLL keeps the GIL, so that two threads cannot both wrap the methods.
    if result := ctypes.PyDLL(str(PATH)).devshim_install(ctypes.CDLL(str(_directml())).DMLCreateDevice):
        raise ShaderError(f"DirectML's methods could not be wrapped (0x{result & 0xFFFFFFFF:08X})")
    return library
