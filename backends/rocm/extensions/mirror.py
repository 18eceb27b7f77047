"""Makes a copy of an extension's sources that hipcc accepts. The originals are only read."""

from __future__ import annotations

import contextlib
import hashlib
import io
import os
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from devshim.custom_kernels.cuda import mirror

from . import source

DEVICE_SUFFIXES = (".cu", ".cuh", ".hip")
_START = "// devshim: the start of the file\n"
_KEPT = "DEVSHIM_KEPT_"


class Mirror:
    """Each copy lies under `root` at its original's whole path, so that `#include` lines work as they are."""

    def __init__(self, root: str, hipify: Callable[..., Mapping[str, object]]) -> None:
        self._root, self._hipify = os.path.abspath(root), hipify

    def path(self, original: str) -> str:
        return mirror.path_in(self._root, original)

    def fill(self, sources: Sequence[str], include_dirs: Sequence[str], headers: Sequence[str] = ()) -> None:
        """Copy these files, and each header that they include from beside them or from `include_dirs`."""
        sources = [os.path.abspath(path) for path in sources]
        texts = mirror.read_all([*sources, *map(os.path.abspath, headers)], include_dirs)
        hipified = self._hipified({path: _protected(path, text, include_dirs) for path, text in texts.items()})
        has_own_warp_size = any(map(source.DECLARES_WARP_SIZE.search, texts.values()))
        copies = {}
        for path, (added, text) in hipified.items():
            text = source.after_hipify(text, bool(source.KNOWS_HIP.search(texts[path])), has_own_warp_size)
            if path in sources and path.endswith(DEVICE_SUFFIXES):
                added = f"#include {mirror.quoted(source.INCLUDE / 'intrinsics.h')}\n"
            # Errors then name the user's own file and line.
            copies[path] = f"{added}#line 1 {mirror.quoted(path)}\n{_restored(text)}\n".encode("latin-1")
        # On ROCm torch does not track headers, so a change to one must show in the sources.
        included = [copies[path] for path in sorted(copies) if path not in sources]
        stamp = hashlib.sha256(b"".join([*included, *map(Path.read_bytes, sorted(source.INCLUDE.glob("*.h")))]))
        for path, content in copies.items():
            mirror.write(self.path(path), content + (f"// {stamp.hexdigest()}\n".encode() if path in sources else b""))
        for folder in include_dirs:  # For a path with ".." in it.
            os.makedirs(self.path(folder), exist_ok=True)

    def _hipified(self, texts: Mapping[str, str]) -> dict[str, tuple[str, str]]:
        """For each file, the lines that hipify puts in front, and the rest."""
        # With these names and in a folder of their own, it renames no header and writes beside none of the user's.
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
            folder = os.path.realpath(folder)
            names = {path: Path(folder, f"devshim_{at}{Path(path).suffix}") for at, path in enumerate(texts)}
            for path, text in texts.items():
                names[path].write_text(_START + text + "\n", encoding="utf-8")
            results = self._hipify(
                project_directory=folder,
                output_directory=folder,
                extra_files=[name.as_posix() for name in names.values()],
                show_progress=False,
                hip_clang_launch=True,
                is_pytorch_extension=True,
                hipify_extra_files_only=True,
            )
            written = {path: vars(results[str(name)])["hipified_path"] for path, name in names.items()}
            parts = {path: Path(name).read_text(encoding="utf-8").partition(_START) for path, name in written.items()}
        # Its first line is a comment, by which it knows its own output.
        return {path: (re.sub(r"//.*\n", "", added), rest) for path, (added, _, rest) in parts.items()}


def _protected(path: str, text: str, include_dirs: Sequence[str]) -> str:
    """The text for hipify, in which what must stay as it is has been spelled in hexadecimal."""

    def hidden(words: str) -> str:
        return f"{_KEPT}{words.encode('latin-1').hex()}_"

    def own_header(found: re.Match[str]) -> str:
        return hidden(found[0]) if mirror.find(path, found[2], found[3], include_dirs) else found[0]

    text = mirror.INCLUDE_LINE.sub(own_header, source.before_hipify(text))
    # A library such as GLM tests for nvcc first, and has a branch of its own for HIP further down.
    if re.search(r"\b__HIP(CC)?__\b", text):
        text = re.sub(r"\b__CUDACC__\b", lambda found: hidden(found[0]), text)
    return text


def _restored(text: str) -> str:
    return re.sub(rf"{_KEPT}([0-9a-f]+)_", lambda found: bytes.fromhex(found[1]).decode("latin-1"), text)
