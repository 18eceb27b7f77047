"""Keeps each kernel's RTL in the extension, with the addresses of the symbols that it names."""

from __future__ import annotations

import ctypes
import json
import mmap
import re
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_KERNEL = re.compile(rb"\n;; Function [^\n]* \((_ZN7devshim10run_threadI[^\s,]+), funcdef_no")
# Names of variables, lines of the source, and the compiler's own pointers.
_ANNOTATION = re.compile(
    r'"[^"\n]*":\d+:\d+(?: discrim \d+)?| \[ [^\n]*? \](?=\))| \[\d+ [^\n]*? A\d+\]'
    r"| +<\w+_(?:decl|cst) 0x[^\n]*?>(?=\))| \[(?:flags )?(?:0x)?[0-9a-f]+\]| \[(?:bb \d+|\d+ uses)\]|(?<=\n) +"
)
_SYMBOL = re.compile(r'\(symbol_ref\S* \("\*?([\w.$]+)"\)(?: \[flags (0x\w+)\])?')
# A statement that stores a float, and its RTL, whose last instruction but one loads that from a named constant.
_STORED_FLOAT = re.compile(
    r";; [^\n]* = +(-?(?:\d\.\d+(?:e[-+]\d+)?|Inf));\n(?:(?!;; )[^\n]*\n)*?"
    r' +\(mem/u/c:([SD])F \(symbol_ref/u:DI \("\*(\.LC\d+)"[^\n]*\n +\(nil\)\)\n\n\(insn \d+ \d+ 0 \(set \(mem'
)
_THREAD_LOCAL, _EXTERNAL = 0x38, 0x40


@dataclass
class Listing:
    rtl: str
    # What the thread's arrays take on the stack.
    local_bytes: int
    # For each symbol, whether it is thread-local. Its address is then an offset.
    symbols: dict[str, bool]
    # In the same order. GCC may have dropped a symbol later, and it is then null.
    addresses: list[int]

    @classmethod
    def unpack(cls, packed: bytes, table: int) -> Listing:
        rtl, local_bytes, symbols, *_ = json.loads(zlib.decompress(packed))
        return cls(rtl, local_bytes, symbols, list((ctypes.c_size_t * len(symbols)).from_address(table)))

    def address_of(self, name: str) -> int:
        return self.addresses[list(self.symbols).index(name)]


def append_to_assembly(dump: Path, assembly: Path) -> None:
    """Adds a `devshim::Listing` for each kernel in the dump."""
    blobs = assembly.with_suffix(".listings")
    with open(assembly, "a", encoding="utf-8") as out, open(blobs, "wb") as packed:
        for index, (function, text) in enumerate(_kernels(dump)):
            header, _, rtl = text.partition(";; Full RTL generated for this function:\n;;\n")
            flags = {name: int(flag or "0", 16) for name, flag in _SYMBOL.findall(rtl)}
            flags.pop("__tls_get_addr", None)
            local_bytes = sum(int(a) + int(b) for a, b in re.findall(r"Partition \d+: size (\d+) align (\d+)", header))
            symbols = {name: bool(flag & _THREAD_LOCAL) for name, flag in flags.items()}
            # The file's name tells builds apart. Their constants may differ where their RTL does not.
            fields = [_ANNOTATION.sub("", rtl), local_bytes, symbols, assembly.name]
            start, size = packed.tell(), packed.write(zlib.compress(json.dumps(fields).encode()))
            label = f".Ldevshim_listing{index}"
            for number, mode, name in set(_STORED_FLOAT.findall(header)):
                # GCC later puts such a constant into the instruction, and drops the name.
                data = ", ".join(map(str, struct.pack("<f" if mode == "S" else "<d", float(number))))
                out.write(f".section .rodata\n.ifndef {name}\n{name}: .byte {data}\n.endif\n")
            out.write(f'.section .rodata\n{label}: .incbin "{blobs.name}", {start}, {size}\n')
            out.write(f'.section .data.rel.ro, "aw"\n.balign 8\n{label}_symbols:\n')
            for name, flag in flags.items():
                address = f".quad {name}{'@dtpoff' if flag & _THREAD_LOCAL else ''}\n"
                out.write(address if flag & _EXTERNAL else f".ifdef {name}\n{address}.else\n.quad 0\n.endif\n")
            out.write('.section devshim_listings, "aw"\n.balign 8\n')
            out.write(f".quad {function}, {label}, {size}, {label}_symbols\n")


def _kernels(dump: Path) -> Iterator[tuple[str, str]]:
    """A file with no functions has no dump. That of a large one has gigabytes."""
    if not dump.exists() or not dump.stat().st_size:
        return
    with open(dump, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as text:
        position = 0
        while found := _KERNEL.search(text, position):
            name, start = found[1].decode(), found.end()
            position = text.find(b"\n;; Function ", start) % (len(text) + 1)
            yield name, text[start:position].decode("latin-1")
