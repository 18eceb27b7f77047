"""Takes the user's name, the host's name and serial numbers out of text that is to be shared."""

from __future__ import annotations

import contextlib
import getpass
import os
import platform
import re
import sys
from typing import Any

from devshim.hardware import commands
from devshim.hardware.machine import Machine


def scrubbed(value: Any) -> Any:
    """For text, or JSON data with text in it."""
    if isinstance(value, dict):
        return {key: scrubbed(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [scrubbed(item) for item in value]
    if not isinstance(value, str):
        return value
    text = value.replace(commands.python(Machine()), "python").replace(sys.executable, "python")
    if len(home := os.path.expanduser("~")) > 1:
        text = text.replace(home, "~")
    text = re.sub(r"(/home/|/Users/|\\Users\\)[^/\\\s]+", r"\1USER", text)
    text = re.sub(r"\b(GPU|MIG)-[0-9a-fA-F][0-9a-fA-F-]*", r"\1-SERIAL", text)
    for name, stand_in in _own_names().items():
        # Not inside a command's URL or flag, which a host called "pytorch" or "rocm" would break.
        word = rf"https?://\S+|(?<![\w-])({re.escape(name)})(?![\w-])"
        text = re.sub(word, lambda match, stand_in=stand_in: stand_in if match[1] else match[0], text)  # type: ignore[misc]
    return text


def _own_names() -> dict[str, str]:
    names = {platform.node(): "HOST", platform.node().partition(".")[0]: "HOST"}
    with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
        names[getpass.getuser()] = "USER"
    # These name nobody, and are words of the report.
    common = {"", "amd", "nvidia", "intel", "cpu", "cuda", "rocm", "torch", "python", "docker", "ubuntu", "linux"}
    return {name: stand_in for name, stand_in in names.items() if name not in common}
