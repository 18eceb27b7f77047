"""How generated code spells a kernel's values.

`v7` is a value that is computed once, `t7` one vector of a value, and `s.v7` the array of all its vectors.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Sequence

from .ir import Value
from .plan import Plan

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_CONVERSIONS = {"bit_cast", "convert", "from_signed", "from_unsigned", "to_signed", "to_unsigned"}


def applied(value: Value, operands: Sequence[str]) -> str:
    """Arithmetic is spelt the same for numbers and for vectors."""
    if value.op in _OPERATORS:
        return f" {_OPERATORS[value.op]} ".join(operands)
    return f"{value.op}{f'<{value.type}>' * (value.op in _CONVERSIONS)}({', '.join(operands)})"


class Names:
    def __init__(self, plan: Plan) -> None:
        self.kind = plan.divergence.kind
        self.numbers: dict[Value, int] = collections.defaultdict(itertools.count().__next__)
        self.symbols: dict[str, str] = collections.defaultdict(lambda: f"symbol{len(self.symbols)}")

    def scalar_type(self, value: Value) -> str:
        return f"Affine<{value.type}>" if self.kind(value) else value.type

    def scalar(self, value: Value) -> str:
        match value.op:
            case "constant":
                bits = f"u{value.type[1:]}({value.detail:#x}u)"
                return bits if value.type[0] == "u" else f"bit_cast<{value.type}>({bits})"
            case "symbol":
                return self.symbols[value.detail]
            case "closure":
                return "u64(call.closure)"
            case "launch":
                return "call.{}[{}]".format(*value.detail)
            case "thread_index":
                return f"affine_index({value.detail})"
        return f"{'s.' * (value.op == 'stage')}v{self.numbers[value]}"
