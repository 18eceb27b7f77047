"""Mends the habits of CUDA source that torch's hipify leaves and hipcc refuses. Every line keeps its number."""

from __future__ import annotations

import re
from pathlib import Path

from devshim.custom_kernels.cuda.mirror import INCLUDE_LINE

INCLUDE = Path(__file__).with_name("include")

_RUNTIME = "hip/hip_runtime.h"
_HEADERS = {
    r"device_(launch_parameters|atomic_functions|types)\.h|(crt/)?(math|common|device)_functions\.h": _RUNTIME,
    r"sm_\d+_(atomic_functions|intrinsics)\.h|vector_functions\.h|builtin_types\.h|(crt/)?host_defines\.h": _RUNTIME,
    r"cuda_pipeline(_primitives)?\.h": _RUNTIME,
    r"math_constants\.h": "hip/hip_math_constants.h",
    r"cuda_(fp8|bf16)\.h": r"hip/hip_\1.h",
    r"cub/.+": "hipcub/hipcub.hpp",
    r"cuda/std/(\w+)": r"\1",
    r"cooperative_groups/(reduce|scan)\.h": (INCLUDE / "group_algorithms.h").as_posix(),
}
# HIP lacks these, or wants a mask of 64 bits. include/intrinsics.h has each, with "devshim" in front.
_INTRINSICS = r"""
    __(?:shfl|shfl_up|shfl_down|shfl_xor|ballot|any|all|match_any|reduce_(?:add|min|max|and|or|xor))_sync
    |__syncwarp|__trap|__nanosleep|__dp4a|__ld(?:ca|cg|cs|lu|cv)|__st(?:wb|cg|cs|wt)
    |__pipeline_(?:memcpy_async|commit|wait_prior)
"""
_NAMES = {
    rf"(?x)\b({_INTRINSICS})\b": r"devshim\1",
    r"\b(?:__)?nv_bfloat(162?)\b": r"__hip_bfloat\1",
    r"\b__nv_(fp8(?:x[24])?_(?:e4m3|e5m2|storage_t))\b": r"__hip_\1",
    r"\bCUDART_((?:INF|NAN|PI|SQRT|L[2GN]|MIN_DENORM|MAX_NORMAL|NEG_ZERO|ZERO|ONE|THIRD|TWO|2_OVER)\w*)": r"HIP_\1",
    r"\b__CUDA_NO_(\w+)": r"__HIP_NO_\1",
    r"\b__grid_constant__\b": "",
}
# A file that knows of HIP may have filled these itself.
_NAMESPACES = {r"\bcuda::std::": "std::", r"\bcub::": "hipcub::", r"\bnamespace cub;": "namespace hipcub;"}
# A GPU with half arithmetic and double atomics, but no tensor cores.
_CUDA_ARCH = "DEVSHIM_CUDA_ARCH"

KNOWS_HIP = re.compile(r"\b(USE_ROCM|__HIP__|__HIPCC__|__HIP_PLATFORM_\w+|__HIP_DEVICE_COMPILE__)\b")
DECLARES_WARP_SIZE = re.compile(r"\b(int|unsigned|auto|\w+_t|define)[ \t]+warpSize\b")
_COMMENT_OR_LITERAL = r"""//[^\n]*|/\*.*?(?:\*/|\Z)|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'"""
_LAUNCH = re.compile(
    rf"(?s){_COMMENT_OR_LITERAL}|\boperator\s*<<|(?P<open><\s*<\s*<)(?P<sizes>[^;]*?)(?P<close>>\s*>\s*>)(?=[\s\\]*\()"
)


def before_hipify(text: str) -> str:
    # Visual Studio's users define it for their editor, and its formatter also breaks up "<<<".
    text = re.sub(r"(?m)^[ \t]*#[ \t]*define[ \t]+__CUDACC(_RTC)?__\b[^\n/]*", "", text)
    return _LAUNCH.sub(_close_up, text)


def after_hipify(text: str, knows_hip: bool, has_own_warp_size: bool) -> str:
    # With CUDA, another library's header may have brought it in.
    if not knows_hip and re.search(r"\b(cg|cooperative_groups)::reduce\b", text):
        text = text.replace("hip/hip_cooperative_groups.h", "cooperative_groups/reduce.h")
    text = INCLUDE_LINE.sub(_include, text)
    for pattern, replacement in (_NAMES if knows_hip else _NAMES | _NAMESPACES).items():
        text = re.sub(pattern, replacement, text)
    if not has_own_warp_size:
        text = re.sub(r"(?<![.>\w])warpSize\b|(?<=[^-]>)warpSize\b", "devshim_warpSize", text)
    # Undefined, it would silently empty a kernel that asks for a recent GPU. Beside PTX, the other branch is the one.
    if not knows_hip and not re.search(r"\b(asm|__asm__|__asm)\b", text):
        text = re.sub(r"(?m)^[ \t]*#[ \t]*(?:el)?if\b(?:.*\\\n)*.*", _with_architecture, text)
    return text


def _close_up(found: re.Match[str]) -> str:
    if not found["open"]:
        return found[0]
    return "<<<{}{}>>>{}".format(found["open"].replace("<", ""), found["sizes"], found["close"].replace(">", ""))


def _include(found: re.Match[str]) -> str:
    if found[3] == "mma.h":
        return '#error "mma.h is for NVIDIA\'s tensor cores, and has no counterpart here"'
    for pattern, replacement in _HEADERS.items():
        if header := re.fullmatch(pattern, found[3]):
            return f'{found[1]}"{header.expand(replacement)}"'
    return found[0]


def _with_architecture(directive: re.Match[str]) -> str:
    is_compared = re.search(r"__CUDA_ARCH__\s*[<>]", directive[0])
    return re.sub(r"\b__CUDA_ARCH__\b", _CUDA_ARCH, directive[0]) if is_compared else directive[0]
