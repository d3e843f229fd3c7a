"""Run by torchrun: each rank's batch goes through DeepSpeed's own dataloader adapter and Ulysses attention.

On a CPU, the varlen and flash kernels have the stand-ins of `tests.forward.kernels`.
"""

import contextlib
import copy
import datetime
import inspect
import random
from itertools import accumulate, groupby
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.runtime.sequence_parallel import parallel_state_sp
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF, UlyssesSPDataLoaderAdapter
from torch.nn.functional import cross_entropy
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import rope_patch
from rope_patch._models.distributed import from_every_rank
from rope_patch.ops import _varlen
from rope_patch.testing import tiny_model
from tests.forward import kernels
from tests.forward.samples import PAD, assert_same, errors, offsets_of, pack, random_samples, without
from tests.forward.vision import reference
from tests.forward.vision.reference import Sample
from tests.integrations.distributed import ulysses_trainers
from tests.integrations.distributed.launch import run_cases
from tests.integrations.distributed.ulysses_trainers import HEADS, unregistering
from tests.support.small_models import small_model
from tests.support.stack import DEVICE

BACKENDS = ("dense", "varlen", "flash")


@contextlib.contextmanager
def under_ulysses(model, backend="dense", apply_first=True, rows=2):
    """Yields the sample boundaries of each call to the varlen kernel."""
    with unregistering(), pytest.MonkeyPatch.context() as monkeypatch:
        calls = kernels.watch_varlen(monkeypatch, at_any_size=False) if backend == "varlen" else None
        if backend == "flash":
            kernels.use_flash(model, monkeypatch)
        if apply_first:
            rope_patch.apply(strict=True)
        implementation, ranks = model.config._attn_implementation, dist.get_world_size()
        UlyssesSPAttentionHF.register_with_transformers(model, implementation, ranks, rows, disable_in_eval=True)
        if not apply_first:
            rope_patch.apply(strict=True)
        model.train()
        yield calls


def shards_of(batches):
    """Rank i loads batch i, and the adapter gives every rank its shard of each in turn."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    group = parallel_state_sp.get_sequence_parallel_group()
    adapter = UlyssesSPDataLoaderAdapter([dict(batches[rank % len(batches)])], rank, group, ranks, DEVICE)
    shards = list(adapter)
    assert len(shards) == len(list(adapter)) == ranks, "each epoch has one shard of every rank's batch"
    return [{name: to_device(value) for name, value in shard.items()} for shard in shards[: len(batches)]]


def to_device(value):
    return value.to(DEVICE) if torch.is_tensor(value) else value


def labelled(batch, samples):
    """No sample's first token is predicted. `samples` holds their ids."""
    labels = torch.full_like(batch["input_ids"], -100)
    labels[batch["input_ids"] != PAD] = torch.cat([torch.cat([ids.new_tensor([-100]), ids[1:]]) for ids in samples])
    return {**batch, "labels": labels}


def gradients(model):
    return {
        name: torch.zeros_like(weight, dtype=torch.float32) if weight.grad is None else weight.grad.float()
        for name, weight in model.named_parameters()
    }


def in_one_process(model, samples, score=None):
    """Logits, loss and gradients of the unpatched model, with one call for each sample."""
    assert not rope_patch.status().entries
    model = copy.deepcopy(model)
    logits = score(model) if score else [model(input_ids=ids[None], use_cache=False).logits[0] for ids in samples]
    loss = cross_entropy(torch.cat([part[:-1] for part in logits]).float(), torch.cat([ids[1:] for ids in samples]))
    loss.backward()
    return {"logits": torch.cat(logits).detach().float(), "loss": loss.detach(), **gradients(model)}


def on_all_ranks(model, shard, batch, run=None):
    """The ranks' logits side by side, and the sums of their losses and gradients."""
    model.zero_grad()
    count = (batch["labels"] != -100).sum()
    output = (model if run is None else run)(**shard, labels=shard["shift_labels"], num_items_in_batch=count)
    output.loss.backward()
    with_gradients = [name for name, weight in model.named_parameters() if weight.grad is not None]
    assert all(names == with_gradients for names in from_every_rank(with_gradients)), "ZeRO would wait for ever"
    own = {"logits": output.logits.detach().float(), "loss": output.loss.detach(), **gradients(model)}
    parts = from_every_rank({name: value.cpu() for name, value in own.items()})
    logits = torch.cat([part.pop("logits") for part in parts], 1).to(DEVICE)[batch["input_ids"] != PAD]
    return {"logits": logits, **{name: sum(part[name] for part in parts).to(DEVICE) for name in parts[0]}}


