import pytest
import torch

needs_nvidia = pytest.mark.skipif(
    not (torch.cuda.is_available() and torch.version.cuda), reason="it needs an NVIDIA GPU"
)
