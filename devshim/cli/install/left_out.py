"""The CUDA extensions that this environment's packages were installed without, for the message when one is imported."""

from __future__ import annotations

import sys

from devshim.core import cache

_FACT = "extensions left out", sys.prefix


def record(events: list[tuple[str, str]]) -> None:
    """`events` say what the builds could not do."""
    if skipped := {name for event, name in events if event == "skipped"}:
        cache.remember(_FACT, "", sorted({*names(), *skipped}))


def names() -> list[str]:
    return list(cache.recall(_FACT, "") or ())
