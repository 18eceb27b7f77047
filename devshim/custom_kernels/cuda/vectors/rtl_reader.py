"""Turns a kernel's RTL for x86-64, as it is right after GCC's `expand` pass, into IR."""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Sequence

from . import calls, rtl, rtl_operators
from .builder import Builder
from .ir import FALSE, TRUE, Access, Block, Edge, UnsupportedError, Value, constant, leaf
from .rtl import Rtx, size_of, type_of
from .variables import Variables

# A value of up to 8 bytes has one part, and a larger one a part for each 4 bytes.
Parts = list[Value]

# What GCC notes a result to equal is simpler, in these cases, than the instructions that it chose.
_SIMPLER_AS_NOTED = {"const_double", "const_vector", "float_extend", "float_truncate", "unsigned_fix"}
_BARRIERS = ("UNSPEC_MFENCE", "UNSPEC_MEMORY_BLOCKAGE")
_ON_WORDS = {"and": "and", "ior": "or", "xor": "xor"}


def read(text: str) -> Block:
    return _Reader().read(rtl.parse(text))


class _Reader:
    def __init__(self) -> None:
        self._variables = Variables()
        self._labels: dict[str, Block] = defaultdict(Block)
        # The processor's own registers only carry arguments and results, so they do not outlive a block.
        self._hard: dict[str, Parts] = {}
        # The operands of the latest comparison, and their mode.
        self._compared: tuple[Value, Value, str] | None = None
        # The constants in memory whose values a note has given, by name.
        self._pool: dict[str, Rtx] = {}
        self._builder = Builder(Block())

    def read(self, instructions: list[Rtx]) -> Block:
        entry = self._builder.block
        self._continue_in(Block())
        self._hard["di"] = [leaf("closure", "u64")]
        for instruction in instructions:
            if instruction.code == "code_label":
                self._continue_in(self._labels[instruction[0]])
                self._hard, self._compared = {}, None
            elif instruction.code == "barrier":
                self._builder = Builder(Block())
            elif instruction.code not in ("note", "debug_insn"):
                try:
                    self._instruction(instruction)
                except UnsupportedError as error:
                    # It matters only if a thread can get here.
                    self._builder.emit("refused", "u32", detail=str(error))
        self._variables.connect(entry)
        return entry

    def _continue_in(self, block: Block) -> None:
        self._builder.block.edges.append(Edge(block))
        self._builder = Builder(block)

    def _instruction(self, instruction: Rtx) -> None:
        pattern, *lists = instruction.parts()
        steps = pattern[0].parts() if pattern.code == "parallel" else [pattern]
        if instruction.code == "jump_insn":
            return self._jump(steps[0])
        if instruction.code == "call_insn":
            return self._call(steps, lists[-1])
        noted = next((each[0] for each in _links(lists[0]) if each.mode == "REG_EQUAL"), None)
        # The text of a NaN does not give its bits.
        is_simpler = noted and noted.code in _SIMPLER_AS_NOTED and len(steps) == 1 and "NaN" not in repr(noted)
        assignments = []
        for step in steps:
            if step.code == "set" and step[0].mode.startswith("CC"):
                self._compare(step[1])
            elif step.code == "set" and step[0].mode == "BLK" and step[1].operands[-1] in _BARRIERS:
                if step[1][1] == "UNSPEC_MFENCE":
                    self._builder.emit("fence", "u32")
            elif step.code == "set":
                source = noted if noted and is_simpler else step[1]
                if source.code == "const_double" and (name := _pool_name(step[1])):
                    self._pool[name] = source
                assignments.append((step[0], self._value_or_unknown(source, step[0])))
            elif step.code == "clobber" and step is pattern and step[0].code == "reg":
                # Or a register that is filled piece by piece would seem to come from the loop's last round.
                assignments.append((step[0], self._from_words([], step[0].mode)))
            elif step.code not in ("clobber", "use", "prefetch") and not _is_empty_assembly(step):
                raise UnsupportedError(f"GCC's {step.code}")
        for target, parts in assignments:
            self._assign(target, parts)
        return None

    def _jump(self, step: Rtx) -> None:
        target = step[1] if step.code == "set" else step
        block = self._builder.block
        if target.code == "label_ref":
            block.edges.append(Edge(self._labels[target[0]]))
            self._builder = Builder(Block())
            return None
        if target.code != "if_then_else" or (target[1].code, target[2].code) != ("label_ref", "pc"):
            raise UnsupportedError("an indirect jump")
        block.condition = self._condition(target[0])
        block.edges.append(Edge(self._labels[target[1][0]]))
        return self._continue_in(Block())

    def _call(self, steps: list[Rtx], usage: Rtx) -> None:
        call = steps[0][1] if steps[0].code == "set" else steps[0]
        symbol = call[0].find("symbol_ref")
        if not symbol or call[1][0] != "0":
            raise UnsupportedError("a call through a pointer, or with arguments on the stack")
        if _name(symbol) == "__tls_get_addr":
            # With no variable, it asks where they all start. Each symbol stands for its whole address here.
            variable = steps[1].find("symbol_ref")
            results = {"ax": self._value(variable, "DI") if variable else constant(0, "u64")}
        else:
            used = [link[0][0] for link in _links(usage) if link[0].code == "use" and link[0][0].code == "reg"]
            arguments = {each[1]: self._value(each, each.mode) for each in used}
            returned = steps[0][0] if steps[0].code == "set" else Rtx("reg", "", "SI", ["0", "ax"])
            if returned.code != "reg" or size_of(returned.mode) > 8:
                raise UnsupportedError(f"the result of {_name(symbol)}")
            type = ("u" if returned[1] == "ax" else "f") + type_of(returned.mode)[1:]
            results = {returned[1]: calls.emit(self._builder, _name(symbol), arguments, type)}
        self._hard, self._compared = {name: [value] for name, value in results.items()}, None

    def _compare(self, source: Rtx) -> None:
        self._compared = None
        if source.code == "unspec" and source[1] == "UNSPEC_NOTRAP":
            source = source[0][0]
        if source.code == "compare":
            mode = source[0].mode or source[1].mode
            self._compared = self._value(source[0], mode), self._value(source[1], mode), mode

    def _condition(self, test: Rtx) -> Value:
        if not test[0].mode.startswith("CC"):
            mode = test[0].mode or test[1].mode
            return rtl_operators.compare(self._builder, test.code, *self._values(test.parts(), mode), mode)
        # In these two modes, `eq` and `ne` test for an overflow or for the sign.
        if not self._compared or test[0].mode in ("CCO", "CCS"):
            raise UnsupportedError("a test of the processor's flags")
        return rtl_operators.compare(self._builder, test.code, *self._compared)

    def _value_or_unknown(self, source: Rtx, target: Rtx) -> Parts:
        """An unknown value matters only if something uses it."""
        mode = target[0].mode if target.code == "strict_low_part" else target.mode
        if _is_empty_assembly(source) and len(operands := source[3].parts()) == 1:
            source = operands[0]
        if source.find("unspec_volatile") or source.find("asm_operands"):
            raise UnsupportedError("an atomic builtin, or assembly")
        try:
            return self._parts(source, mode)
        except UnsupportedError as error:
            unknown = self._builder.emit("unknown", "u32", detail=str(error))
            return self._from_words([unknown] * 16, mode)

    def _values(self, expressions: Sequence[Rtx], mode: str) -> tuple[Value, Value]:
        return self._value(expressions[0], mode), self._value(expressions[1], mode)

    def _value(self, expression: Rtx, mode: str) -> Value:
        """`mode` is for an integer constant, which has none."""
        parts = self._parts(expression, mode)
        if len(parts) > 1:
            raise UnsupportedError(f"arithmetic in GCC's mode {expression.mode}")
        return parts[0]

    def _parts(self, x: Rtx, mode: str) -> Parts:
        mode = x.mode or mode
        match x.code:
            case "reg":
                return self._register(x)
            case "subreg":
                words, (skipped, byte) = self._words(self._parts(x[0], "")), divmod(int(x[1]), 4)
                return self._from_words([self._builder.binary("shr", each, 8 * byte) for each in words[skipped:]], mode)
            case "mem" if (got := x[0].find("unspec")) and got[1] == "UNSPEC_GOTPCREL":
                return self._parts(got[0][0], mode)
            case "mem" if (known := self._pool.get(_pool_name(x))) and known.mode == mode:
                return self._parts(known, mode)
            case "mem":
                type, address = type_of(mode), self._value(x[0], "DI")
                return [
                    self._builder.emit("load", type, at, TRUE, detail=each) for at, each in self._pieces(x, address)
                ]
            case "const_int" | "const_wide_int" | "const_double" | "const_vector":
                data = _bytes_of(x, mode).ljust(4, b"\0")
                return self._from_words([constant(word) for (word,) in struct.iter_unpack("<I", data)], mode)
            case "symbol_ref":
                return [leaf("symbol", "u64", _name(x))]
            case "const":
                return self._parts(x[0], mode)
            case "unspec" if x[1] == "UNSPEC_DTPOFF":
                return self._parts(x[0][0], mode)
            case "if_then_else":
                condition = self._condition(x[0])
                pairs = zip(self._parts(x[1], mode), self._parts(x[2], mode), strict=True)
                return [self._builder.emit("select", a.type, condition, a, b) for a, b in pairs]
            case code if code in rtl_operators.COMPARISONS:
                # In a float's mode the result is all ones, as SSE gives it.
                truth = self._condition(x)
                return self._from_words(
                    [truth] * 2 if mode[1] == "F" else [self._builder.binary("and", truth, 1)], mode
                )
            case "and" | "ior" | "xor" | "not" if mode not in ("QI", "HI", "SI", "DI"):
                left, *others = (self._words(self._parts(each, mode)) for each in x.parts())
                pairs = zip(left, others[0] if others else [TRUE] * len(left), strict=True)
                return self._from_words(
                    [self._builder.binary(_ON_WORDS.get(x.code, "xor"), *each) for each in pairs], mode
                )
            case "mult" if mode == "TI" and x[0].code == x[1].code and x[0].code.endswith("_extend"):
                a, b = self._values([x[0][0], x[1][0]], "DI")
                upper = "smulhi" if x[0].code == "sign_extend" else "umulhi"
                return self._words([self._builder.binary(op, a, b) for op in ("mul", upper)])
            case "vec_select" if mode in ("SF", "DF", "SI", "DI"):
                skipped = int(x[1][0][0][0]) * size_of(mode) // 4
                return self._from_words(self._words(self._parts(x[0], ""))[skipped:], mode)
            case "zero_extend" if mode == "TI" and x[0].mode in ("SI", "DI"):
                return self._from_words(self._words(self._parts(x[0], "")), mode)
            case "ashift" | "lshiftrt" if mode == "TI" and x[1].code == "const_int" and int(x[1][0]) % 32 == 0:
                words, count = self._parts(x[0], mode), int(x[1][0]) // 32
                return self._from_words([FALSE] * count + words if x.code == "ashift" else words[count:], mode)
        if mode.startswith("V") or size_of(mode) > 8:
            raise UnsupportedError(f"GCC's {x.code} in mode {mode}")
        return [rtl_operators.emit(self._builder, x, self._value)]

    def _register(self, register: Rtx) -> Parts:
        number, mode = register[0], register.mode
        if len(register.operands) == 1:
            count = size_of(mode) // 4 if size_of(mode) > 8 else 1
            return [self._variables.read(self._builder.block, (number, at), type_of(mode)) for at in range(count)]
        if register[1] == "virtual-stack-vars":
            return [leaf("frame", "u64")]
        if register[1] not in self._hard:
            raise UnsupportedError(f"the register {register[1]}")
        return self._from_words(self._words(self._hard[register[1]]), mode)

    def _assign(self, target: Rtx, parts: Parts) -> None:
        match target.code:
            case "reg" if len(target.operands) == 1:
                for at, part in enumerate(parts):
                    self._variables.write(self._builder.block, (target[0], at), part)
            case "reg" if target[1] != "sp":
                self._hard[target[1]] = parts
            case "mem":
                for (address, access), part in zip(
                    self._pieces(target, self._value(target[0], "DI")), parts, strict=True
                ):
                    self._builder.emit("store", "u32", address, part, detail=access)
            case "strict_low_part":
                self._assign(target[0], parts)
            case "subreg" if size_of(target.mode) >= size_of(target[0].mode):
                self._assign(target[0], self._from_words(self._words(parts), target[0].mode))
            case "subreg":
                self._insert(target[0], parts, 8 * int(target[1]), 8 * size_of(target.mode))
            case "zero_extract" if target[1].code == target[2].code == "const_int":
                self._insert(target[0], parts, int(target[2][0]), int(target[1][0]))
            case _:
                raise UnsupportedError(f"an assignment to GCC's {target.code}")

    def _insert(self, target: Rtx, parts: Parts, first_bit: int, bits: int) -> None:
        words, new = self._words(self._parts(target, "")), self._words(parts)
        at, shift = divmod(first_bit, 32)
        if not shift and not bits % 32:
            words[at : at + bits // 32] = new[: bits // 32]
        elif shift + bits <= 32:
            field = self._builder.binary("shl", self._builder.extended(new[0], bits, False), shift)
            others = self._builder.binary("and", words[at], ~((1 << bits) - 1 << shift))
            words[at] = self._builder.binary("or", others, field)
        else:
            raise UnsupportedError("a bit field across two words")
        self._assign(target, self._from_words(words, target.mode))

    def _pieces(self, memory: Rtx, address: Value) -> list[tuple[Value, Access]]:
        size = size_of(memory.mode)
        access = Access(4 if size > 8 else size, "/v" in memory.flags)
        return [(self._builder.binary("add", address, offset), access) for offset in range(0, size, access.size)]

    def _words(self, parts: Parts) -> list[Value]:
        return [word for part in parts for word in self._builder.words(part)]

    def _from_words(self, words: list[Value], mode: str) -> Parts:
        """Missing words are zero, and extra ones are dropped."""
        words = [*words, *[FALSE] * 16]
        return words[: size_of(mode) // 4] if size_of(mode) > 8 else [self._builder.from_words(words, type_of(mode))]


def _links(chain: Rtx) -> list[Rtx]:
    return [] if chain.code == "nil" else [chain, *_links(chain[-1])]


def _name(symbol: Rtx) -> str:
    return str(symbol[0][0]).removeprefix("*")


def _pool_name(x: Rtx) -> str:
    return _name(x[0]) if x.code == "mem" and x[0].code == "symbol_ref" and "/u" in x[0].flags else ""


def _is_empty_assembly(step: Rtx) -> bool:
    return step.code in ("asm_operands", "asm_input") and step[0][0] == ""


def _bytes_of(x: Rtx, mode: str) -> bytes:
    size = size_of(mode)
    if x.code == "const_vector":
        return b"".join(_bytes_of(each, mode[-2:]) for each in x[0].parts())
    if x.code != "const_double":
        return (int(x[0], 0) % (1 << 8 * size)).to_bytes(size, "little")
    text = x[1].strip("[]")
    if mode == "BF" or "NaN" in text:
        raise UnsupportedError(f"the constant {text} in GCC's mode {mode}")
    return struct.pack({2: "<e", 4: "<f", 8: "<d"}[size], float.fromhex(text))
