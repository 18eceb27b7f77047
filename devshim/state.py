"""What devshim is doing in this process."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from devshim.options import Options

if TYPE_CHECKING:
    from devshim.session import Session
    from devshim.target import Target


class State:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.session: Session | None = None
        self.options = Options()
        self.stand_ins: dict[str, Callable[[str], Any]] = {}
        self.source_adapters: dict[bytes, Callable[..., Any]] = {}
        # Set once torch is imported.
        self.loaded_target: Target | None = None
        # The type of the target's device. Reading it from a torch.device takes a third of a microsecond.
        self.real_type = ""
        # Until the program asks for CUDA, it must run exactly as it would without devshim.
        self.cuda_requested = False
        # The index that the program last selected, which may lie beyond the real devices.
        self.current_index = 0
        # In code that was compiled before `patch()`, the lines whose `.to(...)` names the host.
        self.host_lines: set[tuple[str, int]] = set()

    @property
    def target(self) -> Target:
        if self.loaded_target is None:
            raise RuntimeError("this stand-in for CUDA was used after devshim.unpatch()")
        return self.loaded_target


state = State()
