"""The per-user cache. Everything in it is disposable, so a failure to read or write it is a miss."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import zlib
from collections.abc import Callable
from importlib.util import source_hash
from typing import Any

from devshim import __version__

# `clear` removes these and nothing else, since DEVSHIM_CACHE_DIR may name a folder with other files.
SECTIONS = {
    "devshim-bytecode": "rewritten code",
    "devshim-probes": "device checks",
    "devshim-engines": "autotuning results and exports",
    "devshim-commands": "stand-ins for NVIDIA's commands",
    "devshim-kernels": "compiled Triton and CUDA kernels",
}


def folder() -> str:
    if chosen := os.environ.get("DEVSHIM_CACHE_DIR"):
        return os.path.abspath(os.path.expanduser(chosen))
    import platformdirs

    return platformdirs.user_cache_dir("devshim", appauthor=False)


def read(path: str, key: bytes) -> bytes | None:
    """What `write` stored at this path under this key, if it is there and whole."""
    try:
        with open(path, "rb") as file:
            checksum, content = file.read(4), file.read()
    except OSError:
        return None
    return content[len(key) :] if content.startswith(key) and checksum == _checksum(content) else None


def write(path: str, key: bytes, data: bytes) -> None:
    # Written by rename, so that another process never reads half a file.
    partial = f"{path}.{os.urandom(6).hex()}"
    try:
        os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
        with open(partial, "wb") as file:
            file.write(_checksum(key + data) + key + data)
        os.replace(partial, path)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(partial)


@functools.cache
def source_stamp(folder: str) -> object:
    """For a key: it changes with devshim's version, and with any file below the folder, as in a checkout."""
    paths = [os.path.join(at, name) for at, _, names in os.walk(folder) if "__pycache__" not in at for name in names]
    return __version__, sorted(map(os.path.getmtime, paths))


def recall(name: object, key: object) -> Any:
    """The JSON data that `remember` stored under this name and key, or None."""
    data = read(_fact(name), _digest(key))
    return None if data is None else json.loads(data)


def remember(name: object, key: object, value: Any) -> None:
    write(_fact(name), _digest(key), json.dumps(value).encode())


def remembered(name: object, key: object, compute: Callable[[], Any]) -> Any:
    if (value := recall(name, key)) is None:
        remember(name, key, value := compute())
    return value


def _fact(name: object) -> str:
    return os.path.join(folder(), "devshim-probes", _digest(name).hex())


def _digest(value: object) -> bytes:
    return source_hash(ascii(value).encode())


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(4, "little")
