"""RTL's arithmetic and comparisons on scalars, as IR."""

from __future__ import annotations

from collections.abc import Callable

from .builder import Builder
from .ir import BITS, FALSE, UnsupportedError, Value, constant
from .rtl import Rtx, size_of, type_of

# For each: our comparison of floats or signed integers, whether its operands are swapped, and whether it is negated.
_ORDERED = {
    "eq": ("eq", False, False),
    "ne": ("eq", False, True),
    "lt": ("lt", False, False),
    "le": ("le", False, False),
    "gt": ("lt", True, False),
    "ge": ("le", True, False),
    "unge": ("lt", False, True),
    "ungt": ("le", False, True),
    "unle": ("lt", True, True),
    "unlt": ("le", True, True),
}
COMPARISONS = {*_ORDERED, "ltu", "leu", "gtu", "geu", "ordered", "unordered", "ltgt", "uneq"}

# The upper bits of a narrow integer do not affect these.
_DIRECT = {"plus": "add", "minus": "sub", "mult": "mul", "and": "and", "ior": "or", "xor": "xor"}
_ON_FLOATS = {"div": "div", "sqrt": "sqrt", "fma": "fma"}
_SIGNED = {"div": "sdiv", "mod": "smod", "smul_highpart": "smulhi", "ashiftrt": "sar"}
_UNSIGNED = {
    "udiv": "udiv",
    "umod": "umod",
    "umul_highpart": "umulhi",
    "lshiftrt": "shr",
    "ashift": "shl",
    "popcount": "popcount",
}
# These need every bit of the type.
_WHOLE = {"clz", "ctz", "bswap", "smul_highpart", "umul_highpart", "rotate", "rotatert"}
_EXTREMES = {"smin": "lt", "smax": "gt", "umin": "ltu", "umax": "gtu", "UNSPEC_IEEE_MIN": "lt", "UNSPEC_IEEE_MAX": "gt"}
# By the low three bits of ROUNDSS's operand.
_ROUNDINGS = {0: "rint", 1: "floor", 2: "ceil", 3: "trunc", 4: "rint"}

Evaluate = Callable[[Rtx, str], Value]


def compare(builder: Builder, code: str, a: Value, b: Value, mode: str) -> Value:
    is_float = a.type[0] == "f"
    is_for_floats = code.startswith(("un", "or")) or code == "ltgt"
    if mode[-1] != ("F" if is_float else "I") or (code.endswith("u") if is_float else is_for_floats):
        raise UnsupportedError(f"GCC's {code} in mode {mode}")
    if code in ("ordered", "unordered", "ltgt", "uneq"):
        test = "le" if code.endswith("ordered") else "lt"
        holds = builder.binary("or", builder.emit(test, "u32", a, b), builder.emit(test, "u32", b, a))
        return builder.negated(holds) if code.startswith("un") else holds
    test, is_swapped, is_negated = _ORDERED[code.removesuffix("u")]
    if not is_float:
        is_signed = test != "eq" and not code.endswith("u")
        a, b = (builder.extended(each, 8 * size_of(mode), is_signed) for each in (a, b))
        if test == "le":
            is_swapped, is_negated = not is_swapped, not is_negated
        test = "eq" if test == "eq" else "slt" if is_signed else "lt"
    holds = builder.emit(test, "u32", *((b, a) if is_swapped else (a, b)))
    return builder.negated(holds) if is_negated else holds


def emit(builder: Builder, x: Rtx, evaluate: Evaluate) -> Value:
    code, operands = (x[1], x[0].parts()) if x.code == "unspec" else (x.code, x.parts())
    type, bits = type_of(x.mode), 8 * size_of(x.mode)
    if code.startswith(("float", "unsigned_")) or code in ("fix", "zero_extend", "sign_extend", "truncate"):
        return _convert(builder, x, evaluate(x[0], x.mode))
    if x.mode in ("HF", "BF") or (code in _WHOLE and bits < 32) or not operands:
        raise UnsupportedError(f"GCC's {code} in mode {x.mode}")
    if code in ("zero_extract", "sign_extract"):
        whole, width, start = evaluate(x[0], x.mode), evaluate(x[1], "SI"), _count(builder, x[2], evaluate)
        if width.op == "constant" and whole.type == type:
            return builder.extended(builder.binary("shr", whole, start), width.detail, code == "sign_extract")
    if code == "UNSPEC_FIX_NOTRUNC":
        value = evaluate(operands[0], x.mode)
        return builder.emit("to_signed", type, builder.emit("rint", value.type, value))
    if code == "UNSPEC_MOVMSK":
        return builder.binary("shr", builder.words(evaluate(operands[0], x.mode))[-1], 31)
    if code == "UNSPEC_ROUND":
        return builder.emit(_ROUNDINGS[int(operands[1][0]) & 7], type, evaluate(operands[0], x.mode))
    if "shift" in code or "rotate" in code:
        values = [evaluate(x[0], x.mode), _count(builder, x[1], evaluate)]
    else:
        values = [evaluate(each, x.mode) for each in operands]
    if code in _EXTREMES:
        return builder.emit("select", type, compare(builder, _EXTREMES[code], values[0], values[1], x.mode), *values)
    if code in _DIRECT:
        return builder.emit(_DIRECT[code], type, *values)
    if result := (_on_floats if type[0] == "f" else _on_integers)(builder, code, values, bits):
        return result
    raise UnsupportedError(f"GCC's {code} in mode {x.mode}")


