"""What only a GPU can show: 16-bit and 4-bit accuracy, memory, and other threads during a capture."""

import copy
import threading

import pytest
import torch
import transformers

import rope_patch
from rope_patch._generation import cuda_graph
from rope_patch.testing import tiny_model
from tests.generation.rollouts import (
    assert_as_unpatched,
    batch_for,
    build,
    generate,
    needs_recent_loop,
    text_batch,
    with_lora,
)

pytestmark = [pytest.mark.gpu, needs_recent_loop]


def forced_log_probs(model, batch):
    """Every model continues with the same tokens, so that their logits can be compared."""

    def force(ids, scores):
        return torch.full_like(scores, -torch.inf).index_fill_(1, ids.new_tensor([7 * ids.shape[1] % 200]), 0)

    return torch.stack(generate(model, batch, logits_processor=[force], max_new_tokens=48).logits).log_softmax(-1)


def assert_no_further_from(exact, model, batch, graphs):
    unpatched = (forced_log_probs(model, batch) - exact).abs().mean()
    rope_patch.apply(strict=True)
    patched = (forced_log_probs(model, batch) - exact).abs().mean()
    print(f"mean error of a log-prob: unpatched {unpatched:.5f}, patched {patched:.5f}")
    assert graphs["replays"] == 45
    # Two equally accurate roundings differ by a few percent over this many tokens.
    assert patched <= 1.1 * unpatched


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", ["llama", "sliding and full", "qwen2_5_vl", "qwen3_vl", "qwen3_5"])
def test_bf16_is_no_further_from_fp32_than_unpatched(name, autocast, graphs):
    model = build(name).bfloat16()
    batch = batch_for(model, (0, 1, 2) * 2)
    model = with_lora(model)
    exact = forced_log_probs(copy.deepcopy(model).float(), batch)
    with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
        assert_no_further_from(exact, model, batch, graphs)


@pytest.mark.parametrize("double_quant", [False, True])
def test_4_bit_weights_with_lora(double_quant, tmp_path, graphs):
    pytest.importorskip("bitsandbytes")
    tiny_model("qwen3", intermediate_size=128).bfloat16().save_pretrained(tmp_path)

    def load(dtype):
        config = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype,
            bnb_4bit_use_double_quant=double_quant
        )  # fmt: skip
        loader = transformers.AutoModelForCausalLM
        return with_lora(loader.from_pretrained(tmp_path, quantization_config=config, device_map={"": 0}, dtype=dtype))

    exact, batch = load(torch.float32), batch_for(build("qwen3"), (0, 1, 2) * 2)
    assert_as_unpatched(exact, batch)
    rope_patch.revert()
    graphs["replays"] = 0
    assert_no_further_from(forced_log_probs(exact, batch), load(torch.bfloat16), batch, graphs)


def test_memory_does_not_depend_on_the_limit_and_is_released(graphs):
    model = tiny_model(
        "llama", num_attention_heads=16, num_key_value_heads=16, head_dim=128, num_hidden_layers=8
    ).cuda()
    batch = text_batch([[row + 5] * 40 for row in range(32)])

    def peak_and_left():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        stop = [lambda ids, scores: torch.full((len(ids),), ids.shape[1] >= 50, device="cuda")]
        model.generate(**batch, max_new_tokens=32768, eos_token_id=None, stopping_criteria=stop)
        return torch.cuda.max_memory_allocated() - before, torch.cuda.memory_allocated() - before

    unpatched, _ = peak_and_left()
    rope_patch.apply(strict=True)
    peak_and_left()  # cuBLAS keeps a workspace for each new stream
    reserved = torch.cuda.memory_reserved()
    peak, left = peak_and_left()
    bytes_per_token = 32 * 8 * 2 * 16 * 128 * 4
    assert graphs["captures"] == 2
    assert peak <= unpatched + 512 * 2**20 + 64 * bytes_per_token
    assert left == 0 and torch.cuda.memory_reserved() <= reserved


def test_a_capture_finds_room_when_the_allocator_has_reserved_it_all(graphs):
    """As it has after a backward pass on a full card."""
    model = build("llama")
    rope_patch.apply(strict=True)
    generate(model, batch_for(model))
    torch.empty(2**28, dtype=torch.uint8, device="cuda")
    torch.cuda.set_per_process_memory_fraction(torch.cuda.memory_reserved() / torch.cuda.mem_get_info()[1])
    try:
        generate(model, batch_for(model))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert graphs["captures"] == 2


def test_another_thread_may_use_cuda_during_a_capture(graphs, monkeypatch):
    model, capture, results = build("llama"), cuda_graph.capture, []

    def work():
        results.append(torch.rand(2**22, device="cuda").sum().item() + torch.ones(2**20).pin_memory().sum().item())

    def capture_while_it_works(step, *args):
        def step_and_wait():
            (thread := threading.Thread(target=work)).start()
            thread.join()
            return step()

        return capture(step_and_wait, *args)

    monkeypatch.setattr(cuda_graph, "capture", capture_while_it_works)
    assert_as_unpatched(model, batch_for(model), do_sample=False)
    assert len(results) == 1 and graphs["replays"]


@pytest.mark.parametrize("draws_random_numbers", [False, True])
def test_a_failed_capture_leaves_the_generator_and_the_allocator_working(draws_random_numbers):
    device = torch.device("cuda", 0)
    torch.manual_seed(0)
    expected = torch.rand(4, device=device)
    torch.manual_seed(0)
    with pytest.raises(RuntimeError):
        cuda_graph.capture(lambda: (expected + 1).sum().item(), device, draws_random_numbers)
    assert torch.equal(torch.rand(4, device=device), expected)
    torch.cuda.empty_cache()
    reserved = torch.cuda.memory_reserved()
    torch.empty(2**28, device=device)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == reserved
    assert torch.ones(2**20).pin_memory().cuda().sum() == 2**20
