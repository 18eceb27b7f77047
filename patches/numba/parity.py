"""Where numba's own CUDA target has fallen behind NVIDIA's numba-cuda, for which programs are now written."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numba
from numba import cuda
from numba.cpython import builtins
from numba.cuda.dispatcher import CUDADispatcher
from numba.cuda.target import CUDATargetContext

from devshim.core.patcher import Patcher

from . import libdevice


def install(patcher: Patcher) -> None:
    names = {name: getattr(numba.types, name) for name in numba.types.__all__}
    names |= {name: functools.partial(getattr(numba, name), target="cuda") for name in ("vectorize", "guvectorize")}
    for module in (cuda, cuda.types):
        for name in names.keys() - vars(module).keys():
            patcher.set(module, name, names[name])
    template, compare = CUDADispatcher.get_call_template, builtins.do_minmax

    @patcher.replace(CUDADispatcher, "get_call_template")
    def get_call_template(self: Any, args: Any, keywords: Any) -> Any:
        # Without this no function with *args can be called, and `min` and `max` have become such.
        return template(self, self._compiler.fold_argument_types(args, keywords)[1], {})

    @patcher.replace(builtins, "do_minmax")
    def do_minmax(context: Any, builder: Any, kinds: Any, args: Any, comparison: Any) -> Any:
        are_floats = len(kinds) == 2 and set(kinds) <= {numba.float32, numba.float64}
        if not (are_floats and isinstance(context, CUDATargetContext)):
            return compare(context, builder, kinds, args, comparison)
        # On a GPU, these ignore a NaN.
        values = (context.cast(builder, value, kind, max(kinds)) for value, kind in zip(args, kinds, strict=True))
        return libdevice.intrinsic(builder, "maxnum" if comparison is operator.gt else "minnum", *values)
