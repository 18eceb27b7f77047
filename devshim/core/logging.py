"""Messages and warnings for the user, always on stderr, and the line of the program that they concern."""

from __future__ import annotations

import errno
import os
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from devshim.core import scope
from devshim.core.state import state
from devshim.errors import DevshimError

_warned: set[str] = set()
_NOT_THE_PROGRAM = {"devshim", "torch", "triton", "contextlib", "functools", "importlib", "pickle", "os", "collections"}


def log(*lines: str) -> None:
    """In one write, so that the lines of several processes do not mix."""
    if sys.stderr is not None:
        sys.stderr.write("".join(f"devshim: {printable(line)}\n" for line in lines))


def log_once_for_ranks(line: str) -> None:
    """For a line that each rank of a job would print."""
    if not _another_rank_has_warned(line):
        log(line)


def printable(text: str) -> str:
    """Paths and names come from outside, and must not reach the terminal as control codes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def warn_once(message: str, topic: str | None = None, where: str = "") -> None:
    if (topic or message) not in _warned:
        _warned.add(topic or message)
        if not _is_repeating_the_parent() and not _another_rank_has_warned(topic or message):
            log(f"{where}: {message}" if where else located(message))


def _is_repeating_the_parent() -> bool:
    """A spawned worker first runs the top level of the main script again, for which its parent has warned."""
    return any(
        frame.f_globals.get("__name__") == "__mp_main__" and frame.f_code.co_name == "<module>"
        for frame in program_frames()
    )


def _another_rank_has_warned(topic: str) -> bool:
    """The first rank takes a name that Linux frees when it exits. Ranks with another stderr warn for themselves."""
    # A program that starts its own workers may set only the port.
    is_started_as_rank = "RANK" in os.environ or "MASTER_PORT" in os.environ
    is_rank = is_started_as_rank or getattr(sys.modules.get("torch.distributed"), "is_initialized", bool)()
    if not is_rank or sys.platform != "linux":
        return False
    import hashlib
    import socket

    try:
        stream = os.fstat(sys.stderr.fileno())
        job = stream.st_dev, stream.st_ino, os.environ.get("MASTER_PORT"), topic
        with socket.socket(socket.AF_UNIX) as claim:
            claim.bind(f"\0devshim-{hashlib.sha256(ascii(job).encode()).hexdigest()}")
            claim.detach()
    except (OSError, AttributeError) as error:
        return getattr(error, "errno", None) == errno.EADDRINUSE
    return False


def warn_or_raise(message: str) -> None:
    """Warn once that precision changed or an operator fell back. Under --strict, stop instead."""
    if state.options.strict:
        raise DevshimError(located(message) + "; leave out --strict to allow this")
    warn_once(message)


def located(message: str) -> str:
    """Put the program's current file and line in front of a message."""
    return f"{where}: {message}" if (where := place()) else message


def place() -> str:
    """The program's current file and line, or "" if none of it is running."""
    frames = list(program_frames()) or list(_outside_libraries(_waiting_for_backward()))
    # The user can act on a line of their own, less so on a library's.
    frame = next(filter(_is_users, frames), frames[0] if frames else None)
    return place_of(frame) if frame else ""


def place_of(frame: FrameType) -> str:
    return f"{shown_name(frame.f_code.co_filename)}:{frame.f_lineno}"


def running_shell() -> Any:
    """IPython's shell, or None outside one."""
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()


def in_kernel() -> bool:
    """In a notebook's kernel, what is printed at exit reaches nobody."""
    return hasattr(running_shell(), "kernel")


def shown_name(path: str) -> str:
    """A file's path, or `In[3]` for a cell, which IPython compiles under a name that means nothing to the user."""
    cell = getattr(getattr(running_shell(), "compile", None), "format_code_name", lambda path: None)(path)
    return str(cell[1]) if cell else path


def _is_users(frame: FrameType) -> bool:
    path, package = frame.f_code.co_filename, str(frame.f_globals.get("__name__")).partition(".")[0]
    return not is_installed(frame) and package not in sys.stdlib_module_names and path.endswith((".py", ">"))


def is_installed(frame: FrameType) -> bool:
    """Generated code, such as a dataclass's `__init__`, has no file of its own and belongs to its module's."""
    return scope.is_installed(frame.f_code.co_filename) or scope.is_installed(str(frame.f_globals.get("__file__")))


def _waiting_for_backward() -> FrameType | None:
    """A GPU's backward pass runs in a thread of torch's, while the program's own thread waits."""
    waiting = (frame for frame in sys._current_frames().values() if frame.f_code.co_name == "_engine_run_backward")
    return next(waiting, None)


def program_frames() -> Iterator[FrameType]:
    """The callers that belong to the user's program or its libraries, innermost first."""
    return _outside_libraries(sys._getframe(1))


def _outside_libraries(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _NOT_THE_PROGRAM:
            yield frame
        frame = frame.f_back
