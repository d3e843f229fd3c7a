import pytest
import torch


@pytest.fixture(autouse=True)
def on_the_kernels(triton_backend, monkeypatch):
    torch.manual_seed(0)
    # The towers' patch embedding is a convolution, which would otherwise run in TF32 on a GPU.
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
