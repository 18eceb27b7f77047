"""Compiles a kernel's listing for one shape of block, and keeps the result."""

from __future__ import annotations

import ctypes
import functools
from pathlib import Path

from devshim.core.logging import log
from devshim.core.state import state
from devshim.custom_kernels import disk_cache, libraries
from devshim.custom_kernels.cuda import toolchain

from . import frame, generator, lowering, rtl_reader, sleef
from .divergence import Divergence
from .graph import Graph
from .ir import UnsupportedError
from .listing import Listing
from .plan import Plan
from .simplify import simplify

_FLAGS = """
    -std=c++17 -O2 -fno-tree-vectorize -fno-tree-pre -fno-code-hoisting -fno-gcse -fPIC -shared -fvisibility=hidden
    -fno-exceptions -fno-strict-aliasing -fno-math-errno -fno-trapping-math -ffp-contract=off -w
"""
_LANES = 8
# GCC takes about a second for each thousand.
_QUIET_LINES, _MOST_LINES = 5_000, 100_000

Shape = tuple[int, int, int]


def compiled(packed: bytes, table: int, shape: Shape) -> int:
    """The address of a `devshim::VectorKernel`."""
    # One serves all blocks of one dimension up to a power of two. A single thread's values are all uniform.
    if shape[0] > 1 and shape[1:] == (1, 1):
        return _compiled(packed, table, (max(32, 1 << (shape[0] - 1).bit_length()), 1, 1), has_any_width=True)
    return _compiled(packed, table, shape, has_any_width=False)


@functools.cache
def _compiled(packed: bytes, table: int, shape: Shape, has_any_width: bool) -> int:
    command = toolchain.command()
    if problem := toolchain.why_unusable():
        raise UnsupportedError(problem)
    compiler = toolchain.compiler(tuple(command))
    if not compiler.has_vectors:
        raise UnsupportedError(f"{command[0]} is not GCC for a processor with AVX2")

    def build() -> bytes:
        source = translate(Listing.unpack(packed, table), shape, has_any_width)
        if (lines := source.count("\n")) > _MOST_LINES:
            raise UnsupportedError("it is too long")
        if lines > _QUIET_LINES and not state.options.quiet:
            log(f"compiling a large CUDA kernel to vectors, once (about {lines // 1000} s)")
        folders = [f"-I{folder}" for folder in (Path(__file__).parent / "csrc", toolchain.HOME / "runtime")]
        flags = [*_FLAGS.split(), compiler.for_processor, *folders]
        return libraries.output_of([*command, *flags, "kernel.cpp", "-lm"], {"kernel.cpp": source.encode()})

    library = libraries.load(disk_cache.remembered((packed, shape, compiler.identity), build))
    sleef.lend_to(library)
    return ctypes.addressof(ctypes.c_char.in_dll(library, "devshim_vector_kernel"))


def translate(listing: Listing, shape: Shape, has_any_width: bool) -> str:
    entry = rtl_reader.read(listing.rtl)
    lowering.lower(entry, listing, (0, 1, 1) if has_any_width else shape)
    local_bytes = frame.lay_out(Graph(entry), listing.local_bytes)
    simplify(entry)
    graph = Graph(entry)
    plan = Plan(graph, Divergence(graph, has_whole_rows=shape[0] % _LANES == 0))
    return generator.generate(plan, shape, local_bytes, listing.symbols)
