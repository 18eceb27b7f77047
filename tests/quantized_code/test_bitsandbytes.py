"""The real bitsandbytes under devshim, against what it gave on the CPU without devshim."""

import os

import bitsandbytes_cases
import pytest
import torch
from test_chatglm import error

from devshim.patcher import Patcher
from devshim.state import state


@pytest.fixture(scope="module", params=["as set up", "devshim's kernels only"])
def results(request):
    from devshim.patches._quantized import bitsandbytes

    patcher = Patcher()
    if request.param != "as set up":
        if state.real_type != "cpu":
            pytest.skip("this device has no other kernels")
        bitsandbytes.serve_device(bitsandbytes_cases.bnb, patcher, "cpu")
    yield torch.load(os.environ["BITSANDBYTES_RESULTS"], weights_only=True)
    patcher.undo()


@pytest.mark.parametrize("name", bitsandbytes_cases.CASES)
def test_it_gives_what_the_library_gives(results, name):
    found, limit = bitsandbytes_cases.run(name, "cuda"), bitsandbytes_cases.CASES[name][1]
    assert list(found) == list(results[name])
    for key, expected in results[name].items():
        assert (found[key].shape, found[key].dtype) == (expected.shape, expected.dtype), key
        if expected.is_floating_point():
            assert error(found[key], expected) <= limit or torch.equal(found[key], expected), key
        else:
            assert torch.equal(found[key], expected), key
