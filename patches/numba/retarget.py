"""Turns the LLVM IR that numba makes for a GPU into machine code for the processor."""

from __future__ import annotations

import ctypes
import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import codegen, config

from devshim.core.logging import located
from devshim.errors import NeedsCudaError

from . import coroutines, device_runtime, libdevice, registers
from .libdevice import Body

_Start = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)
_SHARED = 3
_NUMBERS = {"float": ir.FloatType(), "double": ir.DoubleType()}
_TO_INTEGER = re.compile(r"= fpto([su])i (float|double) (\S+) to i(\d+)")
# What only NVIDIA's compiler understands. Strings are matched so that they are kept.
_FOR_NVIDIA = re.compile(r'( c"[^"]*")|^target .*|^@"llvm\.used".*|^!nvvm.*| addrspace\(\d+\)', re.MULTILINE)


class Compiled(NamedTuple):
    # It owns the code and the variables.
    engine: Any
    entry: int
    # What a thread keeps while it waits, in bytes, or 0 if it never does.
    frame_size: int
    # The address and the size of each array in shared memory whose size the kernel states.
    shared: list[tuple[int, int]]


def compile_kernel(modules: Sequence[Any], name: str, dynamic_shared: int) -> Compiled:
    """`dynamic_shared` is the address of the shared memory whose size is given at the launch."""
    modules = list({id(module): module for module in modules}.values())
    arrays = [each for module in modules for each in module.global_values if getattr(each, "addrspace", 0) == _SHARED]
    machine, runtime = _machine(), device_runtime.Runtime(has_shared_memory=bool(arrays))
    defined = {each.name: each for module in modules for each in module.functions if not each.is_declaration}
    texts = [_for_processor(module, defined, runtime) for module in modules]
    runtime.registers.add_entry(defined[name])
    if waits := runtime.registers.waits:
        texts = [coroutines.MODULE, *(re.sub(r" (noinline|optnone)\b", "", text) for text in texts)]
    linked = _parse(str(runtime.module), machine)
    for text in texts:
        linked.link_in(_parse(text, machine))
    for function in linked.functions:
        if not function.is_declaration and function.name not in (registers.ENTRY, coroutines.START):
            function.linkage = "internal"
    linked.verify()
    if waits:
        linked = _parse(coroutines.inlined(linked, _passes(machine)), machine)
    passes = _passes(machine)
    passes.getModulePassManager().run(linked, passes)
    engine = llvm.create_mcjit_compiler(linked, machine, use_lmm=config.USE_LLVMLITE_MEMORY_MANAGER)
    for variable in linked.global_variables:
        if variable.is_declaration:
            engine.add_global_mapping(variable, dynamic_shared)
    engine.finalize_object()
    sizes = {each.name: each.value_type.get_abi_size(machine.target_data) for each in arrays}
    shared = [(engine.get_global_value_address(array), size) for array, size in sizes.items() if size]
    frame_size = _Start(engine.get_function_address(coroutines.START))(None, None) if waits else 0
    return Compiled(engine, engine.get_function_address(registers.ENTRY), frame_size, shared)


def _passes(machine: Any) -> Any:
    return llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2))


def _machine() -> Any:
    """A new one each time, since an engine takes it over."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    model = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(llvm.get_host_cpu_name(), _features(), reloc=model, jit=True)


@functools.cache
def _features() -> str:
    return str(codegen.get_host_cpu_features())


def _parse(text: str, machine: Any) -> Any:
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    return module


def _for_processor(module: Any, defined: dict[str, Any], runtime: device_runtime.Runtime) -> str:
    """The module's text, with all that is particular to a GPU turned into calls to the runtime."""
    text, declarations = str(module), set()

    def supply(name: str, kind: Any, body: Body | None, what: str) -> None:
        if body is None:
            raise NeedsCudaError(located(f"this numba kernel uses {what}, which needs NVIDIA; write that in Python"))
        if name not in runtime.module.globals:
            registers.define(runtime.module, name, kind, body)

    def call_to(name: str, kind: Any, body: Body | None, what: str = "") -> str:
        supply(name, kind, body, what)
        declarations.add(f'declare {kind.return_type} @"{name}"({", ".join(map(str, kind.args))})')
        return f'@"{name}"'

    def to_integer(found: re.Match[str]) -> str:
        sign, source, value, bits = found.groups()
        kind = ir.FunctionType(ir.IntType(int(bits)), [_NUMBERS[source]])
        body = functools.partial(libdevice.to_integer, kind=kind.return_type, signed=sign == "s")
        return f"= call i{bits} {call_to(f'devshim.{source}.{sign}{bits}', kind, body)}({source} {value})"

    for function in module.functions:
        name = function.name
        if name not in defined and (name.startswith("llvm.nvvm.") or not name.startswith("llvm.")):
            supply(name.replace("llvm.nvvm.", "nvvm."), function.function_type, runtime.function(name), f"`{name}`")
        steps = itertools.chain.from_iterable(block.instructions for block in function.blocks)
        for ptx in (step.callee for step in steps if isinstance(getattr(step, "callee", None), ir.InlineAsm)):
            # Each use gets a function of its own, by which `activemask` tells one place from another.
            name, what = f"devshim.ptx.{len(runtime.module.globals)}", f"the PTX `{ptx.asm}`"
            text = text.replace(
                ptx.get_reference(), call_to(name, ptx.function_type, runtime.instruction(ptx.asm), what), 1
            )
    text = _TO_INTEGER.sub(to_integer, text).replace('@"llvm.nvvm.', '@"nvvm.').replace("addrspacecast", "bitcast")
    # The linker would drop a device function that no module so far has called.
    text = text.replace("\ndefine linkonce_odr ", "\ndefine weak_odr ")
    return "\n".join([_FOR_NVIDIA.sub(r"\1", text), *declarations])
