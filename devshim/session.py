"""The decisions that a process hands to its children, so that none detects the hardware again."""

from __future__ import annotations

import json
import os
from typing import NamedTuple

from devshim.backend import Detection
from devshim.options import Options

VARIABLE = "DEVSHIM_SESSION"
SITE_FOLDER = os.path.join(os.path.dirname(__file__), "launch", "site")


class Session(NamedTuple):
    options: Options
    backend_module: str
    detection: Detection
    patch_modules: list[str]
    cache_folder: str
    banner: str

    def environment(self) -> dict[str, str | None]:
        """The variables that put a Python process under this session. None removes one."""
        if self.detection.native:
            return {**self.detection.environment, VARIABLE: None}
        # The folder holds a sitecustomize, for interpreters in which devshim is not installed.
        path = os.environ.get("PYTHONPATH", "")
        if SITE_FOLDER not in path.split(os.pathsep):
            path = SITE_FOLDER + os.pathsep + path if path else SITE_FOLDER
        return {**self.detection.environment, VARIABLE: json.dumps(self), "PYTHONPATH": path}


def inherited() -> Session | None:
    if not os.environ.get(VARIABLE):
        return None
    options, backend_module, detection, *rest = json.loads(os.environ[VARIABLE])
    options = Options._make(tuple(value) if isinstance(value, list) else value for value in options)
    return Session(options, backend_module, Detection(*detection), *rest)


def export(variables: dict[str, str | None]) -> dict[str, str | None]:
    """Put the variables in this process's environment, and return what they replaced."""
    before = {name: os.environ.get(name) for name in variables}
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    return before
