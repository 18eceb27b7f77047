"""transformers. Its modules that place a model are rewritten, and this does the rest."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from devshim.core.logging import log
from devshim.core.patcher import Patcher
from devshim.core.plugins import Patch, lazy
from devshim.core.rules import CHANGES, WORKS, Rule
from devshim.core.state import state

from .._common.answers import answer_program, programs_torch

_PLACING_MODELS = """
    cache_utils core_model_loading integrations.accelerate modeling_utils pipelines quantizers trainer
    trainer_pt_utils trainer_utils training_args utils.quantization_config
"""
# Each of these modules has its own name for each check. Elsewhere the same checks choose kernels, and stay truthful.
_ASKING_FOR_A_GPU = {
    "transformers.pipelines.base": "is_torch_cuda_available",
    "transformers.trainer_utils": "is_torch_cuda_available",
    "transformers.training_args": "is_torch_cuda_available is_torch_bf16_gpu_available is_torch_tf32_available",
}


def _has_gpu() -> bool:
    """bfloat16 and TF32 need no more than this: where the device lacks them, it computes in float32."""
    return bool(programs_torch().cuda.is_available())


def _answer_checks(module: ModuleType, patcher: Patcher) -> None:
    for name in vars(module).keys() & _ASKING_FOR_A_GPU[module.__name__].split():
        patcher.set(module, name, _has_gpu)


def _has_bfloat16() -> bool:
    return _has_gpu() and bool(programs_torch().cuda.is_bf16_supported())


def _is_gpu(device: Any) -> bool:
    return str(device).partition(":")[0] == "cuda" and _has_gpu()


# What the program is told by the checks in transformers.utils. For None, it gets transformers' own answer.
_ANSWERS: dict[str, Callable[..., bool | None]] = {
    "is_torch_cuda_available": _has_gpu,
    "is_torch_bf16_gpu_available": _has_bfloat16,
    "is_torch_bf16_available": _has_bfloat16,
    "is_torch_tf32_available": lambda: _has_gpu() and programs_torch().cuda.get_device_capability() >= (8, 0),
    "is_torch_fp16_available_on_device": lambda device: _is_gpu(device) or None,
    "is_torch_bf16_available_on_device": lambda device: _has_bfloat16() if _is_gpu(device) else None,
    "is_cuda_platform": lambda: programs_torch().version.cuda is not None,
}


def _adapt_checks(import_utils: ModuleType, patcher: Patcher) -> None:
    _allow_bitsandbytes(import_utils, patcher)
    if import_utils.is_torch_available():
        for name in vars(import_utils).keys() & _ANSWERS.keys():
            answer_program(patcher, import_utils, name, _ANSWERS[name])
            # After `devshim.patch()`, the package has its own names for them already.
            if hasattr(utils := sys.modules["transformers.utils"], name):
                patcher.set(utils, name, getattr(import_utils, name))


def _allow_bitsandbytes(import_utils: ModuleType, patcher: Patcher) -> None:
    """Old versions count it as absent where torch has no GPU."""
    if vars(import_utils).get("_bitsandbytes_available"):
        original = import_utils.is_bitsandbytes_available

        @patcher.replace(import_utils, "is_bitsandbytes_available")
        def is_bitsandbytes_available(*args: Any, **kwargs: Any) -> bool:
            return original(*args, **kwargs) or (import_utils.is_torch_available() and _has_gpu())


def _adapt_models(modeling_utils: ModuleType, patcher: Patcher) -> None:
    from . import flash_attention

    if hasattr(modeling_utils, "kernelize"):
        _keep_cuda_kernels_away(modeling_utils, patcher)
    flash_attention.adapt(modeling_utils.PreTrainedModel, patcher)


def _keep_cuda_kernels_away(modeling_utils: ModuleType, patcher: Patcher) -> None:
    original = modeling_utils.kernelize

    # It would download CUDA kernels for a model whose map says "cuda".
    @patcher.replace(modeling_utils, "kernelize")
    def kernelize(*args: Any, **kwargs: Any) -> Any:
        from devshim.runtime import placement

        if kwargs.get("device_map"):
            kwargs["device_map"] = {name: placement.device(place) for name, place in kwargs["device_map"].items()}
        return original(*args, **kwargs)


def _adapt_import_check(dynamic_module_utils: ModuleType, patcher: Patcher) -> None:
    original: Callable[..., list[str]] = dynamic_module_utils.get_imports

    # Remote code is rewritten, so its own import statements get the stand-ins.
    @patcher.replace(dynamic_module_utils, "get_imports")
    def get_imports(*args: Any, **kwargs: Any) -> list[str]:
        return [name for name in original(*args, **kwargs) if name not in state.suppliers]


def _explain_refusal_of_torch(transformers: ModuleType, patcher: Patcher) -> None:
    """Its own advice is to upgrade torch, which would break the package that serves the device."""
    if (package := state.backend.torch_pinned_by) and not transformers.is_torch_available():
        problem = f"transformers {transformers.__version__} needs a newer torch than {package} allows"
        log(f'{problem}; run `pip install "transformers<5"`')


PATCH = Patch(
    device_aware=["transformers", "huggingface_hub"],
    rewrites=[f"transformers.{name}" for name in _PLACING_MODELS.split()],
    after_import={
        "transformers": _explain_refusal_of_torch,
        **dict.fromkeys(_ASKING_FOR_A_GPU, _answer_checks),
        "transformers.utils.import_utils": _adapt_checks,
        "transformers.modeling_utils": _adapt_models,
        "transformers.dynamic_module_utils": _adapt_import_check,
        "transformers.quantizers.quantizer_finegrained_fp8": lazy(f"{__name__}.fp8", "adapt"),
        "transformers.quantizers.quantizer_mxfp4": lazy(f"{__name__}.mxfp4", "adapt"),
    },
    rules=[
        Rule(
            CHANGES,
            "could be a release that needs a newer torch than this backend runs on",
            requirements="transformers",
            install="transformers<5",
            when=lambda backend: backend.torch_pinned_by is not None,
        ),
        Rule(WORKS, "uses devshim's device", keywords="device_map"),
        Rule(
            CHANGES,
            "runs on devshim's portable flash_attn",
            keywords="attn_implementation=flash_attention_2 attn_implementation=flash_attention_3",
        ),
    ],
)
