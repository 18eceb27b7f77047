"""What `--profile` prints at exit. Each part of devshim that measures something adds a section."""

from __future__ import annotations

import atexit
from collections.abc import Callable, Sequence

from devshim.notices import say
from devshim.state import state

Rows = Sequence[Sequence[object]]

_sections: dict[str, tuple[Sequence[str], Callable[[], Rows]]] = {}


def add_section(title: str, columns: Sequence[str], rows: Callable[[], Rows]) -> None:
    """Under --profile, print this table at exit. `rows` is called only then."""
    if not _sections:
        atexit.register(_print_sections)
    _sections[title] = columns, rows


def _print_sections() -> None:
    if not state.options.profile:
        return
    for title, (columns, read_rows) in _sections.items():
        rows = [[str(cell) for cell in row] for row in read_rows()]
        say(f"{title}:" if rows else f"{title}: none")
        widths = [max(map(len, column)) for column in zip(columns, *rows, strict=True)]
        for row in [columns, *rows] if rows else ():
            say("  " + "  ".join(map(str.ljust, row, widths)).rstrip())
