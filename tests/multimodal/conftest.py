import pytest
import torch


@pytest.fixture(autouse=True)
def full_precision(monkeypatch):
    """The towers begin with a convolution, which cuDNN would round to TF32."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
