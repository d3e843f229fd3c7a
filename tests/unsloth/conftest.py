import importlib.util

import pytest

if importlib.util.find_spec("unsloth") is None:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture
def kernel_calls(monkeypatch, triton_backend):
    """The names of our operations, as they are called."""
    from rope_patch.ops import _dispatch

    calls = []
    for name in ("rope", "qk_norm_rope"):

        def spy(*args, name=name, operation=getattr(_dispatch, name), **kwargs):
            calls.append(name)
            return operation(*args, **kwargs)

        monkeypatch.setattr(_dispatch, name, spy)
    return calls