def check(model, cases, backend="dense", **options):
    """Each case is a batch and its expected results. Returns the repairs, and the calls to the varlen kernel."""
    model, ranks = copy.deepcopy(model), dist.get_world_size()
    with under_ulysses(model, backend, **options) as calls:
        # Unlike NCCL, gloo gathers only tensors of one shape, so only such batches are loaded side by side.
        for _, group in groupby(enumerate(cases), lambda case: (case[0] // ranks, case[1][0]["input_ids"].shape)):
            batches, results = zip(*(case for _, case in group), strict=True)
            for shard, batch, expected in zip(shards_of(batches), batches, results, strict=True):
                assert_same(on_all_ranks(model, shard, batch), expected)
        return rope_patch.status().repairs, calls


def text_case(model, *lengths, keep=("position_ids",)):
    samples = random_samples(*lengths)
    batch = {**pack(samples), **offsets_of(samples)}
    return labelled({name: batch[name] for name in ("input_ids", *keep)}, samples), in_one_process(model, samples)


def packed_text():
    model = tiny_model("qwen3", **HEADS)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    # Samples that start inside a shard, exactly at its edge, and one token to either side; then seeded ones.
    packings = [(5, 11), (8, 8), (4, 4, 4, 4), (7, 1, 1, 7)]
    for generator in map(random.Random, range(3)):
        packings.append(torch.tensor([0, *sorted(generator.sample(range(1, 24), 4)), 24]).diff().tolist())
    cases = [text_case(model, *lengths) for lengths in packings]
    cases.append(text_case(model, 8, 3, 5, keep=offsets_of([[0]])))
    rows = [random_samples(3, 5), random_samples(4, 2)]
    cases.append((labelled(pack(*rows), rows[0] + rows[1]), in_one_process(model, rows[0] + rows[1])))
    for backend in BACKENDS:
        repairs, calls = check(model, cases, backend, apply_first=backend != "varlen")
        assert repairs == {"ulysses_mask": len(cases)}
        assert calls is None or all([0, *accumulate(lengths)] in calls for lengths in packings)
    # A row of one sample is left to sdpa's own causal kernel, with position ids or without.
    assert check(model, [text_case(model, 16), text_case(model, 12, keep=())], "varlen") == ({}, [])


def sliding_windows():
    kinds = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True}
    for model in (
        tiny_model("qwen3", sliding_window=5, **kinds, **HEADS),
        small_model("mistral", sliding_window=9, **HEADS),
    ):
        cases = [text_case(model, 16), text_case(model, 4, 12)]
        for backend in BACKENDS:
            calls = check(model, cases, backend)[1]
            assert calls is None or ([0, 16] in calls and [0, 4, 16] in calls)


def padding():
    model, samples = tiny_model("llama", **HEADS), random_samples(8, 3)
    expected, right = in_one_process(model, samples), pack(*[[ids] for ids in samples])
    left = {name: torch.stack([rows[0], rows[1].roll(5)]) for name, rows in right.items()}
    for side, repairs in ((right, {}), (left, {"ulysses_mask": 2})):
        cases = [(labelled(batch, samples), expected) for batch in (side, without(side, "position_ids"))]
        for backend in BACKENDS:
            assert check(model, cases, backend)[0] == repairs


def vision_case(model, *samples, packed=True):
    """The last sample grows until four ranks can share the row."""
    length = (sum if packed else max)(len(sample.ids) for sample in samples)
    (samples[-1] if packed else max(samples, key=lambda sample: len(sample.ids))).text(-length % 4)
    ids = [torch.tensor(sample.ids, device=DEVICE) for sample in samples]
    if packed:
        batch = {**without(pack(ids), "attention_mask"), **reference.media_of(samples)}
    else:
        batch = {**reference.collate(samples, "right"), "mm_token_type_ids": reference.types_of(samples, "right")}
    score = lambda model: [reference.logits_alone(model, sample) for sample in samples]  # noqa: E731
    return labelled(batch, ids), in_one_process(model, ids, score)


def vision_cases(model, family):
    return [
        # The image spans shards. Beside it, another rank loads a batch with other keys.
        vision_case(model, Sample(family).text(2).image(3, 4).text(3), packed=False),
        vision_case(model, Sample(family).text(20), packed=False),
        # Only the first rank's shard has an image.
        vision_case(model, Sample(family).image(1, 2).text(20), packed=False),
        vision_case(model, Sample(family).video(3, 2, 2, 0.5).text(2), Sample(family).image(2, 1), packed=False),
        # The second sample starts with an image, exactly at a shard's edge.
        vision_case(model, Sample(family).text(1).image(2, 2).text(1), Sample(family).image(2, 3)),
        vision_case(model, Sample(family).image(3, 1), Sample(family).text(2), Sample(family).video(2, 2, 3).text(1)),
    ]


def images_and_videos():
    for family in ("qwen2_5_vl", "qwen3_vl"):
        model = tiny_model(family, hidden_size=128, **HEADS)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        cases = vision_cases(model, family)
        assert "flat_positions" not in check(model, cases[:4])[0]
        for backend in BACKENDS:
            check(model, cases[4:], backend)


def other_vision_models():
    from tests.support import vision_models

    for family in ("qwen2_vl", "qwen3_vl_moe"):
        model = tiny_model(family, hidden_size=128, **HEADS)
        check(model, [vision_case(model, Sample(family).text(2).image(3, 4), Sample(family).image(2, 1).text(2))])
    for kind in ("llava", "mistral3", "idefics3", "internvl"):
        model, processor = vision_models.build(kind)
        batch = image_batch(processor)
        ids = list(batch["input_ids"])
        expected = in_one_process(model, ids, lambda model, batch=batch: list(model(**batch).logits))
        assert PAD not in ids[0]
        check(model, [(labelled(batch, ids), expected)])


def image_batch(processor):
    from tests.support.vision_models import noise

    images = [{"type": "image", "image": noise(seed)} for seed in range(2)]
    for text in ("a", "ab", "abc", "abcd"):
        messages = [{"role": "user", "content": [*images, {"type": "text", "text": text}]}]
        batch = processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt")
        if batch["input_ids"].shape[1] % 4 == 0:
            return dict(batch)
    raise AssertionError


def scaling():
    """Only the whole row is longer than the 12 tokens that these models were trained on."""
    longrope = {"short_factor": [1.0] * 16, "long_factor": [3.0] * 16, "original_max_position_embeddings": 12}
    for rope, limit in (
        ({"rope_type": "dynamic", "factor": 4.0}, 12),
        ({"rope_type": "longrope", "factor": 4.0, **longrope}, 48),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 12}, 48),
    ):
        model = tiny_model("llama", max_position_embeddings=limit, rope_parameters=rope, **HEADS)
        # The unpatched model keeps the longest call's frequencies, so each reference runs its short sample first.
        repairs = check(model, [text_case(model, *lengths) for lengths in ((20,), (4, 20), (8,))])[0]
        assert repairs.get("ulysses_frequencies", 0) == (0 if rope["rope_type"] == "yarn" else 2)
    rope = {"rope_type": "dynamic", "factor": 4.0}
    model = tiny_model("qwen3_vl", max_position_embeddings=12, rope_parameters=rope, **HEADS)
    check(model, [vision_case(model, Sample("qwen3_vl").image(2, 3).text(12), packed=False)])

    model = tiny_model("llama", max_position_embeddings=12, **HEADS)
    batch = text_case(model, 20)[0]
    with under_ulysses(model), mock.patch("rope_patch._reporting.notices._log") as log:
        rope_patch.apply(max_seq_length=20)
        model(**shards_of([batch])[0])
    assert "max_seq_length is 20, but the model's config covers 12 tokens" in log.warning.call_args.args[1]


