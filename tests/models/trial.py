"""What one architecture does with the plugin on."""

import contextlib
import logging
import os
from dataclasses import dataclass, field
from unittest import mock

import pytest
import torch
import transformers

import rope_patch
from rope_patch._reporting import optimisations
from rope_patch.ops import _dispatch
from tests.forward.kernels import watch_varlen
from tests.forward.samples import PAD, errors, pack, random_samples, scores, without
from tests.models.models import build
from tests.support.stack import DEVICE

SAMPLES = random_samples(9, 1, 3, 11)
# Padded on both sides, with a common prefix.
ALIKE = without(pack([SAMPLES[0], SAMPLES[2]], [SAMPLES[0], SAMPLES[3]], [SAMPLES[2]], left=2), "position_ids")
# In fp32. Some architectures do not scale their attention scores, which makes much of a rounding.
BOUND = 2e-3
METHODS = {"packed samples": "masks", "unpacked samples": "unpacked"}


@dataclass
class Finding:
    # "masks", "unpacked", "notice", or why the model could not be tried.
    packing: str
    fast_paths: list = field(default_factory=list)
    wrong: list = field(default_factory=list)


def _scored(model, batch, **options):
    return scores(model, model(**batch, **options).logits[batch["input_ids"] != PAD])


def _alone(model):
    return scores(model, torch.cat([model(**pack([sample]), use_cache=False).logits[0] for sample in SAMPLES]))


def _worst(found, expected):
    # An expert that no real token chose may still have been run on padding.
    found = {name: found.get(name, torch.zeros_like(value)) for name, value in expected.items()}
    return max(errors(found, expected).values())


@contextlib.contextmanager
def counted_kernels():
    """Counts kernel calls. Off a GPU their PyTorch versions stand in, since the interpreter is slow and has no bf16."""
    calls, run = set(), _dispatch.run

    def counted(reference, by_kernel, *arguments):
        calls.add({"rope": "RoPE", "mla_rope": "RoPE", "qk_norm_rope": "QK-norm"}[reference.__name__])
        return run(reference, by_kernel and DEVICE == "cuda", *arguments)

    with mock.patch.dict(os.environ, ROPE_PATCH_BACKEND="triton"), mock.patch.object(_dispatch, "run", counted):
        yield calls


@contextlib.contextmanager
def _notices():
    said, handler = [], logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("rope_patch").addHandler(handler)
    try:
        yield said
    finally:
        logging.getLogger("rope_patch").removeHandler(handler)


def _runs_unpatched(call):
    try:
        return call()
    except Exception:
        return None


def run(name):
    rope_patch.revert()
    padded = pack(*[[sample] for sample in SAMPLES])
    try:
        model = build(name).to(DEVICE)
        alone, as_rows = _alone(model), _scored(model, padded, use_cache=False)
        alike = _scored(model, ALIKE, use_cache=False)
    except Exception as error:
        return Finding(f"unpatched code fails with {type(error).__name__}")
    rounded = build(name).to(DEVICE)
    for weight in rounded.parameters():
        weight.data = weight.data.bfloat16() if weight.is_floating_point() else weight.data
    in_bf16 = _runs_unpatched(lambda: _scored(rounded, padded, use_cache=False))
    row, rows = pack(SAMPLES), pack(SAMPLES[:2], SAMPLES[2:], left=2)
    cases = {
        "a mask": (row, {"use_cache": False}),
        "no mask": (without(row, "attention_mask"), {"use_cache": False}),
        "padding and the default cache": (rows, {}),
    }
    with_cache = lambda: {"past_key_values": transformers.DynamicCache(config=model.config)}  # noqa: E731
    if _runs_unpatched(lambda: model(input_ids=SAMPLES[0][None], **with_cache())) is not None:
        cases["a cache"] = (without(row, "attention_mask"), with_cache())
    if _runs_unpatched(lambda: model(input_ids=SAMPLES[0][None])) is None:
        cases["padding and the default cache"] = (rows, {"use_cache": False})

    wrong = []

    def expect(case, found, expected, bound):
        try:
            if not (error := _worst(found(), expected)) <= bound:
                wrong.append(f"{case}: off by {error:.2g}")
        except Exception as error:
            wrong.append(f"{case}: {type(error).__name__}: {error}"[:300])

    with _notices() as said:
        rope_patch.apply(strict=True)
        if DEVICE == "cpu":
            expect("unpacked", lambda: _scored(model, padded, use_cache=False), as_rows, 1e-6)
        for case, (batch, options) in cases.items():
            expect(f"packed with {case}", lambda: _scored(model, batch, **options), alone, BOUND)  # noqa: B023
        methods = [METHODS[kind] for kind in rope_patch.status().repairs if kind in METHODS]
        with counted_kernels() as kernels, pytest.MonkeyPatch.context() as patch:
            varlen = watch_varlen(patch)
            expect("fast paths", lambda: _scored(model, row, use_cache=False), alone, BOUND)
            saved = optimisations.tokens.copy()
            with rope_patch.each_token_once():
                expect("each token once", lambda: _scored(model, ALIKE, use_cache=False), alike, BOUND)
            once = ["once"] * bool(optimisations.share_saved(saved))
            if in_bf16 is not None and (kernels or varlen):
                # The unpatched distance from fp32 says how much is rounding.
                logits = lambda result: {"logits": result["logits"]}  # noqa: E731
                bound = 3 * _worst(logits(in_bf16), logits(alone)) + 0.01
                expect("fast paths in bf16", lambda: _scored(rounded, row, use_cache=False), logits(alone), bound)
    rope_patch.revert()
    if any("cannot be unpacked" in notice for notice in said):
        return Finding("notice", wrong=[failure for failure in wrong if not failure.startswith(("packed", "fast"))])
    return Finding(max(methods, default="unpatched"), [*sorted(kernels), *["varlen"] * bool(varlen), *once], wrong)
