"""Turns CUDA C++ into C++ for the headers in include/devshim, whose kernel.h explains the result."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from . import mirror, spellings
from .syntax import Edit, Source

_KERNEL_START = "{ struct devshim_tag {}; ::devshim::launch<devshim_tag>(__func__, {}, [=]() mutable -> void {"
_KERNEL_END = "}); }"
_LAUNCH = re.compile(r"<\s*<\s*<([^;]*?)>\s*>\s*>(?=[\s\\]*\()")
_KEYWORDS = ("else", "do", "return")
_ALIGNMENT = r"(?:__align__|alignas|__attribute__)\s*\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"
_DYNAMIC_SHARED = re.compile(
    rf"(?:{_ALIGNMENT}\s*)?\b(?:extern(?=[^;{{]{{0,80}}\b__shared__)|__shared__(?=\s+extern\b))"
    r"(?P<type>[^;{\[]+?)\b(?P<name>\w+)\s*(?P<shape>\[\s*\](?:\s*\[[^\]]*\])*)[^;\n]*"
)
_ASSEMBLY = re.compile(r"\b(?:asm|__asm__|__asm)\s*(?:volatile\b|__volatile__\b)?[\s\\]*\(")


class Translator:
    """For one extension, whose files define kernels and macros for each other."""

    def __init__(self, texts: Mapping[str, str], include_dirs: Sequence[str]) -> None:
        self._sources = {path: Source(text) for path, text in texts.items()}
        self._include_dirs = include_dirs
        markers = ["__global__"]
        macros = [macro for source in self._sources.values() for macro in source.macros if "{" not in macro[0]]
        for marker in markers:
            markers += {each[1] for each in macros if marker in re.findall(r"\w+", each[0])}.difference(markers)
        self._kernel_header = re.compile(rf"\b(?:{'|'.join(markers)})\b([^;{{}}]*)([;{{])")
        code = "\n".join(source.code for source in self._sources.values())
        headers = (found[1] for found in self._kernel_header.finditer(code))
        self._kernel_names = {name for header in headers for name in re.findall(r"(\w+)\s*\(", header)}
        # A real implementation for the CPU is better than ours.
        has_cpu_operators = re.search(r"TORCH_LIBRARY_IMPL\w*\(\s*\w+\s*,\s*CPU\b", code)
        self._dispatch_key = "CompositeExplicitAutograd" if has_cpu_operators else "CPU"

    def translate(self, path: str) -> str:
        passes: list[Callable[[Source], Iterator[Edit]]] = [
            lambda source: self._includes(source, path),
            lambda source: _inline_ptx(source, path),
            self._kernels,
            self._kernel_addresses,
            self._operator_libraries,
            _launches,
            _device_variables,
            _dynamic_shared_memory,
            _device_strings,
        ]
        source = self._sources[path]
        for find_edits in passes:
            source = source.edited(find_edits(source))
        for pattern, template in spellings.WORDS.items():
            source = source.edited((*each.span(), each.expand(template)) for each in re.finditer(pattern, source.code))
        return source.text

    def _includes(self, source: Source, path: str) -> Iterator[Edit]:
        for line in mirror.INCLUDE_LINE.finditer(source.text):
            if mirror.find(path, line[2], line[3], self._include_dirs):
                continue
            for pattern, replacement in spellings.HEADERS.items():
                if header := re.fullmatch(pattern, line[3]):
                    yield line.start(2), line.end(), f"<{header.expand(replacement)}>"
                    break

    def _kernels(self, source: Source) -> Iterator[Edit]:
        """The kernel becomes a host function that launches its own body, as nvcc's stub does."""
        position = 0
        while header := self._kernel_header.search(source.code, position):
            position, brace = header.start(1), header.start(2)
            ends = source.closing_braces.get(brace)
            if ends and source.macro_at(header.start()) is source.macro_at(brace):
                yield brace, brace + 1, _KERNEL_START
                yield from ((end, end + 1, _KERNEL_END) for end in ends)

    def _kernel_addresses(self, source: Source) -> Iterator[Edit]:
        cast = r"(?:\(\s*(?:const\s+)?void\s*\*\s*\)|\b\w+_cast\s*<\s*(?:const\s+)?void\s*\*\s*>)"
        for found in re.finditer(rf"({cast})\s*(\(?)\s*&?\s*(?:\w+::)*(\w+)\s*(<?)", source.code):
            if found[3] not in self._kernel_names:
                continue
            end = source.partner(found.start(4)) + 1 if found[4] else found.end(3)
            yield *found.span(1), "::devshim::address_of" if found[2] else "::devshim::address_of("
            if not found[2]:
                yield end, end, ")"

    def _operator_libraries(self, source: Source) -> Iterator[Edit]:
        for found in re.finditer(r"\b(\w*TORCH_LIBRARY(?:_FRAGMENT|_IMPL)?)\s*\(([^()]+),\s*(\w+)\s*\)", source.code):
            arguments = re.sub(r"\bCUDA\s*$", self._dispatch_key, found[2]).replace("AutogradCUDA", "AutogradCPU")
            yield *found.span(), f"DEVSHIM_LIBRARY({found[1]}, {found[3]}, {arguments})"


