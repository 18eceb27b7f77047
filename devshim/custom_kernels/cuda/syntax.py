"""As much of C++'s structure as the translator needs, read from text that has not been preprocessed."""

from __future__ import annotations

import bisect
import functools
import re
from collections.abc import Iterable

# Replace text[start:end] with the string.
Edit = tuple[int, int, str]

_COMMENT_OR_LITERAL = re.compile(
    r"""(?s)//[^\n]*|/\*.*?(?:\*/|\Z)|\bR"(\w*)\(.*?\)\1"|"(?:\\.|[^"\\\n])*"|'(?:\\.[^'\n]*|[^'\\\n])'"""
)
_DEFINE = re.compile(r"(?m)^[ \t]*#[ \t]*define[ \t]+(\w+)(?:.*\\\n)*.*")
_BRACE_OR_BRANCH = re.compile(r"(?m)[{}]|^[ \t]*#[ \t]*(if[ \t]+0\b|if|el|endif)")
_NAMESPACE = re.compile(r'(?:\bnamespace\b[\s\w:]*|\bextern\s*"\s*"\s*)$')
_OPPOSITE = dict(zip("()[]{}<>", ")(][}{><", strict=True))


class Source:
    def __init__(self, text: str) -> None:
        self.text = text
        # The same, with spaces for comments and for what is inside literals.
        self.code = _COMMENT_OR_LITERAL.sub(_blank, text)

    def edited(self, edits: Iterable[Edit]) -> Source:
        """Every line keeps its number, so that messages point into the user's own file."""
        parts, done = [], 0
        for start, end, new in sorted(set(edits)):
            lost = re.findall(r"\\?\n", self.text[start:end])[new.count("\n") :]
            parts += [self.text[done:start], new, *lost]
            done = end
        return Source("".join([*parts, self.text[done:]])) if parts else self

    @functools.cached_property
    def macros(self) -> list[re.Match[str]]:
        return list(_DEFINE.finditer(self.code))

    def macro_at(self, position: int) -> re.Match[str] | None:
        index = bisect.bisect_right(self.macros, position, key=re.Match.start) - 1
        return self.macros[index] if index >= 0 and position < self.macros[index].end() else None

    def partner(self, position: int) -> int:
        """The bracket that pairs with this one, or -1. Within other brackets, < and > are operators."""
        bracket = self.code[position]
        step = 1 if bracket in "([{<" else -1
        waiting: list[str] = []
        while 0 <= position < len(self.code):
            character = self.code[position]
            if waiting and character == waiting[-1]:
                waiting.pop()
                if not waiting:
                    return position
            elif character in ("([{" if step > 0 else ")]}") or (
                character == bracket and waiting[-1:] in ([], [_OPPOSITE[bracket]])
            ):
                waiting.append(_OPPOSITE[character])
            position += step
        return -1

    @functools.cached_property
    def closing_braces(self) -> dict[int, list[int]]:
        """For each opening brace. The branches of an `#if` may each open, or each close, the same block."""
        closing: dict[int, list[int]] = {}
        outside = _Braces(closing)
        in_macros: dict[int, _Braces] = {}
        for found in _BRACE_OR_BRANCH.finditer(self.code):
            macro = self.macro_at(found.end() - 1)
            braces = in_macros.setdefault(macro.start(), _Braces(closing)) if macro else outside
            braces.read(found[1] or found[0], found.start())
        return closing

    def is_at_namespace_scope(self, position: int) -> bool:
        index = bisect.bisect_left(self._outermost_blocks, (position, 0)) - 1
        return not self.macro_at(position) and (index < 0 or self._outermost_blocks[index][1] < position)

    @functools.cached_property
    def _outermost_blocks(self) -> list[tuple[int, int]]:
        blocks: list[tuple[int, int]] = []
        for start, ends in sorted(self.closing_braces.items()):
            if (not blocks or start > blocks[-1][1]) and not _NAMESPACE.search(self.code, max(start - 200, 0), start):
                blocks.append((start, ends[-1]))
        return blocks


class _Braces:
    """Pairs braces, starting each branch of an `#if` from the same depth."""

    def __init__(self, closing: dict[int, list[int]]) -> None:
        self._closing = closing
        # For each open block, the braces that may have opened it.
        self._open: list[frozenset[int]] = []
        # For each `#if`: whether its present branch counts, the blocks open at its start, and at its branches' ends.
        self._conditions: list[tuple[bool, list[frozenset[int]], list[list[frozenset[int]]]]] = []

    def read(self, token: str, position: int) -> None:
        if token == "{":
            self._open.append(frozenset([position]))
        elif token == "}":
            for start in self._open.pop() if self._open else ():
                self._closing.setdefault(start, []).append(position)
        elif token.startswith("if"):
            self._conditions.append((token == "if", [*self._open], []))
        elif self._conditions:
            counts, at_start, at_ends = self._conditions.pop()
            at_ends = [*at_ends, self._open] if counts else at_ends
            if token == "el":
                self._conditions.append((True, at_start, at_ends))
            if token == "el" or not at_ends:
                self._open = [*at_start]
            else:
                alike = [each for each in at_ends if len(each) == len(at_ends[0])]
                self._open = [frozenset().union(*level) for level in zip(*alike, strict=True)]


def _blank(found: re.Match[str]) -> str:
    spaces = re.sub(r"\\\n|.", lambda each: each[0] if len(each[0]) > 1 else " ", found[0])
    return f'"{spaces[1:-1]}"' if found[0].endswith('"') and found[0][0] != "/" else spaces
