import pytest
import torch


@pytest.fixture(autouse=True)
def on_the_kernels(triton_backend):
    torch.manual_seed(0)
