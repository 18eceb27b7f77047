"""Settles whether a device works by using it in a child process, since a bad one may crash or hang."""

from __future__ import annotations

import json
import os
import sys
from importlib.util import source_hash
from typing import NamedTuple

from devshim import cache, session

TIME_LIMIT_SECONDS = 120


class Verdict(NamedTuple):
    works: bool
    # The last line that the code printed, or the reason why it failed.
    text: str


def probe(code: str, circumstances: object, environment: dict[str, str] | None = None) -> Verdict:
    """Run the code. A success is remembered for as long as the JSON data `circumstances` is the same.

    A failure is not: a GPU that was only full or busy must not stay written off.
    """
    key = json.dumps([code, sys.executable, circumstances, environment]).encode()
    path = os.path.join(cache.folder(), "devshim-probes", source_hash(key).hex())
    if (remembered := cache.read(path, key)) is not None:
        return Verdict(True, remembered.decode())
    verdict = _run(code, environment or {})
    if verdict.works:
        cache.write(path, key, verdict.text.encode())
    return verdict


def _run(code: str, environment: dict[str, str]) -> Verdict:
    import subprocess

    variables = {name: value for name, value in os.environ.items() if name != session.VARIABLE} | environment
    # The same torch as this process would import, and nothing from the current folder.
    program = f"import sys; sys.path[:] = {sys.path!a}\n{code}"
    try:
        child = subprocess.run(
            [sys.executable, "-c", program],
            env=variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIME_LIMIT_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return Verdict(False, f"it gave no answer in {TIME_LIMIT_SECONDS} seconds")
    if child.returncode == 0:
        return Verdict(True, child.stdout.strip().rpartition("\n")[2])
    errors = [line for line in child.stderr.splitlines() if line.partition(":")[0].endswith("Error")]
    return Verdict(False, errors[-1] if errors else f"it ended with status {child.returncode}")
