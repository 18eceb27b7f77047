"""Requirements that are for NVIDIA and have no plug-in. A plug-in's rule for the same name takes precedence."""

from __future__ import annotations

import re

from devshim.core.rules import CHANGES, LEAVE_OUT, Rule, emulated, other_build
from devshim.custom_kernels.cuda import toolchain

NEEDS_CUDA = Rule(CHANGES, "is of use only with an NVIDIA GPU", LEAVE_OUT)
_ONLY_FOR_NVIDIA = """
    cupy pycuda scikit-cuda cuda-python numba-cuda tensorrt torch-tensorrt torch2trt tensorrt-llm cudf cuml cugraph
    vllm sglang lmdeploy flashinfer flashinfer-python transformer-engine
    tinycudann tiny-cuda-nn nvdiffrast
"""
# torch translates their sources for ROCm. Elsewhere nothing of them would be left to use.
_ONLY_KERNELS = "torchsparse grouped-gemm megablocks exllamav2 unsloth"
# These build for the CPU too.
_PLAIN_KERNELS = "diff-gaussian-rasterization simple-knn mamba-ssm causal-conv1d"

RULES = [
    NEEDS_CUDA._replace(requirements=_ONLY_FOR_NVIDIA),
    Rule(CHANGES, "has only kernels for a GPU", LEAVE_OUT, requirements=_ONLY_KERNELS, when=emulated),
    Rule(
        CHANGES,
        "has only CUDA kernels, which cannot be built here",
        LEAVE_OUT,
        requirements=_PLAIN_KERNELS,
        when=lambda backend: backend.emulates_cuda and not toolchain.serves(backend),
    ),
    other_build("faiss-gpu", "faiss-cpu"),
    other_build("paddlepaddle-gpu", "paddlepaddle"),
    other_build("tensorflow-gpu", "tensorflow"),
]

# What a package that devshim supplies would have brought along. Projects import it without listing it.
BROUGHT_ALONG = {"flash-attn": "einops", "flash-attn-3": "einops", "xformers": "numpy"}

# Packages of NVIDIA's, on PyPI and in conda, and builds for one release of CUDA.
NVIDIA_PACKAGE = re.compile(
    r"nvidia-(?!ml-py).*|.*-cu(da)?-?\d+x?(-.*)?|cuda(toolkit)?(-.*)?|cudnn|nccl|pytorch-cuda|lib(cu(blas|fft|rand"
    r"|solver|sparse|file)|npp|nvjpeg|nvjitlink)(-dev)?"
)
# The end of a name such as spconv-cu120. These packages have a build without CUDA under the bare name.
CUDA_SUFFIX = re.compile(r"-cu(da)?-?\d+x?$")
ALSO_WITHOUT_CUDA = frozenset({"bitsandbytes", "cumm", "dgl", "mxnet", "spconv"})
# The end of the name of one build of a library. Its other builds install the same files.
BUILD_SUFFIX = re.compile(r"-(cpu|gpu|directml|rocm|migraphx|openvino)(-cu\d+)?$")
# In a version's label, or in the address of an index or a wheel.
CUDA_BUILD = re.compile(r"(?:(?<![a-z])|%2B)cu(?:da)?[-_]?\d{2}|/cuda/|pypi\.(?:ngc\.)?nvidia\.com")
