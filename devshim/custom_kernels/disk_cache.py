"""Keeps a kernel's IR and its compiled code in devshim's cache."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable

from devshim.core import cache


def folder() -> str:
    return os.path.join(cache.folder(), "devshim-kernels")


def remembered(key: object, make: Callable[[], bytes]) -> bytes:
    path = os.path.join(folder(), hashlib.sha256(ascii(key).encode()).hexdigest()[:32])
    stamp = hashlib.sha256(ascii(cache.source_stamp(os.path.dirname(__file__))).encode()).digest()
    if (data := cache.read(path, stamp)) is None:
        cache.write(path, stamp, data := make())
    return data
