"""A byte-level tokenizer with Qwen's special tokens, and the real processor classes around it."""

from typing import Any

import numpy as np
import tokenizers
import transformers

from rope_patch._registry import family_named

TRANSFORMERS_5 = not transformers.__version__.startswith("4.")

_SPECIAL_TOKENS = (
    "<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>",
    "<|video_pad|>",
)  # fmt: skip
_ROLES = ("user", "assistant", "system")
PAD, TURN_START, EOS, VISION_START, VISION_END, IMAGE, VIDEO = range(256, 256 + len(_SPECIAL_TOKENS))
VOCAB_SIZE = 256 + len(_SPECIAL_TOKENS) + len(_ROLES)

_CHAT_TEMPLATE = """
{%- for message in messages -%}
    {{- '<|im_start|>' ~ message.role ~ '\\n' -}}
    {%- if message.content is string -%}{{- message.content -}}
    {%- else -%}
        {%- for part in message.content -%}
            {%- if part.type == 'text' -%}{{- part.text -}}
            {%- else -%}{{- '<|vision_start|><|' ~ part.type ~ '_pad|><|vision_end|>' -}}
            {%- endif -%}
        {%- endfor -%}
    {%- endif -%}
    {{- '<|im_end|>\\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|im_start|>assistant\\n' -}}{%- endif -%}
""".strip()


def patch_size(family: str) -> int:
    return 14 if family.startswith("qwen2") else 16


def tiny_image(family: str, height: int, width: int, seed: int = 0) -> Any:
    """A PIL image of noise that the family's processor turns into ``height * width`` tokens."""
    from PIL import Image

    side = 2 * patch_size(family)
    pixels = np.random.default_rng(seed).integers(256, size=(height * side, width * side, 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def tiny_processor(family: str, padding_side: str = "right") -> Any:
    """The processor of a vision family, or the tokenizer of a text family. One byte of text is one token."""
    tokenizer = _tokenizer(padding_side)
    if family_named(family).multimodal_model is None:
        return tokenizer

    def geometry() -> dict[str, Any]:
        token_area = (2 * patch_size(family)) ** 2
        size = {"shortest_edge": token_area, "longest_edge": 4096 * token_area}
        return {"size": size, "patch_size": patch_size(family), "merge_size": 2, "temporal_patch_size": 2}

    generation = {"qwen2_vl": "Qwen2VL", "qwen2_5_vl": "Qwen2_5_VL"}.get(family, "Qwen3VL")
    images = transformers.Qwen2VLImageProcessor if TRANSFORMERS_5 else transformers.Qwen2VLImageProcessorFast
    videos = transformers.Qwen3VLVideoProcessor if generation == "Qwen3VL" else transformers.Qwen2VLVideoProcessor
    return getattr(transformers, f"{generation}Processor")(
        image_processor=images(**geometry()),
        video_processor=videos(**geometry()),
        tokenizer=tokenizer,
        chat_template=_CHAT_TEMPLATE,
    )


def _tokenizer(padding_side: str) -> Any:
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    vocabulary = {symbol: index for index, symbol in enumerate(sorted(byte_level.alphabet()))}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    backend.pre_tokenizer = byte_level(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(list(_SPECIAL_TOKENS))
    backend.add_tokens(list(_ROLES))
    # The processors of transformers 4 accept Qwen's tokenizer class only.
    wrapper = transformers.PreTrainedTokenizerFast if TRANSFORMERS_5 else transformers.Qwen2TokenizerFast
    return wrapper(
        tokenizer_object=backend,
        pad_token="<|endoftext|>",
        eos_token="<|im_end|>",
        unk_token=None,
        padding_side=padding_side,
        chat_template=_CHAT_TEMPLATE,
        model_input_names=["input_ids", "attention_mask"],
    )
