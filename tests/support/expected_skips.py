"""The reasons for which a case of a nested suite may be skipped here. Any other skip fails the suite."""

import re
from importlib.metadata import version
from importlib.util import find_spec

from packaging.version import Version

_TORCH = Version(version("torch")).release[:2]
_ON_DIRECTML = find_spec("torch_directml") is not None
# Each pattern, and whether this environment explains it.
_REASONS = {
    r"DirectML|this device|elsewhere the device|runs functions uncompiled": _ON_DIRECTML,
    r"this torch|this Dynamo|enable_gqa|flex_attention|a newer diffusers or torch": not (2, 13) <= _TORCH < (2, 16),
    r"this transformers": not find_spec("transformers") or Version(version("transformers")).major < 5,
    r"this CPU is fast in float16|this torch refuses the (old format|pair)": True,
    # There is no slow dtype on a GPU, or on a CPU with AMX-FP16.
    r"empty parameter set for \(dtype\).*test_precision": True,
    # The test extra does not install these.
    r"'timm'": not find_spec("timm"),
    r"'torchao": not find_spec("torchao"),
    r"'(faiss|ctranslate2|kernels)'": _ON_DIRECTML,
    r"'torchvision": not find_spec("torchvision"),
    r"pip install gptqmodel": not find_spec("gptqmodel"),
    r"this oracle needs": not (find_spec("auto_gptq") and find_spec("awq")),
}


def unexpected(reasons):
    patterns = [pattern for pattern, holds in _REASONS.items() if holds]
    return [reason for reason in reasons if not any(re.search(pattern, reason) for pattern in patterns)]
