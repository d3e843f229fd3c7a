"""A byte-level tokenizer with a family's special tokens, and the real processor classes around it."""

from typing import Any

import numpy as np
import tokenizers
import transformers

from rope_patch._models import family_named

TRANSFORMERS_5 = not transformers.__version__.startswith("4.")

_SPECIAL_TOKENS: tuple[str, ...] = (
    "<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>",
    "<|video_pad|>",
)  # fmt: skip
_ROLES = ("user", "assistant", "system")
PAD, TURN_START, EOS, VISION_START, VISION_END, IMAGE, VIDEO = range(256, 256 + len(_SPECIAL_TOKENS))
VOCAB_SIZE = 256 + len(_SPECIAL_TOKENS) + len(_ROLES)
MEL_BINS = 16
# The same tokens as GLM and Cohere spell them, since their processors hard-code some of them.
_GLM_SPELLING = {
    "<|vision_start|>": "<|begin_of_image|>", "<|vision_end|>": "<|end_of_image|>",
    "<|image_pad|>": "<|image|>", "<|video_pad|>": "<|video|>",
}  # fmt: skip
_COHERE_SPELLING = {token: token.upper() for token in _GLM_SPELLING}
# In the families that have these tokens, their ids come after the role tokens.
_VIDEO_MARKERS = ("<|begin_of_video|>", "<|end_of_video|>")
_AUDIO_TOKENS = ("<|audio_start|>", "<|audio_end|>", "<|audio_pad|>")
VIDEO_START, VIDEO_END = range(VOCAB_SIZE, VOCAB_SIZE + 2)
AUDIO_START, AUDIO_END, AUDIO = range(VOCAB_SIZE, VOCAB_SIZE + 3)
# The attributes that the Omni processors read from their tokenizer.
_OMNI_NAMES = {
    "image_token": "<|image_pad|>", "video_token": "<|video_pad|>", "audio_token": "<|audio_pad|>",
    "vision_bos_token": "<|vision_start|>", "vision_eos_token": "<|vision_end|>",
    "audio_bos_token": "<|audio_start|>", "audio_eos_token": "<|audio_end|>",
}  # fmt: skip
# These processors use another family's image and video processor classes.
_BORROWED = {
    "Qwen2_5_VL": ("Qwen2VL", "Qwen2VL"), "Qwen3VL": ("Qwen2VL", "Qwen3VL"),
    "Qwen2_5Omni": ("Qwen2VL", "Qwen2VL"), "Qwen3OmniMoe": ("Qwen2VL", "Qwen2VL"),
}  # fmt: skip

_CHAT_TEMPLATE = """
{%- for message in messages -%}
    {{- '<|im_start|>' ~ message.role ~ '\\n' -}}
    {%- if message.content is string -%}{{- message.content -}}
    {%- else -%}
        {%- for part in message.content -%}
            {%- if part.type == 'text' -%}{{- part.text -}}
            {%- elif part.type == 'audio' -%}{{- '<|audio_start|><|audio_pad|><|audio_end|>' -}}
            {%- elif part.type == 'video' -%}{{- '<|vision_start|><|video_pad|><|vision_end|>' -}}
            {%- else -%}{{- '<|vision_start|><|image_pad|><|vision_end|>' -}}
            {%- endif -%}
        {%- endfor -%}
    {%- endif -%}
    {{- '<|im_end|>\\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|im_start|>assistant\\n' -}}{%- endif -%}
""".strip()


def patch_size(family: str) -> int:
    return 14 if family.startswith("qwen2") else 16


def vocab_size(family: str) -> int:
    return VOCAB_SIZE + len(_extra_tokens(family))


def tiny_image(family: str, height: int, width: int, seed: int = 0) -> Any:
    """A PIL image of noise that the family's processor turns into ``height * width`` tokens."""
    from PIL import Image

    side = 2 * patch_size(family)
    pixels = np.random.default_rng(seed).integers(256, size=(height * side, width * side, 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def tiny_processor(family: str, padding_side: str = "right") -> Any:
    """The processor of a vision family, or the tokenizer of a text family. One byte of text is one token."""
    tokenizer, media = _tokenizer(family, padding_side), family_named(family).media
    if media is None:
        return tokenizer

    def geometry() -> dict[str, Any]:
        token_area = (2 * patch_size(family)) ** 2
        size = {"shortest_edge": token_area, "longest_edge": 4096 * token_area}
        frames = {"temporal_patch_size": 2} if "temporal_patch_size" in media.patch_keys else {}
        return {"size": size, "patch_size": patch_size(family), "merge_size": 2, **frames}

    name = media.processor[0].removesuffix("Processor")
    images, videos = _BORROWED.get(name, (name, name))
    image_class = getattr(transformers, f"{images}ImageProcessor" + ("" if TRANSFORMERS_5 else "Fast"))
    video_class = getattr(transformers, f"{videos}VideoProcessor")
    parts = {"image_processor": image_class(**geometry()), "video_processor": video_class(**geometry())}
    if media.audio is not None:
        parts["feature_extractor"] = transformers.WhisperFeatureExtractor(MEL_BINS, chunk_length=10)
    return getattr(transformers, media.processor[0])(
        **parts, tokenizer=tokenizer, chat_template=tokenizer.chat_template
    )


def _extra_tokens(family: str) -> tuple[str, ...]:
    if (media := family_named(family).media) is None:
        return ()
    return _AUDIO_TOKENS if media.audio else _VIDEO_MARKERS if media.video_marker_keys else ()


def _tokenizer(family: str, padding_side: str) -> Any:
    extra, template = _extra_tokens(family), _CHAT_TEMPLATE
    spellings = _GLM_SPELLING if extra == _VIDEO_MARKERS else _COHERE_SPELLING if family == "cohere_compass" else {}
    if extra == _VIDEO_MARKERS:
        template = template.replace("<|vision_start|><|video_pad|><|vision_end|>", "<|video_pad|>".join(extra))
    for token, spelling in spellings.items():
        template = template.replace(token, spelling)
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    vocabulary = {symbol: index for index, symbol in enumerate(sorted(byte_level.alphabet()))}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    backend.pre_tokenizer = byte_level(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([spellings.get(token, token) for token in _SPECIAL_TOKENS])
    backend.add_tokens(list(_ROLES))
    backend.add_special_tokens(list(extra))
    # The processors of transformers 4 accept Qwen's tokenizer class only.
    wrapper = transformers.PreTrainedTokenizerFast if TRANSFORMERS_5 else transformers.Qwen2TokenizerFast
    return wrapper(
        tokenizer_object=backend,
        pad_token="<|endoftext|>",
        eos_token="<|im_end|>",
        unk_token=None,
        padding_side=padding_side,
        chat_template=template,
        model_input_names=["input_ids", "attention_mask"],
        **({"extra_special_tokens": dict(_OMNI_NAMES)} if extra == _AUDIO_TOKENS else {}),
    )
