"""The CUDA extensions that this environment's packages were installed without, for the message when one is imported."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path

from devshim.core import cache

_FACT = "extensions left out", sys.prefix


def record(reports: str) -> None:
    """`reports` is the file in which the builds say what they could not do."""
    lines = Path(reports).read_text(encoding="utf-8").splitlines() if os.path.exists(reports) else []
    if skipped := {name for event, name in map(json.loads, lines) if event == "skipped"}:
        cache.remember(_FACT, "", sorted({*names(), *skipped}))


def names() -> list[str]:
    return list(cache.recall(_FACT, "") or ())
