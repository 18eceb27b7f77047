"""What needs CUDA and has no plug-in. A plug-in's rule for the same name takes precedence."""

from __future__ import annotations

import re

from devshim.core.rules import BLOCKS, CHANGES, WORKS, Rule
from devshim.custom_kernels.cuda import toolchain

_PLAIN_TORCH = "choose or write a plain PyTorch path"
# What to do instead, with the names that are imported.
_PACKAGES = {
    "use NumPy or torch for this part": "cupyx pycuda skcuda cuda cutlass nvmath numba.cuda",
    "run the model with torch.compile or onnxruntime": "tensorrt torch_tensorrt torch2trt tensorrt_llm",
    "use pandas, scikit-learn or NetworkX": "cudf cuml cugraph cuvs cucim dask_cudf dask_cuda rmm",
    "load the data with torch's DataLoader": "nvidia.dali PyNvCodec PyNvVideoCodec cvcuda",
    "run the model with transformers": "vllm sglang lmdeploy exllama exllamav2 unsloth flashinfer",
    "use the plain PyTorch version in transformers": "mamba_ssm causal_conv1d fla liger_kernel",
    "use torch's own optimizers and layers": "deepspeed.ops deepspeed.init_inference transformer_engine apex",
    "use torch.nn.functional.scaled_dot_product_attention": """
        flash_attn flash_attn_interface flash_attn_3 xformers sageattention
    """,
    "use faiss's indexes for the CPU": """
        faiss.StandardGpuResources faiss.index_cpu_to_gpu faiss.index_cpu_to_all_gpus faiss.GpuIndexFlatL2
        faiss.GpuIndexFlatIP faiss.GpuIndexIVFFlat faiss.GpuIndexIVFPQ
    """,
    _PLAIN_TORCH: """
        tinycudann nvdiffrast diff_gaussian_rasterization diff_surfel_rasterization simple_knn gsplat nerfacc
        pointnet2_ops pointops torchsparse MultiScaleDeformableAttention DCNv2 DCNv3 DCNv4 fused_ssim
        grouped_gemm megablocks deep_gemm deep_ep flash_mla sgl_kernel amp_C dropout_layer_norm fused_dense_lib
        rotary_emb
    """,
}

EXTENSION = Rule(BLOCKS, "is, by its name, a compiled CUDA extension", _PLAIN_TORCH)
BUILDABLE = Rule(
    CHANGES,
    "is CUDA C++, which can be built for the CPU",
    "install it with `devshim install`",
    names="""
        mamba_ssm causal_conv1d diff_gaussian_rasterization diff_surfel_rasterization simple_knn pointnet2_ops pointops
        MultiScaleDeformableAttention DCNv3 fused_ssim
    """,
    when=toolchain.serves,
)
_DEEPSPEED = Rule(
    CHANGES,
    "DeepSpeed chooses a device for itself, and cannot build its fused operators without CUDA",
    'set "torch_adam": true in its configuration, and leave out kernel injection',
)
_STAGES = ("", "_stage_1", "_stage_2", "_stage_2_offload", "_stage_3", "_stage_3_offload")
RULES = [
    *(Rule(BLOCKS, "needs CUDA, and has no replacement", fix, names=names) for fix, names in _PACKAGES.items()),
    BUILDABLE,
    Rule(WORKS, "finds no GPU here", names="numba.cuda.is_available"),
    _DEEPSPEED._replace(names="deepspeed.initialize"),
    _DEEPSPEED._replace(
        fix="choose another strategy", keywords=" ".join(["deepspeed", *(f"strategy=deepspeed{s}" for s in _STAGES)])
    ),
]
# An option with one of these in its name, such as use_unsloth, chooses that package.
OPTION_WORDS = frozenset(
    "sglang lmdeploy exllama unsloth flashinfer liger fla cudf cuml cutlass megablocks deepep gsplat te fp8".split()
)
# These can be imported anywhere. Only their use fails.
IMPORTABLE = frozenset({"torch", "triton", "numba", "deepspeed", "faiss"})
EXTENSION_NAME = re.compile(r"\w+_cuda(_\w+)?|cuda_(ext|ops|kernels?)\w*")
