"""Reads the file that `-r` names, as people save one."""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path
from typing import Any

from devshim.cli.install import uv_lock
from devshim.core.logging import log
from devshim.core.text import decode
from devshim.errors import UsageError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# What a copy from a web page or a word processor brings along.
_PASTED = str.maketrans("\u00a0\u2018\u2019\u201c\u201d", " ''\"\"", "\u200b\ufeff")


def read(path: str) -> str:
    """The text for pip to parse."""
    text = decode(Path(path).read_bytes())
    if os.path.basename(path).lower() == "pyproject.toml":
        return _dependencies(path, text)
    if os.path.basename(path).lower() == "uv.lock":
        return _locked(path, text)
    if re.search(r"(?m)^dependencies:", text):
        raise UsageError(f"{path} is an environment for conda, which pip cannot read; name its packages instead")
    return text.translate(_PASTED)


def _dependencies(path: str, text: str) -> str:
    """Many projects that are run with uv list what they need there, and cannot be installed themselves."""
    listed = _toml(path, text).get("project", {}).get("dependencies")
    if not isinstance(listed, list):
        raise UsageError(f"{path} has no list of dependencies under [project]; install its folder, with -e")
    if (lock := Path(path).with_name("uv.lock")).is_file():
        log(f"this takes the newest releases; `devshim install -r {lock}` takes those that the project was tested with")
    return "\n".join(map(str, listed))


def _locked(path: str, text: str) -> str:
    try:
        return "\n".join(uv_lock.requirements(_toml(path, text), Path(path).parent))
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise UsageError(f"{path} is not a lock that devshim can read ({error!r}); use -r pyproject.toml") from error


def _toml(path: str, text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not TOML: {error}") from error
