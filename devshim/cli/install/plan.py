"""What `devshim install` hands to pip's process."""

from __future__ import annotations

from typing import NamedTuple

from devshim.cli.install.policy import Policy
from devshim.core.session import Session


class Plan(NamedTuple):
    policy: Policy
    device: str
    # Builds run under this session, where CUDA sources can be compiled for the device. If None, those are skipped.
    session: Session | None
    # The device is the CPU, so only a package that has nothing but CUDA code is built under the session.
    prefers_cpu_code: bool
    # If torch is absent and pip would choose the wrong build, the command that installs the right one.
    torch_command: str | None
