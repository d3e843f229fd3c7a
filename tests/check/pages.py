"""The catalogue's pages that have no case in test_catalogue.py."""

# Their cases are in tests/integrations/unsloth/test_check.py.
IN_UNSLOTH = (
    "unsloth-dropped-scaling", "unsloth-dynamic-ntk", "unsloth-ignored-position-ids", "unsloth-linear-replaces-yarn",
    "unsloth-non-causal-attention", "unsloth-padding-and-packing", "unsloth-positions-past-table",
    "unsloth-short-rotary-table",
)  # fmt: skip

# Its cases are in tests/forward/vision/test_adapters.py.
WITH_ADAPTERS = ("bidirectional-spans",)

# Why each is no fault of a model's forward pass over a batch.
NOT_IN_THE_FORWARD = {
    "chunked-prefill": "generate cuts the prompt",
    "generate-while-checkpointing": "generate loses its cache",
    "right-padded-generate": "generate continues from the wrong column",
    "stale-linear-attention-state": "only a call that continues a cache is wrong",
    "image-packing-refused": "the trainer refuses before it makes a batch",
    "audio-left-out": "the trainer fails before it makes a batch, or drops the audio",
    "media-left-out": "the trainer drops the images with their placeholders",
    "old-trl-token-types": "the trainer fails, or makes a batch as in drifted-token-types or missing-token-types",
    "preference-row-without-image": "the collator fails before it makes a batch",
    "unsloth-vision-grpo": "the trainer assigns the images, and its token types are as in drifted-token-types",
    "reference-without-scaling": "each model is right by its own config, and the trainer pairs them",
    "rank-without-images": "the scores are right, and the ranks wait for gradients or weights",
    "megatron-mla-head-count": "a kernel of Megatron, whose models are not those of transformers",
    "megatron-mla-narrow-table": "a kernel of Megatron, whose models are not those of transformers",
}
