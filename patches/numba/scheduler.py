"""Answers the threads that wait in a warp operation. Compiled code answers those at a block's barrier."""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterable, Mapping
from typing import Any

from devshim.core.logging import located
from devshim.errors import DevshimError

WARP_SIZE = 32
# Each thread of a block has a row of 64-bit numbers. MASK has the lanes that take part.
Column = enum.IntEnum("Column", "STATE MASK VALUE SOURCE REPLY", start=0)
# A thread has returned, may go on, or waits for one of these.
State = enum.IntEnum("State", "DONE READY BLOCK GRID WARP SHUFFLE BALLOT MATCH ACTIVE", start=0)
_GRID, _ACTIVE = int(State.GRID), int(State.ACTIVE)
_Lanes = Mapping[int, list[int]]


def release(table: Any) -> bool:
    """Makes ready the threads whose wait is over. Returns whether they must first wait for the rest of the grid."""
    waiting = {number: row for number, row in enumerate(table.tolist()) if row[0]}
    is_for_grid = all(row[0] == _GRID for row in waiting.values())
    replies = dict.fromkeys(waiting, 0) if is_for_grid else _meet_in_warps(waiting)
    if not replies:
        reason = "this kernel would hang: its threads wait for each other at different barriers"
        raise DevshimError(located(f"{reason}; name only the lanes that take part in a warp's mask"))
    table[list(replies), Column.STATE] = State.READY
    table[list(replies), Column.REPLY] = list(replies.values())
    return is_for_grid


def _meet_in_warps(waiting: _Lanes) -> dict[int, int]:
    # Lanes that have returned hold nobody up.
    alive: dict[int, int] = {}
    groups: dict[tuple[int, int, int], dict[int, list[int]]] = {}
    for number, row in waiting.items():
        warp, lane = divmod(number, WARP_SIZE)
        alive[warp] = alive.get(warp, 0) | 1 << lane
        if row[0] > _GRID:
            groups.setdefault((warp, row[0], row[1]), {})[lane] = row
    met = {}
    for (warp, state, mask), lanes in groups.items():
        if state != _ACTIVE and not mask & alive[warp] & ~_mask(lanes):
            met[warp, state, mask] = lanes
    # Lanes that can still go on may yet arrive where others ask which are active.
    busy = {warp for warp, _, _ in met}
    met |= {key: lanes for key, lanes in groups.items() if key[1] == _ACTIVE and key[0] not in busy}
    return {
        warp * WARP_SIZE + lane: reply
        for (warp, state, _), lanes in met.items()
        for lane, reply in _replies(state, lanes).items()
    }


def _replies(state: int, lanes: _Lanes) -> dict[int, int]:
    values = {lane: row[Column.VALUE] for lane, row in lanes.items()}
    if state == State.SHUFFLE:
        return {lane: values.get(row[Column.SOURCE], 0) for lane, row in lanes.items()}
    # The high half has the lanes that took part, and the low half those that were chosen.
    present = _mask(lanes) << 32
    if state == State.MATCH:
        equal = functools.cache(lambda wanted: _mask(lane for lane, value in values.items() if value == wanted))
        return {lane: present | equal(value) for lane, value in values.items()}
    return dict.fromkeys(lanes, present | _mask(lane for lane, value in values.items() if value))


def _mask(lanes: Iterable[int]) -> int:
    return sum(1 << lane for lane in lanes)
