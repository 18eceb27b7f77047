"""Rewritten bytecode, kept apart from `__pycache__` so that plain Python never finds it."""

from __future__ import annotations

import marshal
import os
import sys
from importlib.util import MAGIC_NUMBER, source_hash
from types import CodeType
from typing import NamedTuple

from devshim import rewrite
from devshim.core import cache
from devshim.core.state import state


class Compiled(NamedTuple):
    code: CodeType
    changed: bool
    # For --verbose: a line number and what happens there.
    remarks: tuple[tuple[int, str], ...]


def load(path: str, source: bytes) -> Compiled | None:
    data = cache.read(_entry(path), _key(path, source))
    return None if data is None else Compiled(*marshal.loads(data))


def store(path: str, source: bytes, compiled: Compiled) -> None:
    """Also with PYTHONDONTWRITEBYTECODE, which many images set: there pip has compiled each library for Python."""
    cache.write(_entry(path), _key(path, source), marshal.dumps(tuple(compiled)))


def rewriter_version() -> str:
    """Changes with all, but the source, that shapes the rewrite."""
    return source_hash(repr((cache.source_stamp(rewrite.__path__[0]), sorted(state.suppliers))).encode()).hex()


def _entry(path: str) -> str:
    assert state.session is not None
    name = f"{source_hash(os.fsencode(path)).hex()}.{sys.implementation.cache_tag}.{sys.flags.optimize}"
    prefix = None if sys.dont_write_bytecode else sys.pycache_prefix
    return os.path.join(prefix or state.session.cache_folder, "devshim-bytecode", name)


def _key(path: str, source: bytes) -> bytes:
    return MAGIC_NUMBER + rewriter_version().encode() + source_hash(source) + os.fsencode(path) + b"\0"
