"""The interpreter runs code that Triton's compiler may refuse."""

import pytest

from tests.support.process import python


@pytest.mark.slow
def test_the_kernels_compile_for_a_gpu_with_wide_loads(tmp_path):
    printed = python("-m", "tests.ops.build_for_hopper", TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path)).stdout
    assert printed.splitlines() == [f"{name} wide" for name in ("_rotate", *["_norm_gradient"] * 2, "_add_up")]
