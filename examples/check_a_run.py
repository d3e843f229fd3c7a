"""A training loop with a silent fault, for `rope-patch check` to find. See docs/check.md.

    rope-patch check examples/check_a_run.py

It packs three samples into each row. With `use_cache` on, as it is by default, unpatched transformers lets them attend
to each other. The model is tiny and random, so this runs offline.
"""

import torch

from rope_patch.testing import tiny_model, tiny_processor


def pack(tokenizer, texts):
    samples = [torch.tensor(tokenizer(text)["input_ids"]) for text in texts]
    ids = torch.cat(samples)[None]
    positions = torch.cat([torch.arange(len(sample)) for sample in samples])[None]
    return {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}


def main():
    model, tokenizer = tiny_model("qwen3").train(), tiny_processor("qwen3")
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(10):
        batch = pack(tokenizer, [f"{step} times {factor} is {step * factor}." for factor in (2, 30, 400)])
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    main()
