"""The parts of torch outside `torch.cuda` that concern CUDA, and that no patch has a rule for."""

from __future__ import annotations

from devshim.core.rules import BLOCKS, CHANGES, WORKS, Rule

_ONLY_CUDA = "torch has it only for CUDA"
_LIBRARIES = (
    "CUDA_LAUNCH_BLOCKING CUDA_DEVICE_ORDER CUBLAS_WORKSPACE_CONFIG PYTORCH_CUDA_ALLOC_CONF TORCH_CUDA_ARCH_LIST"
)

EVERYWHERE = [
    Rule(
        WORKS,
        "tunes NVIDIA's libraries, and is harmless",
        names="torch.backends.cudnn torch.backends.cuda",
        strings=_LIBRARIES,
    ),
    Rule(WORKS, "selects among the devices that there are", strings="CUDA_VISIBLE_DEVICES"),
]
# Where torch itself has no device called "cuda".
EMULATED = [
    Rule(BLOCKS, _ONLY_CUDA, "keep the weights dense", names="torch.sparse.to_sparse_semi_structured"),
    Rule(
        BLOCKS,
        _ONLY_CUDA,
        "write the kernel in PyTorch",
        names="torch.cuda.jiterator._create_jit_fn torch.cuda.jiterator._create_multi_output_jit_fn",
    ),
    Rule(
        CHANGES,
        "exists only in torch's builds for GPUs",
        "leave out nccl's options",
        names="torch.distributed.ProcessGroupNCCL",
    ),
    Rule(WORKS, "has nothing to do here", names=".record_stream"),
]
