"""Packs samples, and scores them one at a time for comparison."""

from itertools import accumulate

import torch

from rope_patch.testing import tiny_model
from tests.forward import kernels
from tests.support.stack import DEVICE

PAD = 256


def model_for(family, backend="sdpa", monkeypatch=None, **config):
    """`backend` is an attention implementation, or "varlen" for sdpa with the varlen kernel at hand."""
    model = tiny_model(family, attention=backend if backend not in ("flash", "varlen") else "sdpa", **config).to(DEVICE)
    if backend == "varlen":
        model.varlen_calls = kernels.watch_varlen(monkeypatch)
    return kernels.use_flash(model, monkeypatch) if backend == "flash" else model


def random_samples(*lengths):
    generator = torch.Generator().manual_seed(sum(lengths))
    return [torch.randint(256, (length,), generator=generator).to(DEVICE) for length in lengths]


def pack(*rows, left=0):
    """Each row is a list of samples. Rows are padded on the right to one width, after `left` pads."""
    width = left + max(sum(map(len, row)) for row in rows)
    ids = torch.full((len(rows), width), PAD, device=DEVICE)
    positions = torch.zeros_like(ids)
    for index, row in enumerate(rows):
        columns = slice(left, left + sum(map(len, row)))
        ids[index, columns] = torch.cat(row)
        positions[index, columns] = torch.cat([torch.arange(len(sample)) for sample in row])
    return {"input_ids": ids, "position_ids": positions, "attention_mask": (ids != PAD).long()}


def without(batch, *names):
    return {name: value for name, value in batch.items() if name not in names}


def offsets_of(samples):
    offsets = torch.tensor([0, *accumulate(map(len, samples))], dtype=torch.int32, device=DEVICE)
    longest = max(map(len, samples))
    return {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": longest, "max_length_k": longest}


def scores(model, logits):
    """The logits, and the gradients of a loss that weighs each of them differently."""
    weights = torch.randn(logits.shape, generator=torch.Generator().manual_seed(0)).to(logits.device)
    model.zero_grad()
    (logits.float() * weights).sum().backward()
    gradients = {name: weight.grad.float() for name, weight in model.named_parameters() if weight.grad is not None}
    return {"logits": logits.detach().float(), **gradients}


def alone(model, samples):
    return scores(model, torch.cat([model(input_ids=sample[None], use_cache=False).logits[0] for sample in samples]))


def together(model, batch, **options):
    return scores(model, model(**batch, **options).logits[batch["input_ids"] != PAD])


def errors(actual, expected):
    assert actual.keys() == expected.keys()
    # Some gradients are zero but for rounding, such as that of a query with one key.
    floor = 1e-3 * max(value.norm() for value in expected.values())
    return {name: float((actual[name] - value).norm() / (value.norm() + floor)) for name, value in expected.items()}


def assert_same(actual, expected, tolerance=5e-4):
    wrong = {name: error for name, error in errors(actual, expected).items() if not error < tolerance}
    assert not wrong, wrong
