"""Importing this imports Unsloth: offline, with its telemetry off, and on the CUDA stand-in if there is no GPU."""

import functools
import gc
import os
import sys
import tempfile

import torch

from tests.integrations.unsloth import cuda_stand_in

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"

# Unsloth writes the code that it generates here.
_scratch = tempfile.TemporaryDirectory()
os.environ.update(
    HF_HUB_OFFLINE="1",
    HF_DATASETS_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    UNSLOTH_DISABLE_STATISTICS="1",
    UNSLOTH_DISABLE_AUTO_UPDATES="1",
    UNSLOTH_AUTO_INSTALL="0",
    UNSLOTH_COMPILE_LOCATION=os.path.join(_scratch.name, "unsloth_compiled_cache"),
)
if not ON_GPU:
    cuda_stand_in.install()

import unsloth  # noqa: E402

if not ON_GPU:
    for loader in (unsloth.FastLanguageModel, unsloth.FastModel):
        loader.from_pretrained = staticmethod(functools.partial(loader.from_pretrained, device_map={"": "cpu"}))
    # Triton's interpreter cannot reach a `tl.cast` imported under another name. This one only widens an offset.
    sys.modules["unsloth.kernels.cross_entropy_loss"].triton_cast = lambda value, dtype: value

# Unsloth collects garbage several times a load, which takes seconds with this much imported.
gc.freeze()
