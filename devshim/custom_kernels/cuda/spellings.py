"""The headers and names of CUDA, and of torch for CUDA, with what stands for each on the CPU. Add a row for another."""

from __future__ import annotations

HEADERS = {
    r"cuda(_runtime(_api)?|_fp16|_bf16|_pipeline(_primitives)?|_profiler_api)?\.h(pp)?": "devshim/cuda.h",
    r"device_(launch_parameters|atomic_functions|types)\.h|(crt/)?(math|common|device)_functions\.h": "devshim/cuda.h",
    r"sm_\d+_(atomic_functions|intrinsics)\.h|vector_(types|functions)\.h|math_constants\.h": "devshim/cuda.h",
    r"(builtin|driver)_types\.h|(crt/)?host_defines\.h": "devshim/cuda.h",
    # Many files include a library that they do not use.
    r"cu(blas(_v2|Lt)?|dnn|rand(_kernel)?|sparse|fft)\.h": "devshim/cuda.h",
    r"cooperative_groups(\.h|/(reduce|scan)\.h)": "devshim/cooperative_groups.h",
    r"cub/.+": "devshim/cub.h",
    r"mma\.h": "devshim/mma.h",
    r"cuda/std/(\w+)": r"\1",
    r"thrust/system/cuda/.+": "thrust/execution_policy.h",
    r"ATen/cuda/(detail/KernelUtils\.h|DeviceUtils\.cuh)": "devshim/torch_kernel_utils.h",
    r"(c10/cuda|ATen/cuda|ATen/native/cuda|THC)/.+": "devshim/torch.h",
}

# These headers of torch's are plain CUDA C++, and are translated with the program's own.
TORCHS_OWN = r"ATen/native/cuda/(MultiTensorApply|ForeachFunctors|DeviceAddCmulCdiv|Pow|block_reduce)\.cuh"

# The keys are patterns, which apply outside comments and strings.
WORDS = {
    # The device's tensors are CPU tensors. A function for the host may insist that its own are not the device's.
    r"((?:CHECK|ASSERT)\w*\(\s*!\s*\(?[\w.()]+?)(?:\.type\(\))?\.is_cuda\(\)": r"\1.is_meta()",
    r"(\.|->)\s*(?:type\(\)\s*\.\s*)?is_cuda\(\s*\)": r"\1is_cpu()",
    r"\.cuda\(\)": ".cpu()",
    r"\bkCUDA\b": "kCPU",
    r"\b(DeviceType|DispatchKey|Backend)::(Autograd)?CUDA\b": r"\1::\2CPU",
    r"\b\w+::RestrictPtrTraits\b": "at::DefaultPtrTraits",
    # Current torch rejects these on NVIDIA too.
    r"(\bAT_DISPATCH\w+\((?:[\s\\]*[\w:]+,)*[\s\\]*[\w.\[\]]+)\.type\(\)": r"\1.scalar_type()",
    r"(?<!define )(?<!ifndef )\bAT_CHECK(?=\s*\()": "TORCH_CHECK",
    # torch's own headers must not think that nvcc compiles them.
    r"\b__(CUDA_ARCH|CUDACC|CUDACC_VER_M[A-Z]+|NVCC)__\b": r"DEVSHIM_\1",
    # With `restrict`, a compiler may move a load or a store across a barrier.
    r"\b(?:__restrict__|__restrict|__noinline__)\b": "",
    r"\bcuda::std::": "std::",
    r"\bthrust::cuda::par(?:_nosync)?(?:\(\w+\))?(?:\.on\((?:[^()]|\([^()]*\))*\))?": "thrust::device",
    # A block stays on one OS thread, which runs no other meanwhile. Programs cast these arrays to float4.
    r"\b__shared__(\s+)alignas\b": r"__shared__\1__align__",
    r"\b(?:static\s+)?__shared__(?:\s+static\b)?": "static thread_local __align__(16)",
}

LIBRARY_NAME = r"\b(?:cu(?:blas|dnn|rand|sparse|solver|fft)[A-Z_]\w+|cutlass)\b"
# What `devshim scan` looks for. A kernel stops when it reaches one, and a library stops the build.
UNSUPPORTED = {
    r'\b(?:asm|__asm__)\s*(?:volatile\s*)?\(\s*" ': "inline PTX",
    r"\bwmma::": "tensor cores",
    r"\b(?:grid|this_grid\(\))\.sync\(": "grid.sync()",
    rf"{LIBRARY_NAME}\s*(?:\(|::)": "one of CUDA's libraries",
}

# What .cu files see for nvcc's macros. Python too sees compute capability 8.0.
NVCC_MACROS = {"CUDA_ARCH": 800, "CUDACC": 1, "NVCC": 1, "CUDACC_VER_MAJOR": 12, "CUDACC_VER_MINOR": 4}
