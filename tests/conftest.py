import gc
import os

import pytest
import torch
import wrapt

from tests.support import interpreter

# Triton reads this when a kernel is defined, so it comes before any import that defines one.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
else:
    # Or from_pretrained would download kernels, and the unpatched numbers would depend on the network.
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
torch.set_num_threads(1)
wrapt.register_post_import_hook(interpreter.trim, "triton.runtime.interpreter")
# The towers begin with a convolution, which cuDNN would round to TF32.
torch.backends.cudnn.allow_tf32 = False

from hypothesis import HealthCheck, settings  # noqa: E402

import rope_patch  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


# These start processes or compile, which takes most of the time.
SLOW = (
    "test_notebooks", "test_packaging", "test_demo", "test_run", "test_doctor", "test_command", "test_engines",
    "test_ranks", "test_compile", "test_compiled", "test_unknown_models",
)  # fmt: skip


def pytest_itemcollected(item):
    if item.path.stem in SLOW or "compiled_whole" in item.name:
        item.add_marker("slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    # What is still alive is mostly the libraries, which each full collection would walk again.
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def unpatched_libraries():
    """Every test starts, and leaves the next one, with the plugin off."""
    yield
    rope_patch.revert()


@pytest.fixture
def triton_backend(monkeypatch):
    """The real kernels: compiled on a GPU, interpreted without one."""
    monkeypatch.setenv("ROPE_PATCH_BACKEND", "triton")
