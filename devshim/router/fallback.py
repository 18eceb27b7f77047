"""An engine that fails while it runs gives way to the unchanged graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from devshim import engines
from devshim.notices import report_compromise
from devshim.router.graph import Graph, Runner
from devshim.router.records import Route
from devshim.router.trials import require_agreement

# An export for changing sizes was checked at one. This many others are checked as they come.
_SHAPES_TO_CHECK = 3


def guarded(graph: Graph, runner: Runner, route: Route) -> Runner:
    """For a graph with no side effects, which can safely be run again."""
    unchanged = graph.unchanged
    checked = {_shapes(graph.inputs)}
    checking = graph.is_dynamic and route.engine != "inductor"

    def run(*inputs: Any) -> Sequence[Any]:
        nonlocal runner, checking
        try:
            outputs = runner(*inputs)
            if checking and (shapes := _shapes(inputs)) not in checked:
                require_agreement(outputs, unchanged(*inputs))
                checked.add(shapes)
                checking = len(checked) <= _SHAPES_TO_CHECK
            return outputs
        except Exception as error:
            reason = engines.explain(error)
        # If this fails too, the fault is the input's: the user gets torch's own error, and the engine stays.
        outputs = unchanged(*inputs)
        runner, checking = unchanged, False
        give_up(route, reason)
        return outputs

    return run


def give_up(route: Route, reason: str, part: str = "") -> None:
    route.reasons[route.engine] = f"{part}{reason}"
    report_compromise(f"{route.engine} could not run {route.graph} ({part}{reason}), so that runs uncompiled")
    route.engine, route.frozen_weights = engines.UNCHANGED, 0
    route.reasons.pop(engines.UNCHANGED, None)


def on_failure(route: Route) -> Callable[[str, str], None]:
    def report(part: str, reason: str) -> None:
        if route.engine != engines.UNCHANGED:
            give_up(route, reason, f"{part}: ")

    return report


def _shapes(inputs: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(value.shape if isinstance(value, torch.Tensor) else value for value in inputs)
