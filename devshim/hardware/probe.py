"""Settles whether a device works by using it in a child process, since a bad one may crash or hang."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from devshim.core import cache, session

TIME_LIMIT_SECONDS = 90
# Code prints this before it imports torch, and something else afterwards.
IMPORTING = "importing torch"
# This failure says nothing about the GPU. A network disk can cause it.
SLOW_IMPORT = "torch took too long to import"

# Defines `operate`. A wheel with no kernels for the card passes is_available(), so only an operator settles it.
OPERATION = f"""
print("{IMPORTING}")
import torch
print("trying the GPU")

def operate(device):
    try:
        x = torch.ones(8, 8, device=device)
        assert (x @ x).sum().item() == 512, "the GPU computed a wrong result"
    except RuntimeError as error:
        # Other jobs may have filled the GPU. That says nothing against the machine.
        if not any(word in str(error) for word in ("out of memory", "ALLOC_FAILED", "busy")):
            raise
"""
CUDA_OPERATION = OPERATION + 'operate("cuda"); print(torch.cuda.get_device_name(0))'


class ProbeResult(NamedTuple):
    works: bool
    # The last line that the code printed, or the reason why it failed.
    text: str

    def data(self) -> Any:
        return json.loads(self.text)


def probe(
    code: str, environment: Mapping[str, str | None], circumstances: object, boot: object, again: bool
) -> ProbeResult:
    """Run the code, or recall its verdict in the same circumstances.

    A failure is also retried when `boot` changes, and every time if that is None.
    """
    name = [sys.executable, code, environment, circumstances]
    stored = None if again else cache.recall(name, None)
    if stored is None or not (stored["verdict"][0] or (boot is not None and stored["boot"] == repr(boot))):
        stored = {"verdict": _run(code, environment), "boot": repr(boot)}
        if stored["verdict"].text != SLOW_IMPORT:
            cache.remember(name, None, stored)
    return ProbeResult(*stored["verdict"])


def _run(code: str, environment: Mapping[str, str | None]) -> ProbeResult:
    from devshim.hardware.child_process import Child

    child = Child(code, {**environment, session.VARIABLE: None})
    lines = list(child.lines(TIME_LIMIT_SECONDS))
    if child.timed_out and lines[-1:] == [IMPORTING]:
        return ProbeResult(False, SLOW_IMPORT)
    return ProbeResult(False, child.failure) if child.failure else ProbeResult(True, "".join(lines[-1:]))
