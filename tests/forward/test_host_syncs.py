"""The device is read once for a batch, and never for a decode step."""

import contextlib
import traceback
import warnings

import pytest
import torch

import rope_patch
from rope_patch._batch import record
from tests.forward.vision.reference import CORE, Sample, cache_of, collate, media_of, model_of, types_of
from tests.forward.vision.test_rope_index import backbone
from tests.support.process import ROOT
from tests.support.stack import DEVICE, families

pytestmark = pytest.mark.stacks


def packed_images(family):
    samples = [Sample(family).text(2).image(5, 3).text(2), Sample(family).image(2, 2).text(3)]
    ids = torch.tensor([[token for sample in samples for token in sample.ids]], device=DEVICE)
    positions = torch.tensor([[index for sample in samples for index in range(len(sample.ids))]], device=DEVICE)
    return {"input_ids": ids, "position_ids": positions, "attention_mask": torch.ones_like(ids), **media_of(samples)}


def decode_step(model, family):
    batch = collate([Sample(family).image(2, 2).text(1), Sample(family).text(3)])
    cache, mask = (
        cache_of(model(**batch, use_cache=True)),
        torch.nn.functional.pad(batch["attention_mask"], (0, 1), value=1),
    )
    return {"input_ids": batch["input_ids"][:, -1:], "attention_mask": mask, "past_key_values": cache}


@pytest.mark.parametrize("family", families(*CORE))
def test_one_record_serves_the_whole_forward(family, monkeypatch):
    model, reads, to_host = model_of(family), [], record.to_host
    rope_patch.apply(strict=True)
    step = decode_step(model, family)
    monkeypatch.setattr(record, "to_host", lambda values: reads.append(1) or to_host(values))
    model(**step)
    assert not reads
    model(**packed_images(family), use_cache=False)
    assert reads == [1]


@contextlib.contextmanager
def our_syncs():
    """The lines of ours that make the host wait, leaving out those of transformers that we only call."""
    found = []

    def note(message, *_, **__):
        frames = [
            frame for frame in traceback.extract_stack()[:-1] if not frame.filename.startswith(torch.__path__[0] + "/")
        ]
        frame = next(frame for frame in reversed(frames) if not frame.filename.endswith("warnings.py"))
        if "synchronizing" in str(message) and frame.filename.startswith(str(ROOT / "rope_patch")):
            found.append(f"{frame.filename.rpartition('/')[2]}: {frame.line}")

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = note
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield found
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.parametrize("family", families(*CORE))
def test_one_host_sync_for_packed_images_and_none_to_decode(family):
    model, batch = model_of(family).bfloat16(), packed_images(family)
    rope_patch.apply(strict=True)
    step = decode_step(model, family)
    with our_syncs() as syncs:
        model(**step)
    assert syncs == []
    with our_syncs() as syncs:
        model(**batch, use_cache=False).logits.float().sum().backward()
    assert len(syncs) == 1, syncs


@pytest.mark.gpu
def test_a_busy_gpu_and_an_empty_grid():
    model, work = backbone("qwen3_vl"), torch.randn(8192, 8192, device=DEVICE)
    rope_patch.apply(strict=True)
    for before in range(1, 41):
        sample = Sample("qwen3_vl").text(before).image(2, 2).text(41 - before)
        inputs = {**collate([sample], pixels=False), "mm_token_type_ids": types_of([sample])}
        inputs["video_grid_thw"] = inputs["image_grid_thw"][:0]
        for _ in range(2):
            work @ work
        assert torch.equal(model.get_rope_index(**inputs)[0][:, 0], sample.positions)
