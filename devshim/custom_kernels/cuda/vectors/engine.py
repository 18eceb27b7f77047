"""Compiles a kernel's listing for one shape of block, and keeps the result."""

from __future__ import annotations

import ctypes
import math
from pathlib import Path

from devshim.custom_kernels import disk_cache, libraries
from devshim.custom_kernels.cuda import toolchain

from . import frame, generator, lowering, rtl_reader
from .divergence import Divergence
from .graph import Graph
from .ir import UnsupportedError
from .listing import Listing
from .plan import Plan

_FLAGS = """
    -std=c++17 -O2 -fno-tree-vectorize -fno-tree-pre -fno-code-hoisting -fno-gcse -fPIC -shared -fvisibility=hidden
    -fno-exceptions -fno-strict-aliasing -fno-math-errno -fno-trapping-math -ffp-contract=off -w
"""
_LANES = 8


def compiled(packed: bytes, table: int, shape: tuple[int, int, int]) -> int:
    """The address of a `devshim::VectorKernel`. It serves every block of one dimension up to the next power of two."""
    command = toolchain.command()
    if problem := toolchain.why_unusable():
        raise UnsupportedError(problem)
    compiler = toolchain.compiler(tuple(command))
    if not compiler.has_vectors:
        raise UnsupportedError(f"{command[0]} is not GCC for a processor with AVX2")
    is_flat = shape[1:] == (1, 1)
    capacity = (max(32, 2 ** math.ceil(math.log2(shape[0]))), 1, 1) if is_flat else shape

    def build() -> bytes:
        source = translate(Listing.unpack(packed, table), capacity, is_flat)
        folders = [f"-I{folder}" for folder in (Path(__file__).parent / "csrc", toolchain.HOME / "runtime")]
        flags = [*_FLAGS.split(), compiler.for_processor, *folders]
        return libraries.output_of([*command, *flags, "kernel.cpp", "-lm"], {"kernel.cpp": source.encode()})

    library = libraries.load(disk_cache.remembered((packed, capacity, compiler.identity), build))
    return ctypes.addressof(ctypes.c_char.in_dll(library, "devshim_vector_kernel"))


def translate(listing: Listing, shape: tuple[int, int, int], is_flat: bool) -> str:
    entry = rtl_reader.read(listing.rtl)
    lowering.lower(entry, listing, (0, 1, 1) if is_flat else shape)
    local_bytes = frame.lay_out(Graph(entry), listing.local_bytes)
    graph = Graph(entry)
    plan = Plan(graph, Divergence(graph, has_whole_rows=shape[0] % _LANES == 0))
    return generator.generate(plan, shape, local_bytes, listing.symbols)
