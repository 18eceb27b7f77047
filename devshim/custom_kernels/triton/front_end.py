"""Runs Triton's own front end, as for an NVIDIA card, and stops at its first IR."""

from __future__ import annotations

import dataclasses
import os
import pickle
from typing import Any

import triton
from triton._C.libtriton import get_cache_invalidating_env_vars, ir
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend

from devshim.custom_kernels import disk_cache
from devshim.custom_kernels.triton import reader
from devshim.custom_kernels.triton.ir import Module

# Programs choose `torch.cuda` by the name. sm_89 has fp8, and is the last for which Triton turns tensor descriptors
# into plain pointers.
TARGET = GPUTarget("cuda", 89, 32)


def parse_options(given: dict[str, Any] | None) -> Any:
    return CUDABackend(TARGET).parse_options(dict(given or {}))


def translate(source: Any, options: Any) -> tuple[Module, str]:
    """The IR of one specialization of a kernel, as data and as text."""
    settings = dataclasses.astuple(options), sorted(get_cache_invalidating_env_vars().items())
    key = "ir", triton.__version__, triton.__file__, source.hash(), source.fn.fn.__code__.co_filename, settings
    module, text = pickle.loads(disk_cache.remembered(key, lambda: pickle.dumps(_translate(source, options))))
    return module, text


def _translate(source: Any, options: Any) -> tuple[Module, str]:
    backend, context = CUDABackend(TARGET), ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    hooks = backend.get_codegen_implementation(options)
    try:
        mlir = source.make_ir(TARGET, options, hooks, backend.get_module_map(), context)
    except triton.CompilationError as error:
        triton.compiler.compiler.filter_traceback(error)
        raise
    mlir = backend.make_ttir(mlir, {}, options, TARGET.arch)
    return reader.read(mlir, os.path.dirname(triton.__file__) + os.sep), str(mlir)
