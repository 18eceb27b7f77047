import pytest
import torch

import devshim


@pytest.fixture(autouse=True)
def cuda_in_use():
    torch.cuda.set_device(0)


@pytest.fixture
def on_device():
    """Whether tensors are really on devshim's device. Out here, no rewrite can flatter the answer."""
    return lambda *tensors: {tensor.device for tensor in tensors} == {devshim.device()}
