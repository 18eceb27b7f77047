"""Answers device questions at run time, in the way that the rewrite decided."""

from __future__ import annotations

import functools
import sys
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from devshim.rewrite.answers import NO, YES
from devshim.runtime import COMPARISONS, placement
from devshim.runtime.placement import names_cuda
from devshim.state import state

# A comparison's operator, the kind of each side, and the device that it spells out. See `questions.Comparison`.
Rule = tuple[str, str, str, str | None]
_Device = torch.device


class _OnCuda:
    """Takes the place of a tensor, or of its device, for one question."""

    is_cuda = True
    is_cpu = False

    def get_device(self) -> int:
        return state.current_index

    @property
    def index(self) -> int:
        return state.current_index


_ON_CUDA = _OnCuda()


def asked(subject: Any, answer: str) -> Any:
    if answer == YES and state.cuda_requested:
        if isinstance(subject, Tensor):
            if subject.is_cpu if state.real_type == "cpu" else subject.device.type == state.real_type:
                return _ON_CUDA
        elif isinstance(subject, torch.device) and subject.type == state.real_type:
            return _ON_CUDA
    return subject


def as_cuda_type(value: Any) -> Any:
    return "cuda" if type(value) is str and value == state.real_type and state.cuda_requested else value


def unless_denied(value: Any, answer: str) -> Any:
    return False if answer == NO else value


def reanswer(stored: Any, without_cuda: bool) -> Any:
    return without_cuda if stored is (not without_cuda) else stored


def compare(left: Any, right: Any, rule: Rule, answer: str) -> Any:
    # Comparing two strings or two devices has no side effect, and always gives the same result.
    kind = type(left)
    if kind is type(right) and (kind is str or kind is _Device) and state.cuda_requested and not is_dynamo_compiling():
        return remembered(left, right, rule, answer)
    return _compare(left, right, rule, answer)


def _compare(left: Any, right: Any, rule: Rule, answer: str) -> Any:
    left, right = operands(left, right, rule, answer)
    return COMPARISONS[rule[0]](left, right)


remembered = functools.lru_cache(maxsize=1024)(_compare)


def compare_mapped(left: Any, right: Any, rule: Rule, answer: str) -> Any:
    """Where "cuda" is real, only an index that was mapped can mislead: `x.device == torch.device("cuda:3")`."""
    if "device" in rule[1:3] and isinstance(left, torch.device) and isinstance(right, torch.device):
        left, right = placement.device(left), placement.device(right)
    return COMPARISONS[rule[0]](left, right)


def operands(left: Any, right: Any, rule: Rule, answer: str) -> tuple[Any, Any]:
    """Respell the side of a comparison that is a device, so that Python's own result is the answer."""
    _, left_kind, right_kind, literal = rule
    if answer == YES and state.cuda_requested:
        if left_kind:
            left = _as_cuda(left, left_kind, right, literal)
        if right_kind:
            right = _as_cuda(right, right_kind, left, literal)
    elif answer == NO and literal:
        left, right = (as_host(left), right) if left_kind else (left, as_host(right))
    return left, right


def _as_cuda(value: Any, kind: str, other: Any, literal: str | None) -> Any:
    # Where the device is the CPU, a "cpu" that the program chose itself is no sign of CUDA.
    if state.real_type == "cpu" and (kind.startswith("held") or (isinstance(value, str) and kind != "text")):
        return value
    spelled = _cuda_in(other)
    if spelled is None and literal != "cpu":
        return value
    if isinstance(value, torch.device):
        if value.type != state.real_type:
            return value
        return spelled if isinstance(spelled, torch.device) else torch.device("cuda", state.current_index)
    if not isinstance(value, str):
        return value
    if value.partition(":")[0] == state.real_type:
        return spelled if isinstance(spelled, str) else "cuda"
    package, _, tensor_type = value.rpartition(".")
    return (
        f"torch.cuda.{tensor_type}"
        if package == ("torch" if state.real_type == "cpu" else f"torch.{state.real_type}")
        else value
    )


def _cuda_in(other: Any) -> Any:
    """The other side, or its item, that names CUDA. A tensor on "cuda" matches it whatever its index."""
    if isinstance(other, (tuple, list, set, frozenset)):  # Dynamo cannot trace a union here.
        for item in other:
            if _cuda_in(item) is not None:
                return item
    if isinstance(other, str):
        return other if other.startswith(("cuda", "torch.cuda")) else None
    return other if isinstance(other, torch.device) and other.type == "cuda" else None


def as_host(value: Any) -> Any:
    if isinstance(value, torch.device):
        return torch.device("cpu") if value.type == "cuda" else value
    return "cpu" if isinstance(value, str) and names_cuda(value) else value


def answer_for_caller(function: str, positive: bool, fallback: str) -> str:
    """The answer for a question that `function` returns, from what its caller does with the result."""
    if is_dynamo_compiling():
        return fallback
    frame: FrameType | None = sys._getframe(1)
    while True:
        while frame is not None and frame.f_code.co_name in ("<genexpr>", "<listcomp>"):
            frame = frame.f_back
        if frame is None or frame.f_code.co_name != function or frame.f_back is None:
            return fallback
        frame = frame.f_back
        decision = _decision_at(frame.f_code, frame.f_lasti, frame.f_lineno, function, positive)
        if decision is None:
            return fallback
        if decision.returned_by is None:
            return str(decision.answer)
        (function, positive), fallback = decision.returned_by, decision.answer


_decisions: dict[tuple[str, int, int, str, bool], Any] = {}


def _decision_at(code: CodeType, offset: int, line: int, function: str, positive: bool) -> Any:
    key = code.co_filename, line, offset, function, positive
    if key not in _decisions:
        from devshim.runtime.call_sites import decide_call

        # Python 3.10 has no columns. There the call is found by its name.
        columns = list(code.co_positions())[offset // 2][2:] if sys.version_info >= (3, 11) else ()
        _decisions[key] = decide_call(code.co_filename, line, columns, function, positive)
    return _decisions[key]
