"""Checks that a kernel can run, and chooses its engine."""

from __future__ import annotations

from devshim.core.logging import warn_once
from devshim.custom_kernels.libraries import BuildError
from devshim.custom_kernels.triton import faults, libdevice, races
from devshim.custom_kernels.triton.arguments import Engine
from devshim.custom_kernels.triton.batched.engine import BatchedEngine
from devshim.custom_kernels.triton.c import generator
from devshim.custom_kernels.triton.c.engine import CompiledEngine
from devshim.custom_kernels.triton.ir import SIZES, Module

# Besides the elementwise operations and the emitters' own.
_CONTROL = frozenset(
    """
    scf.for scf.while scf.if scf.yield scf.condition cf.br cf.cond_br tt.call tt.return tt.assert tt.print
    tt.reduce tt.reduce.return tt.scan tt.scan.return
    """.split()
)


def choose(module: Module, fuses_multiply_add: bool) -> Engine:
    _check(module)
    engine = _fastest(module, fuses_multiply_add)
    return races.CheckedEngine(module, engine) if races.can_check(module) else engine


def _fastest(module: Module, fuses_multiply_add: bool) -> Engine:
    if generator.can_compile(module):
        try:
            return CompiledEngine(module, fuses_multiply_add)
        except BuildError as error:
            warn_once(f"Triton kernels run as torch operators, which is slow, since {error}", "no C for Triton")
    return BatchedEngine(module)


def _check(module: Module) -> None:
    for op in module.ops():
        if not (op.name in _CONTROL or op.name in generator.EMITTERS or libdevice.find(op.name)):
            raise faults.unsupported(module.name, op)
        for kind in (value.pointee or value.type for value in (*op.operands, *op.results)):
            if kind not in SIZES:
                raise faults.unsupported(module.name, op, f"the type {kind}")
