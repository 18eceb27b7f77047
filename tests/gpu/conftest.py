"""These tests need a working NVIDIA GPU, and are skipped without one."""

import pytest
import torch


def pytest_runtest_setup(item):
    if not (torch.cuda.is_available() and torch.version.cuda):
        pytest.skip("it needs an NVIDIA GPU")


@pytest.fixture
def project(project):
    del project.env["DEVSHIM_BACKEND"]
    return project