def saved_bytes(model, batch):
    """The size of the activations that autograd keeps for the backward pass."""
    storages, weights = {}, {weight.untyped_storage().data_ptr() for weight in model.parameters()}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(**without(batch, "labels", "shift_labels"), use_cache=False)
    return sum(storage.nbytes() for address, storage in storages.items() if address not in weights)


def memory():
    """With as many key heads as ranks. Every rank runs the whole tower, so that is frozen here."""
    heads, ranks = {"num_attention_heads": 4, "num_key_value_heads": 4}, dist.get_world_size()
    text, vision = tiny_model("qwen3", **heads), tiny_model("qwen3_vl", **heads)
    vision.model.visual.requires_grad_(False)
    for model, batch in (
        (text, text_case(text, 256)[0]),
        (vision, vision_case(vision, Sample("qwen3_vl").image(8, 8).text(190), packed=False)[0]),
    ):
        rope_patch.apply(strict=True)
        whole = saved_bytes(model.train(), batch)
        with under_ulysses(model):
            share = saved_bytes(model, shards_of([batch])[0]) / whole
        print(f"{type(model).__name__} keeps {share:.3f} of one process's activations on {ranks} ranks")
        # Attention's output is kept twice: before the exchange and after it.
        assert share < 1.15 / ranks