def _launches(source: Source) -> Iterator[Edit]:
    for found in _LAUNCH.finditer(source.code):
        start = _callee_start(source, found.start())
        end = source.partner(source.code.index("(", found.end()))
        callee = source.text[start : found.start()]
        if end > 0 and callee.strip() != "operator":
            sizes = source.text[found.start(1) : found.end(1)]
            yield start, found.end(), f"(::devshim::Configure({sizes}), {callee}"
            yield end + 1, end + 1, ")"


def _callee_start(source: Source, end: int) -> int:
    """Where the expression begins that ends here, such as `ops::kernel<T, (N > 1)>` or `(*pointer)`."""

    def before(position: int, pattern: str) -> int:
        window = max(position - 200, 0)
        found = re.search(rf"(?:{pattern})[\s\\]*\Z", source.code[window:position])
        return window + found.start() if found and found[0].strip() not in _KEYWORDS else position

    start, brackets = end, r"[>)\]]"
    while True:
        if (bracket := before(start, brackets)) < start and source.partner(bracket) >= 0:
            start = source.partner(bracket)
        start = before(start, r"\b\w+")
        joiner = before(start, r"(?:::|\.|->|##)(?:\s*template\b)?")
        if joiner == start:
            return start
        # In `if (ready) ::kernel`, the parenthesis is not part of it.
        start, brackets = joiner, ">" if source.code[joiner] == ":" else r"[>)\]]"


def _dynamic_shared_memory(source: Source) -> Iterator[Edit]:
    """It stays an array, since programs cast the name itself to a reference."""
    for found in _DYNAMIC_SHARED.finditer(source.code):
        kind = re.sub(rf"{_ALIGNMENT}|\b(?:extern|__shared__|__device__)\b", "", found["type"])
        name, shape = found["name"], found["shape"]
        if source.is_at_namespace_scope(found.start()):
            yield *found.span(), f'extern __thread {kind} {name}{shape} __asm__("devshim_dynamic_shared")'
        else:
            yield *found.span(), f"{kind} (&{name}){shape} = ::devshim::dynamic_shared<decltype({name})>()"


def _device_variables(source: Source) -> Iterator[Edit]:
    pattern = r"((?:\b(?:static|extern|const|constexpr|inline|volatile)\s+|>\s*)*)\b__(?:device|constant|managed)__\b"
    for found in re.finditer(rf"{pattern}(?=([^;{{=]*))", source.code):
        head = _without_brackets(re.sub(_ALIGNMENT, "", found[1] + found[2]), "[]", "<>")
        is_other = re.search(r"[(>]|\b(?:operator|extern|constexpr|__shared__)\b|\bconst\b[^*]*$", head)
        end = source.code.find(";", found.end())
        if is_other or end < 0 or not source.is_at_namespace_scope(found.start()):
            continue
        declaration = re.sub(_ALIGNMENT, "", source.code[found.end() : end])
        declarators = _without_brackets(declaration, "{}", "()", "[]", "<>").split(",")
        names = [re.findall(r"\w+", each.partition("=")[0])[-1] for each in declarators]
        yield end + 1, end + 1, "".join(f" DEVSHIM_VARIABLE({name})" for name in names)


def _without_brackets(code: str, *pairs: str) -> str:
    for left, right in (map(re.escape, pair) for pair in pairs):
        count = 1
        while count:
            code, count = re.subn(f"{left}[^{left}{right}]*{right}", " ", code)
    return code


def _inline_ptx(source: Source, path: str) -> Iterator[Edit]:
    for found in _ASSEMBLY.finditer(source.code):
        end = source.partner(found.end() - 1) + 1
        statement = source.text[found.end() : end]
        is_empty = re.match(r'\s*""\s*[:)]', statement)
        # Another file may have the host's assembly, whose instructions have no dots.
        if (
            end
            and not is_empty
            and (path.endswith((".cu", ".cuh")) or re.search(r'[a-z]\.[a-z]\w*\s[^"]*;', statement))
        ):
            yield found.start(), end, '::devshim::unsupported("inline PTX")'


def _device_strings(source: Source) -> Iterator[Edit]:
    for found in re.finditer(r'\b(?:[dD]evice|to)\(\s*("cuda(?::0)?")', source.text):
        if source.code[found.start()] != " ":
            yield *found.span(1), '"cpu"'
