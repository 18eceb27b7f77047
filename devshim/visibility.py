"""What CUDA_VISIBLE_DEVICES says."""

import os


def hiding_variable() -> str | None:
    """The setting, if it is one that hides every GPU: CUDA stops reading at the first bad item."""
    value = os.environ.get("CUDA_VISIBLE_DEVICES")
    if value is None:
        return None
    first = value.split(",")[0].strip()
    return None if first[:1].isdigit() or first.startswith(("GPU-", "MIG-")) else f'CUDA_VISIBLE_DEVICES="{value}"'