def without_position_ids():
    """These vision models get only a shard, and would count its positions from 0."""
    from tests.support import vision_models

    model = vision_models.build("gemma4")[0]
    check(model, [text_case(model, 4, keep=())])
    model = tiny_model("qwen3_vl", **HEADS)
    batch, expected = text_case(model, 16, keep=())
    embed = model.get_input_embeddings()
    with under_ulysses(model):
        run = lambda input_ids, **inputs: model(inputs_embeds=embed(input_ids), **inputs)  # noqa: E731
        assert_same(on_all_ranks(model, shards_of([batch])[0], batch, run), expected)


def assert_refused(model, batch, cause, edit=None):
    with under_ulysses(model):
        shard = shards_of([batch])[0]
        with pytest.raises(rope_patch.RopePatchError, match=cause) as refusal:
            model(**(edit(shard) if edit else shard))
    assert len(set(from_every_rank(str(refusal.value)))) == 1


def refusals():
    from tests.support import vision_models

    model = tiny_model("qwen3", **HEADS)
    plain, packed = text_case(model, 16)[0], text_case(model, 8, 8)[0]
    assert_refused(tiny_model("qwen3_5", text_only=True, **HEADS), plain, "linear_attention layers")
    chunks = {"attention_chunk_size": 12, "head_dim": 8, "intermediate_size_mlp": 32, "num_local_experts": 2}
    assert_refused(small_model("llama4_text", **chunks), plain, "chunks of 12 tokens")
    assert_refused(small_model("stablelm", **HEADS), packed, "cannot restore it for this model")
    with under_ulysses(model), pytest.raises(rope_patch.RopePatchError, match="cannot restore it"):
        model.model.forward(**shards_of([packed])[0])
    shorter = lambda shard: {name: rows[:, : 2 + dist.get_rank()] for name, rows in shard.items()}  # noqa: E731
    assert_refused(model, plain, "different shapes", shorter)
    drop_mask = lambda _, args, kwargs: (args, {**kwargs, "attention_mask": None})  # noqa: E731
    model.model.layers[1].self_attn.register_forward_pre_hook(drop_mask, with_kwargs=True)
    assert_refused(model, packed, "hooked or replaced")

    # The fault lies in the first rank's shard alone.
    model = tiny_model("qwen3_vl", **HEADS)
    batch = vision_case(model, Sample("qwen3_vl").image(1, 2).text(20), packed=False)[0]
    assert_refused(model, without(batch, "pixel_values", "image_grid_thw"), "no pixel_values")
    if dist.get_world_size() == 2:
        model, processor = vision_models.build("gemma3")
        batch = image_batch(processor)
        assert_refused(model, labelled(batch, list(batch["input_ids"])), "a mask of its own")
        assert_refused(model, plain, "sliding window needs flash attention")
        samples = random_samples(3)
        left_padded = labelled(pack(samples, left=1), samples)
        for batch in (left_padded, without(left_padded, "position_ids")):
            assert_refused(model, batch, "Pad on the right")


def evaluation():
    """accelerate turns Ulysses off in eval mode, where each rank has whole rows of its own and needs their mask."""
    model = tiny_model("qwen3", num_attention_heads=4)
    training, (batch, expected) = text_case(model, 5, 11), text_case(model, 3, 4 + dist.get_rank())
    with under_ulysses(model, "varlen") as calls:
        assert_same(on_all_ranks(model, shards_of([training[0]])[0], training[0]), training[1])
        torch.testing.assert_close(
            model.eval()(**batch, use_cache=False).logits[0], expected["logits"], atol=1e-4, rtol=0
        )
        assert calls[-1] == [0, 3, 7 + dist.get_rank()]
        # With a cache, the layers get a dense mask, for which they repeat their key heads themselves.
        torch.testing.assert_close(model(**batch).logits[0], expected["logits"], atol=1e-4, rtol=0)


def compiled():
    model = tiny_model("llama", **HEADS)
    batches, results = zip(text_case(model, 16), text_case(model, 8, 8), strict=True)
    with under_ulysses(model, rows=1):
        graphs = []
        run = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward)
        for shard, batch, expected in 2 * list(zip(shards_of(batches), batches, results, strict=True)):
            assert_same(on_all_ranks(model, {**shard, "use_cache": False}, batch, run), expected)
    assert any("all_to_all" in graph.code for graph in graphs), "rows of one sample stay compiled"


