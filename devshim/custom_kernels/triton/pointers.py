"""Which of a kernel's parameters it reads or writes through."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from devshim.custom_kernels.triton.ir import SIZES, Block, Module, Value


def read(module: Module) -> set[int]:
    """The positions of the parameters. Like `written`, it may name too many, and never too few."""
    return _used_by(module, "tt.load")


def written(module: Module) -> set[int]:
    return _used_by(module, "tt.store", "tt.atomic_rmw", "tt.atomic_cas")


def narrow(module: Module) -> set[int]:
    """Those that point to elements of under 32 bits, or that are cast from float32 to such pointers."""
    sources = _sources(module)
    casts = [op.result for op in module.ops() if op.name == "tt.bitcast" and op.operands[0].pointee == "f32"]
    return {at for each in (*module.parameters, *casts) if SIZES.get(each.pointee, 4) < 4 for at in sources[each]}


def _used_by(module: Module, *names: str) -> set[int]:
    sources = _sources(module)
    return {position for op in module.ops() if op.name in names for position in sources[op.operands[0]]}


def _sources(module: Module) -> dict[Value, set[int]]:
    """For each pointer, the positions of the parameters that it may come from."""
    sources: dict[Value, set[int]] = defaultdict(set, {each: {at} for at, each in enumerate(module.parameters)})
    flows = [[[each for each in side if each.type == "ptr"] for side in flow] for flow in _flows(module)]
    has_grown = True
    while has_grown:
        has_grown = False
        for inputs, outputs in flows:
            found = {position for each in inputs for position in sources[each]}
            for output in outputs:
                has_grown |= not found <= sources[output]
                sources[output] |= found
    return sources


def _flows(module: Module) -> Iterator[tuple[list[Value], list[Value]]]:
    """Values, and those that they may become. All that a loop or a branch carries is taken to mix."""

    def passed_on(blocks: list[Block]) -> list[Value]:
        return [operand for block in blocks for operand in block.ops[-1].operands]

    yield passed_on(module.body), [each for block in module.body[1:] for each in block.arguments]
    for op in module.ops():
        regions = [module.functions[op.attributes["callee"]]] if op.name == "tt.call" else op.regions
        blocks = [block for region in regions for block in region]
        yield op.operands + passed_on(blocks), op.results + [each for block in blocks for each in block.arguments]
