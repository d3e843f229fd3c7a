"""Inputs that do not fit raise, with the numbers, before anything is launched."""

import pytest
import torch

from rope_patch import RopePatchError, ops
from tests.support.kernels import count_launches
from tests.support.stack import DEVICE


def ones(*shape, dtype=torch.float32, device=DEVICE):
    return torch.ones(shape, dtype=dtype, device=device)


def tables(*shape, **options):
    return {"cos": ones(*shape, **options), "sin": ones(*shape, **options)}


def call(name, **changes):
    arguments = {"q": ones(2, 5, 4, 16), **tables(2, 5, 16)}
    arguments |= {
        "rope": {"k": ones(2, 5, 2, 16)},
        "qk_norm_rope": {"k": ones(2, 5, 2, 16), "q_weight": ones(16), "k_weight": ones(16), "eps": 1e-6},
        "mla_rope": {"q": ones(2, 5, 4, 24), "kv": ones(2, 5, 4, 20), "k_rope": ones(2, 5, 1, 16), "interleaved": True},
    }[name]
    getattr(ops, name)(**arguments | changes)


BAD_TABLES = [
    (tables(2, 4, 16), "4 positions.* 5 tokens"),
    (tables(2, 6, 16), "6 positions.* 5 tokens"),
    (tables(2, 1, 16), "1 positions.* 5 tokens"),
    (tables(2, 5, 8), "8 wide.* 16 channels"),
    (tables(2, 5, 32), "32 wide.* 16 channels"),
    (tables(3, 5, 16), "batch of 3.* 2"),
    (tables(5, 16), r"\[5, 16\].*\[2 or 1, 5"),
    (tables(2, 5, 16, device="meta"), f"on meta.* on {DEVICE}"),
    (tables(2, 5, 16, dtype=torch.int64), "int64"),
    (tables(2, 5, 16, dtype=torch.bfloat16), "bfloat16.*float32"),
    ({"sin": ones(2, 4, 16)}, r"\[2, 5, 16\].*\[2, 4, 16\]"),
    ({"sin": ones(2, 5, 16, dtype=torch.half)}, "float32.*float16"),
]
CASES = [
    *[(name, *case) for name in ops.__all__ for case in BAD_TABLES],
    ("rope", {"k": ones(2, 4, 2, 16)}, r"\[2, 5, 4, 16\].*\[2, 4, 2, 16\]"),
    ("rope", {"k": ones(2, 5, 2, 8)}, "16 channels.* 8"),
    ("rope", {"k": ones(2, 5, 2, 16, dtype=torch.half)}, "float32.*float16"),
    ("rope", {"q": ones(5, 4, 16)}, "batch, seq, heads"),
    *[("rope", {"rotary_dim": bad}, f"rotate {bad} channels.* 16") for bad in (0, -2, 7, 18, 16.0)],
    ("qk_norm_rope", {"k_weight": ones(8)}, r"k_weight is \[8\].*\[16\]"),
    ("qk_norm_rope", {"q_weight": ones(16, device="meta")}, "q_weight.* on meta"),
    ("qk_norm_rope", {"eps": -1.0}, "eps is -1"),
    ("mla_rope", tables(2, 5, 4), "4 wide.* 16 .*rotary_percent"),
    ("mla_rope", tables(2, 3, 16), "3 positions.* 5 tokens.*rotary_percent"),
    ("mla_rope", {"k_rope": ones(2, 5, 4, 16)}, "one shared head"),
    ("mla_rope", {"kv": ones(2, 5, 4, 4)}, "4 channels.* 8"),
]


@pytest.mark.parametrize(("name", "changes", "message"), CASES)
def test_refused_before_a_launch(triton_backend, name, changes, message):
    with count_launches() as launches, pytest.raises(RopePatchError, match=message):
        call(name, **changes)
    assert not launches


def test_an_unknown_back_end_is_refused(monkeypatch):
    monkeypatch.setenv("ROPE_PATCH_BACKEND", "cuda")
    with pytest.raises(RopePatchError, match="auto, triton or torch"):
        call("rope")


def test_triton_on_a_cpu_needs_the_interpreter(triton_backend, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(RopePatchError, match="TRITON_INTERPRET=1"):
        ops.rope(*[torch.ones(1, 1, 1, 2)] * 2, *[torch.ones(1, 1, 2)] * 2)
