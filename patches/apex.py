"""NVIDIA's apex: its norms, optimizers, amp and data parallelism, in plain PyTorch. The work is in `_portable`."""

from __future__ import annotations

from importlib.util import find_spec

from devshim.portable import Package

_NORMS = "FusedLayerNorm FusedRMSNorm MixedFusedLayerNorm MixedFusedRMSNorm"
_NORM_FUNCTIONS = """
    fused_layer_norm fused_layer_norm_affine mixed_dtype_fused_layer_norm_affine
    fused_rms_norm fused_rms_norm_affine mixed_dtype_fused_rms_norm_affine
    FusedLayerNormFunction FusedLayerNormAffineFunction FusedRMSNormFunction FusedRMSNormAffineFunction
"""
_OPTIMIZERS = {
    "fused_adam": "FusedAdam",
    "fused_adagrad": "FusedAdagrad",
    "fused_lamb": "FusedLAMB",
    "fused_novograd": "FusedNovoGrad",
    "fused_sgd": "FusedSGD",
}

PACKAGE = Package(
    "apex",
    "0.1",
    f"{__package__}._portable",
    {
        "apex.amp": {
            "apex_amp": "initialize init scale_loss master_params state_dict load_state_dict _amp_state=amp_state",
            "apex_casts": """disable_casts half_function float_function promote_function
                register_half_function register_float_function register_promote_function""",
        },
        "apex.contrib.clip_grad": {"apex_utilities": "clip_grad_norm_"},
        "apex.contrib.layer_norm": {"apex_norms": "FastLayerNorm"},
        "apex.fp16_utils": {"apex_utilities": "to_python_float"},
        "apex.multi_tensor_apply": {"apex_utilities": "multi_tensor_applier"},
        "apex.normalization": {"apex_norms": _NORMS},
        "apex.normalization.fused_layer_norm": {"apex_norms": _NORMS + _NORM_FUNCTIONS},
        "apex.optimizers": {"apex_optimizers": " ".join(_OPTIMIZERS.values())},
        **{f"apex.optimizers.{module}": {"apex_optimizers": name} for module, name in _OPTIMIZERS.items()},
        "apex.parallel": {
            "apex_parallel": "DistributedDataParallel Reducer ReduceOp",
            "apex_batch_norm": "SyncBatchNorm convert_syncbn_model create_syncbn_process_group",
        },
        "apex.parallel.LARC": {"apex_optimizers": "LARC"},
        "apex.parallel.distributed": {"apex_parallel": "DistributedDataParallel Reducer"},
        "apex.parallel.optimized_sync_batchnorm": {"apex_batch_norm": "SyncBatchNorm"},
        "apex.parallel.sync_batchnorm": {"apex_batch_norm": "SyncBatchNorm"},
    },
    marker="multi_tensor_apply",
    # It installs without its extensions too.
    runs_on_rocm=lambda real: find_spec("amp_C") is not None,
)
PATCH = PACKAGE.patch("runs as plain PyTorch; amp is autocast with loss scaling, on float32 weights", "apex")