def _on_floats(builder: Builder, code: str, values: list[Value], bits: int) -> Value | None:
    type, sign = values[0].type, 1 << bits - 1
    if code in ("neg", "abs"):
        word = builder.emit("bit_cast", f"u{bits}", values[0])
        changed = builder.binary("xor", word, sign) if code == "neg" else builder.binary("and", word, ~sign)
        return builder.emit("bit_cast", type, changed)
    if code == "UNSPEC_BLENDV":
        chooses_second = builder.emit("slt", "u32", builder.words(values[2])[-1], FALSE)
        return builder.emit("select", type, chooses_second, values[1], values[0])
    return builder.emit(_ON_FLOATS[code], type, *values) if code in _ON_FLOATS else None


def _on_integers(builder: Builder, code: str, values: list[Value], bits: int) -> Value | None:
    a, type = values[0], values[0].type
    match code:
        case "not":
            return builder.binary("xor", a, -1)
        case "neg":
            return builder.binary("sub", constant(0, type), a)
        case "abs":
            sign = builder.binary("sar", a := builder.extended(a, bits, True), BITS[type] - 1)
            return builder.binary("sub", builder.binary("xor", a, sign), sign)
        case "clz" | "ctz" | "bswap":
            return builder.emit(code, type, a)
        case "rotate" | "rotatert":
            count = builder.binary("and", values[1], bits - 1)
            rest = builder.binary("sub", constant(bits), count)
            left, right = (count, rest) if code == "rotate" else (rest, count)
            return builder.binary("or", builder.binary("shl", a, left), builder.binary("shr", a, right))
    if code not in _SIGNED and code not in _UNSIGNED:
        return None
    counts = values[1:] if "shift" in code else []
    numbers = [builder.extended(each, bits, code in _SIGNED) for each in values[: len(values) - len(counts)]]
    return builder.emit((_SIGNED | _UNSIGNED)[code], type, *numbers, *counts)


def _count(builder: Builder, x: Rtx, evaluate: Evaluate) -> Value:
    """x86 looks at a shift's lowest byte, and a GPU at 32 bits."""
    if x.code == "subreg" and x[1] == "0":
        x = x[0]
    mode = x.mode or "SI"
    return builder.extended(builder.words(evaluate(x, mode))[0], min(8 * size_of(mode), 32), False)


def _convert(builder: Builder, x: Rtx, value: Value) -> Value:
    type, source = type_of(x.mode), x[0].mode or x.mode
    if "BF" in (source, x.mode) or ("HF" in (source, x.mode) and {source, x.mode} != {"HF", "SF"}):
        raise UnsupportedError(f"a conversion from GCC's mode {source} to {x.mode}")
    match x.code:
        case "truncate":
            return builder.from_words(builder.words(value), type)
        case "zero_extend" | "sign_extend":
            value = builder.extended(value, 8 * size_of(source), x.code == "sign_extend")
            return value if value.type == type else builder.emit(f"{x.code[0]}ext", type, value)
        case "float_extend" | "float_truncate":
            op = "unpack_half" if source == "HF" else "pack_half" if x.mode == "HF" else "convert"
            return builder.emit(op, type, value)
        case "float" | "unsigned_float" if size_of(source) >= 4:
            return builder.emit("from_signed" if x.code == "float" else "from_unsigned", type, value)
        case "fix" | "unsigned_fix":
            return builder.emit("to_signed" if x.code == "fix" else "to_unsigned", type, value)
    raise UnsupportedError(f"GCC's {x.code} from mode {source}")
