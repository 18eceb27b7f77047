"""Parses the text of GCC's RTL, which `listing` has rid of its annotations."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

from .ir import UnsupportedError

_TOKEN = re.compile(r'\((?=")|\(([\w*]+)((?:/\w)*)(?::(\w+))?|"((?:[^"\\]|\\.)*)"|(\[\n|[()\]])|(\[\S*\]|[^\s()\[\]]+)')
_SCALAR_BYTES = {"QI": 1, "HI": 2, "HF": 2, "BF": 2, "SI": 4, "SF": 4, "DI": 8, "DF": 8, "TI": 16, "OI": 32, "XI": 64}


@dataclass(slots=True)
class Rtx:
    """`(code/flags:mode operands)`. An operand is a word, a string or another of these. A vector has no code."""

    code: str = ""
    flags: str = ""
    mode: str = ""
    operands: list[Any] = field(default_factory=list)

    def __getitem__(self, index: int) -> Any:
        return self.operands[index]

    def parts(self) -> list[Rtx]:
        return [each for each in self.operands if isinstance(each, Rtx)]

    def find(self, code: str) -> Rtx | None:
        """The first expression with this code, at any depth."""
        return self if self.code == code else next(filter(None, (each.find(code) for each in self.parts())), None)


def parse(text: str) -> list[Rtx]:
    path = [Rtx()]
    for found in _TOKEN.finditer(text):
        code, flags, mode, string, bracket, word = found.groups()
        if bracket in (")", "]"):
            if len(path) == 1:
                raise UnsupportedError("RTL that could not be read")
            path.pop()
        elif word == "repeated":
            continue
        elif word and text.endswith("repeated ", 0, found.start()):
            path[-1].operands += path[-1].operands[-1:] * (int(word[1:]) - 1)
        elif word or string is not None:
            path[-1].operands.append(word or string)
        else:
            path[-1].operands.append(inner := Rtx(code or "", flags or "", mode or ""))
            path.append(inner)
    if len(path) != 1:
        raise UnsupportedError("RTL that could not be read")
    return path[0].parts()


def size_of(mode: str) -> int:
    """In bytes."""
    found = re.fullmatch(r"(?:V(\d+))?(\w\w)", mode)
    if not found or found[2] not in _SCALAR_BYTES:
        raise UnsupportedError(f"GCC's mode {mode}")
    return int(found[1] or 1) * _SCALAR_BYTES[found[2]]


def type_of(mode: str) -> str:
    """A value of over 8 bytes is held as several of this type."""
    return {"SF": "f32", "DF": "f64"}.get(mode) or ("u64" if size_of(mode) == 8 else "u32")
