"""What runtime/python.h calls. Installed extensions call it too, so these names and signatures must stay."""

from __future__ import annotations

import ctypes
import os
import weakref
from typing import Any, cast

import torch
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode

from devshim.core.logging import log, warn_once
from devshim.core.state import state
from devshim.runtime.cuda import graphs
from devshim.runtime.threads import exported_by_torch, python_parallel

from .vectors import engine
from .vectors.ir import UnsupportedError

thread_count = torch.get_num_threads


def parallel_entry() -> int | None:
    return ctypes.cast(cast(Any, exported_by_torch("GOMP_parallel") or python_parallel), ctypes.c_void_p).value


def warn(message: bytes) -> None:
    where, _, text = os.fsdecode(message).partition(": the CUDA kernel ")
    warn_once(f"the CUDA kernel {text}", os.fsdecode(message), where)


def vectorize(kernel: bytes, listing: bytes, symbols: int, x: int, y: int, z: int) -> int | None:
    try:
        return engine.compiled(listing, symbols, (x, y, z))
    except UnsupportedError as error:
        explain_fibers(kernel, os.fsencode(str(error)))
    except Exception as error:  # Fibers can still run it, whatever went wrong.
        warn(kernel + os.fsencode(f"runs as scalar code, which is slower: {type(error).__name__}: {error}"))
    return None


def explain_fibers(kernel: bytes, reason: bytes) -> None:
    if state.options.verbose:
        log(f"{os.fsdecode(kernel)}runs as scalar code: {os.fsdecode(reason)}")


def is_capturing() -> bool:
    """Inside an operator the recorder is off, since it records the whole operator."""
    return graphs.is_current_stream_capturing() and _get_current_dispatch_mode() is not None


def record(work: int, replay: int, release: int) -> None:
    """As on a GPU, the work is not done now. `replay` does it, and returns an error's text or null."""

    def run(anchor: torch.Tensor) -> None:
        if error := ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_void_p)(replay)(work):
            raise RuntimeError(os.fsdecode(error))

    weakref.finalize(run, ctypes.CFUNCTYPE(None, ctypes.c_void_p)(release), work)
    # A graph keeps only the steps that have a tensor which is not the host's.
    with _disable_current_modes():
        anchor = torch.empty(0)
    graphs.capture_call(run, (anchor,), {}, [], runs_now=False)