def undo():
    model, stacks = tiny_model("llama", **HEADS), []
    model.model.norm.register_forward_hook(lambda *_: stacks.append([frame.filename for frame in inspect.stack(0)]))
    batch, expected = text_case(model, 8, 8)
    rope_patch.apply(strict=True)
    model(**batch)
    assert not [name for name in stacks[-1] if "deepspeed" in name or "sequence_parallel" in name]
    with under_ulysses(model):
        shard = shards_of([batch])[0]
        rope_patch.revert()
        assert ALL_ATTENTION_FUNCTIONS["sdpa"].__module__ == UlyssesSPAttentionHF.__module__
        # Unpatched, the second sample sees the first. Ulysses also needs the number of rows that it was told.
        twice = {name: rows.repeat(2, 1) for name, rows in shard.items()}
        logits = torch.cat(from_every_rank(model(**twice).logits[0].detach()))
        torch.testing.assert_close(logits[:8], expected["logits"][:8], atol=1e-4, rtol=0)
        assert (logits[8:] - expected["logits"][8:]).abs().max() > 0.1


def skipped():
    """Only the first rank's shard has two samples. If that rank acted on them alone, the other would wait for ever."""
    model = tiny_model("llama", **HEADS)
    batch = text_case(model, 3, 13)[0]
    with under_ulysses(model, rows=1):
        shard = shards_of([batch])[0]
        rope_patch.revert()
        logits = model(**shard).logits
        rope_patch.apply(strict=True, skip=["sequence_parallel"])
        torch.testing.assert_close(model(**shard).logits, logits, atol=1e-4, rtol=0)


def gloo_exchanges_on_device():
    try:
        sent = torch.ones(2, 4, dtype=torch.bfloat16, device=DEVICE)
        dist.all_to_all_single(torch.empty_like(sent), sent)
    except RuntimeError:
        return False
    return True


def exchange_through_the_host(output, tensor, group):
    """A stand-in for the all-to-all, where gloo has none for CUDA tensors."""
    received = torch.empty_like(tensor, device="cpu")
    dist.all_to_all_single(received, tensor.cpu(), group=group)
    output.copy_(received)


def varlen_in_bf16():
    """On a GPU, both ranks share it and run PyTorch's real kernel. The reference is one process in fp32."""
    window = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True}
    text, vision = tiny_model("qwen3", **window, **HEADS).to(DEVICE), tiny_model("qwen3_vl", **HEADS).to(DEVICE)
    samples = Sample("qwen3_vl").text(9).image(4, 6).text(5), Sample("qwen3_vl").image(3, 3).text(13)
    cases = [
        (text, [0, 37, 64, 128], *text_case(text, 37, 27, 64)),
        (text, [0, 96], *text_case(text, 96)),
        (vision, [0, 40, 64], *vision_case(vision, *samples)),
    ]
    with pytest.MonkeyPatch.context() as monkeypatch:
        if not gloo_exchanges_on_device():
            print("The all-to-all has a stand-in that goes through the host.")
            monkeypatch.setattr(deepspeed.comm, "all_to_all_single", exchange_through_the_host)
        for model, boundaries, batch, expected in cases:
            model = copy.deepcopy(model).bfloat16()
            rope_patch.apply(strict=True)
            output = model(**batch, use_cache=False)
            output.loss.backward()
            in_bf16 = {"logits": output.logits[0].detach().float(), "loss": output.loss.detach(), **gradients(model)}
            rope_patch.revert()
            # On a GPU, nothing is stood in for, so the plugin itself has to choose the kernel.
            backend = "dense" if DEVICE == "cuda" else "varlen"
            with under_ulysses(model, backend), mock.patch.object(_varlen, "_call", wraps=_varlen._call) as kernel:
                found = on_all_ranks(model, shards_of([batch])[0], batch)
            # The text model's two layers come after the tower's. Each rank has whole rows of half of the heads.
            calls = [
                (call.args[3].queries.cu_seqlens.tolist(), call.args[0].shape[1]) for call in kernel.call_args_list
            ]
            assert calls[-2:] == [(boundaries, 2)] * 2
            sharded, alone = (max(errors(results, expected).values()) for results in (found, in_bf16))
            print(f"{type(model).__name__} {boundaries}: error {sharded:.4f} on two ranks, {alone:.4f} in one process")
            assert sharded < 2 * alone < 0.3


if __name__ == "__main__":
    # A rank that is left waiting fails its case.
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    # DeepSpeed would compile its shared-memory all-reduce, which only inference uses.
    with mock.patch("deepspeed.comm.torch.build_shm_op", lambda: None):
        deepspeed.init_distributed("gloo")
    run_cases({**globals(), **vars(ulysses_trainers)})
