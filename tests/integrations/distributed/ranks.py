"""Run by torchrun: shards tiny models, and compares their outputs and gradients with one unpatched process's."""

import contextlib
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
import wrapt

import rope_patch
from rope_patch.testing import tiny_model
from tests.integrations.distributed.launch import run_cases
from tests.support import interpreter
from tests.support.kernels import count_launches
from tests.support.models import assert_same, logits_and_gradients, padded_batch
from tests.support.stack import DEVICE, has_family

wrapt.register_post_import_hook(interpreter.trim, "triton.runtime.interpreter")
RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def whole(tensors):
    return {
        name.removeprefix("module."): value.full_tensor() if hasattr(value, "full_tensor") else value
        for name, value in tensors.items()
    }


def data_parallel(wrap):
    for family in filter(has_family, ("qwen3", "qwen3_5")):
        build = lambda: tiny_model(family, text_only=family == "qwen3_5").to(DEVICE).train()  # noqa: B023, E731
        batches = [padded_batch(family, "right", images=False) for _ in range(WORLD)]
        for rank, batch in enumerate(batches):
            batch["input_ids"][:, 0] = rank
        rope_patch.revert()
        per_rank = [logits_and_gradients(build(), batch) for batch in batches]
        expected = {name: sum(one[name] for one in per_rank) / WORLD for name in per_rank[0]} | {
            "logits": per_rank[RANK]["logits"]
        }
        rope_patch.apply(strict=True)
        model = wrap(build())
        with count_launches() as launches:
            for _ in range(2):
                assert_same(whole(logits_and_gradients(model, batches[RANK])), expected)
        assert launches["norm_rope_backward"] >= 2


def ddp():
    data_parallel(torch.nn.parallel.DistributedDataParallel)


def fsdp2():
    from torch.distributed.fsdp import fully_shard

    def shard(model):
        mesh = dist.device_mesh.init_device_mesh(DEVICE, (WORLD,))
        model.gradient_checkpointing_enable({"use_reentrant": False})
        for layer in model.model.layers:
            fully_shard(layer, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    data_parallel(shard)


def tensor_parallel():
    """Each rank holds half of the heads, so the norms' gradients are right only if they are summed across ranks."""
    rope_patch.revert()
    batch = padded_batch("qwen3", "right")
    folder = os.environ["SHARED_FOLDER"]
    if RANK == 0:
        tiny_model("qwen3", num_attention_heads=4, num_key_value_heads=2).save_pretrained(folder)
    dist.barrier()
    if hasattr(transformers, "DistributedConfig"):
        split = {"distributed_config": transformers.DistributedConfig(tp_size=WORLD)}
    else:
        split = {"tp_plan": "auto"}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **split).train()
    assert model._tp_size == WORLD
    unpatched = whole(logits_and_gradients(model, batch))
    rope_patch.apply(strict=True)
    with count_launches() as launches:
        assert_same(whole(logits_and_gradients(model, batch)), unpatched)
    assert launches and "model.layers.0.self_attn.q_norm.weight" in unpatched


# DeepSpeed would spend a minute compiling its shared-memory all-reduce, which only inference uses.
@mock.patch("deepspeed.comm.torch.build_shm_op", lambda: None)
def zero3():
    import deepspeed
    from deepspeed.utils import safe_get_full_grad

    rope_patch.revert()
    batch = padded_batch("qwen3", "right")
    expected = logits_and_gradients(tiny_model("qwen3").to(DEVICE), batch)
    rope_patch.apply(strict=True)
    model = tiny_model("qwen3").to(DEVICE).train()
    # With no threshold, even the norms' small weights are partitioned.
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 10**5}
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": zero, "zero_allow_untested_optimizer": True}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters()), config=config)
    with count_launches() as launches:
        logits = engine(**batch, use_cache=False).logits[batch["attention_mask"].bool()]
        engine.backward(logits.log_softmax(-1)[:, 7].mean())
    assert_same({"logits": logits} | {name: safe_get_full_grad(w) for name, w in model.named_parameters()}, expected)
    assert launches == {"rope": 4}


def _rows():
    """Ids; and positions for one sample, for two whose boundary is inside a rank's part, and for two whose is not."""
    rope_patch.revert()
    count = lambda *lengths: torch.cat([torch.arange(length) for length in lengths])[None].to(DEVICE)  # noqa: E731
    return count(16) + 5, count(16), [count(5, 11), count(8, 8), count(4, 12)]


def context_parallel():
    """Accelerate's real hooks. PyTorch's ring attention needs GPUs, so in its stand-in each part attends to itself."""
    import accelerate
    from accelerate.big_modeling import _attach_context_parallel_hooks

    model, (ids, plain, packings) = tiny_model("qwen3").to(DEVICE), _rows()
    _attach_context_parallel_hooks(model)
    own = torch.arange(16).view(4, 4)[[RANK, 3 - RANK]].flatten()

    @contextlib.contextmanager
    def shard(buffers, **_):
        yield

    accelerator = SimpleNamespace(
        parallelism_config=SimpleNamespace(cp_enabled=True, cp_backend="torch"), _cp_context=shard
    )

    def score(positions):
        told = torch.tensor([0, *(positions[0, 1:] == 0).nonzero()[:, 0] + 1, 16])
        with accelerate.Accelerator.maybe_context_parallel(
            accelerator, buffers=[ids, positions], buffer_seq_dims=[1, 1]
        ):
            return model(ids[:, own], position_ids=positions[:, own], cu_seq_lens_q=told, use_cache=False).logits

    unpatched = score(plain)
    rope_patch.apply(strict=True)
    torch.testing.assert_close(score(plain), unpatched, atol=1e-4, rtol=0)
    for positions in packings:
        with pytest.raises(rope_patch.RopePatchError, match="context parallelism drops the attention mask"):
            score(positions)
    assert rope_patch.status().repairs == {}

    # Whether or not this rank's shard has any of the image, it is told the real cause.
    model, batch = tiny_model("qwen3_vl").to(DEVICE), padded_batch("qwen3_vl", "right")
    _attach_context_parallel_hooks(model)
    ids = batch["input_ids"].tensor_split([3], 1)[RANK]
    splitting = accelerate.Accelerator.maybe_context_parallel(accelerator, buffers=[ids], buffer_seq_dims=[1])
    with pytest.raises(rope_patch.RopePatchError, match="context parallelism splits their placeholders"), splitting:
        model(ids, pixel_values=batch["pixel_values"], image_grid_thw=batch["image_grid_thw"])
    assert model(**batch).logits.isfinite().all(), "whole rows still run, outside that context"


def zero3_on_one_rank():
    """With the weights gathered, one rank may run by itself."""
    import deepspeed

    rope_patch.apply(strict=True)
    model, batch = tiny_model("qwen3_vl"), padded_batch("qwen3_vl", "right", images=False)
    expected = model(**batch).logits
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
    }
    deepspeed.initialize(model=model, config=config)
    with deepspeed.zero.GatheredParameters(list(model.parameters())), mock.patch.object(dist, "all_reduce") as reduce:
        # As TRL does before it generates.
        for module in model.modules():
            module._forward_pre_hooks.clear()
            module._forward_hooks.clear()
        if RANK == 0:
            torch.testing.assert_close(model(**batch).logits, expected, atol=1e-4, rtol=0)
            model.generate(**batch, max_new_tokens=2, synced_gpus=False)
    reduce.assert_not_called()


if __name__ == "__main__":
    if DEVICE == "cuda":
        torch.cuda.set_device(RANK)
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    run_cases(globals())
