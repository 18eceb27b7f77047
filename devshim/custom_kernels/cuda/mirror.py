"""Reads an extension's sources, and places edited copies where their `#include` lines still work."""

from __future__ import annotations

import codecs
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

INCLUDE_LINE = re.compile(r'(?m)^([ \t]*#[ \t]*include[ \t]*)([<"])([^>"\n]+)[>"]')
# A header's name in a macro, for `#include MACRO`.
_NAMED_HEADER = re.compile(r'(?m)^[ \t]*#[ \t]*define[ \t]+\w+[ \t]+"([^"\n]+\.(?:cuh?|h|hpp|cpp|c|inl|inc))"')


class PartlyRead(str):
    """A folder of headers, of which only those whose names match are read and copied."""

    names: str


def path_in(root: str, original: str) -> str:
    """Each copy lies under `root` at its original's whole path."""
    drive, rest = os.path.splitdrive(os.path.abspath(original))
    return os.path.join(root, re.sub(r"\W", "", drive), rest.lstrip(os.sep))


def read_all(paths: Iterable[str], include_dirs: Sequence[str], given: Mapping[str, str] = {}) -> dict[str, str]:
    """These files, and each header that they include from beside them or from `include_dirs`."""
    texts: dict[str, str] = {}
    waiting = list(paths)
    for path in waiting:
        if path not in texts:
            # Latin-1 gives back the same bytes, whatever the encoding of the comments.
            content = given[path].encode() if path in given else Path(path).read_bytes()
            text = content.removeprefix(codecs.BOM_UTF8).decode("latin-1")
            texts[path] = text = re.sub(r"\r\n?", "\n", text)
            named = [found[1:] for found in INCLUDE_LINE.findall(text)]
            named += [('"', name) for name in _NAMED_HEADER.findall(text)]
            waiting += filter(None, (find(path, bracket, name, include_dirs) for bracket, name in named))
    return texts


def find(includer: str, bracket: str, name: str, include_dirs: Sequence[str]) -> str | None:
    folders = [os.path.dirname(includer), *include_dirs] if bracket == '"' else include_dirs
    folders = [each for each in folders if not isinstance(each, PartlyRead) or re.fullmatch(each.names, name)]
    paths = (os.path.abspath(os.path.join(folder, os.fsdecode(name.encode("latin-1")))) for folder in folders)
    return next(filter(os.path.isfile, paths), None)


def quoted(path: str | Path) -> str:
    """As a string literal."""
    name = os.fsencode(Path(path).as_posix()).decode("latin-1")
    return '"' + re.sub(r'["\\\n]', lambda found: f"\\{ord(found[0]):03o}", name) + '"'


def write(path: str, content: bytes) -> None:
    """An unchanged file keeps its time, so that it is not compiled again. Several ranks may write at once."""
    if os.path.exists(path) and Path(path).read_bytes() == content:
        return
    os.makedirs(os.path.dirname(path), exist_ok=True)
    partial = Path(f"{path}.{os.urandom(6).hex()}")
    partial.write_bytes(content)
    partial.replace(path)
