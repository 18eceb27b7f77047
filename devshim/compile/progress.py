"""Says what the router is doing, once it has kept the user waiting."""

from __future__ import annotations

import threading

from devshim.core.logging import log_once_for_ranks
from devshim.core.state import state

PATIENCE_SECONDS = 10


class Progress:
    def __init__(self, graph: str) -> None:
        self._graph, self._stage, self._is_long = graph, "reading it", False
        self._timer = threading.Timer(PATIENCE_SECONDS, self._say)
        self._timer.daemon = True

    def __enter__(self) -> Progress:
        self._timer.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._timer.cancel()

    def stage(self, text: str) -> None:
        self._stage = text
        if self._is_long:
            self._say()

    def _say(self) -> None:
        self._is_long = True
        if not state.options.quiet:
            log_once_for_ranks(f"choosing an engine for {self._graph}: {self._stage}")
