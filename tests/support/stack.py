"""What the tests run on."""

import importlib.util
import os

import pytest
import torch

from rope_patch._models import FAMILIES

# The name of a file in tests/stacks, set by `make test-stacks`.
STACK = os.environ.get("ROPE_PATCH_TEST_STACK", "newest")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def families(*names):
    """Test parameters for these families (default: the built-in ones), skipping those that this transformers lacks."""
    return [
        pytest.param(name, marks=pytest.mark.skipif(not has_family(name), reason=f"this transformers has no {name}"))
        for name in names or (name for name, family in FAMILIES.items() if family.source == "built in")
    ]


def has_family(name):
    return importlib.util.find_spec(f"transformers.models.{name}") is not None


def let_old_trl_import():
    """TRL 0.x predates transformers 5 and trips over two changes that have nothing to do with positions."""
    import transformers
    import trl

    import_utils = importlib.import_module("trl.import_utils")

    if not trl.__version__.startswith("0.") or transformers.__version__.startswith("4."):
        return
    for name, answer in list(vars(import_utils).items()):
        # (False, None) is how transformers 5 says "not installed", and it is truthy.
        if name.endswith("_available") and isinstance(answer, tuple):
            setattr(import_utils, name, answer[0])
    if not hasattr(transformers.PreTrainedModel, "warnings_issued"):
        transformers.PreTrainedModel.warnings_issued = {}
