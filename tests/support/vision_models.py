"""Tiny vision models without M-RoPE, with their real processors. One byte of text is one token."""

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image

TRANSFORMERS_5 = not transformers.__version__.startswith("4.")
PAD, EOS, IMAGE, VOCABULARY = 256, 258, 259, 320
TEXT = {
    "vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2,
    "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "initializer_range": 0.15,
    "pad_token_id": PAD, "eos_token_id": EOS, "bos_token_id": None,
}  # fmt: skip
TOWER = {
    "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16,
    "patch_size": 4, "initializer_range": 0.15,
}  # fmt: skip
# The window is shorter than a sample, and longer than an image.
_SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 12}
_SQUARE = {"height": 16, "width": 16}
_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role[0] }}:{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}{% if part.type == 'text' %}{{ part.text }}{% else %}PLACEHOLDER"
    "{% endif %}{% endfor %}{% endif %}</s>{% endfor %}{% if add_generation_prompt %}<s>a:{% endif %}"
)


def noise(seed, height=16, width=16):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def tokenizer(placeholder, *unnamed, **named):
    """The named tokens get the ids from `IMAGE` on, and the unnamed ones follow them."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    vocabulary = {symbol: index for index, symbol in enumerate(sorted(byte_level.alphabet()))}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = byte_level(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<pad>", "<s>", "</s>", *named.values(), *unnamed])
    wrapper = transformers.PreTrainedTokenizerFast if TRANSFORMERS_5 else transformers.Qwen2TokenizerFast
    return wrapper(
        tokenizer_object=backend, pad_token="<pad>", eos_token="</s>", unk_token=None, extra_special_tokens=named,
        chat_template=_TEMPLATE.replace("PLACEHOLDER", placeholder), model_input_names=["input_ids", "attention_mask"],
    )  # fmt: skip


def _llava_parts(**settings):
    tower, text = {**TOWER, "model_type": "clip_vision_model"}, {**TEXT, "model_type": "llama"}
    return {"vision_config": tower, "text_config": text, "image_token_index": IMAGE, **settings}


def _llava():
    text = tokenizer("<image>", image_token="<image>")
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=_SQUARE)
    processor = transformers.LlavaProcessor(images, text, 4, "default", num_additional_image_tokens=1)
    return transformers.LlavaConfig(**_llava_parts()), processor


def _llava_next():
    text, grids = tokenizer("<image>", image_token="<image>"), {"image_grid_pinpoints": [[16, 16], [16, 32]]}
    images = transformers.LlavaNextImageProcessor(size={"shortest_edge": 16}, crop_size=_SQUARE, **grids)
    processor = transformers.LlavaNextProcessor(images, text, 4, "default", num_additional_image_tokens=1)
    return transformers.LlavaNextConfig(**_llava_parts(**grids)), processor


def _llava_onevision():
    text = tokenizer("<image>", image_token="<image>", video_token="<video>")
    grids = {"image_grid_pinpoints": [[16, 16], [16, 32]]}
    processor = transformers.LlavaOnevisionProcessor(
        image_processor=transformers.LlavaOnevisionImageProcessor(size=_SQUARE, **grids), tokenizer=text,
        video_processor=transformers.LlavaOnevisionVideoProcessor(size=_SQUARE), num_image_tokens=16,
        vision_feature_select_strategy="full",
    )  # fmt: skip
    tower = {**TOWER, "model_type": "siglip_vision_model", "vision_use_head": False}
    parts = _llava_parts(vision_config=tower, video_token_index=IMAGE + 1, **grids)
    return transformers.LlavaOnevisionConfig(**parts), processor


def _gemma3():
    text = tokenizer("<boi>", image_token="<img>", boi_token="<boi>", eoi_token="<eoi>")
    processor = transformers.Gemma3Processor(transformers.Gemma3ImageProcessor(size=_SQUARE), text, image_seq_length=4)
    return transformers.Gemma3Config(
        vision_config=TOWER, text_config={**TEXT, **_SLIDING, "query_pre_attn_scalar": 16}, mm_tokens_per_image=4,
        image_token_index=IMAGE, boi_token_index=IMAGE + 1, eoi_token_index=IMAGE + 2,
    ), processor  # fmt: skip


def _gemma4():
    names = ("image", "boi", "eoi", "audio", "boa", "eoa")
    text = tokenizer("<image>", "<|video|>", **{f"{name}_token": f"<{name}>" for name in names})
    geometry = {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70}
    processor = transformers.Gemma4Processor(
        feature_extractor=transformers.Gemma4AudioFeatureExtractor(), tokenizer=text,
        image_processor=transformers.Gemma4ImageProcessor(**geometry),
        video_processor=transformers.Gemma4VideoProcessor(**geometry),
    )  # fmt: skip
    # The last two layers reuse the keys and values of the first two.
    decoder = {
        **TEXT, **_SLIDING, "layer_types": _SLIDING["layer_types"] * 2, "num_hidden_layers": 4,
        "num_kv_shared_layers": 2, "global_head_dim": 16, "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 8, "use_bidirectional_attention": "vision", "initializer_range": 0.05,
    }  # fmt: skip
    tower = {**TOWER, "num_key_value_heads": 2, "head_dim": 8, "pooling_kernel_size": 2, "position_embedding_size": 64}
    return transformers.Gemma4Config(
        text_config=decoder, vision_config=tower, audio_config=None, image_token_id=IMAGE, boi_token_id=IMAGE + 1,
        eoi_token_id=IMAGE + 2, audio_token_id=IMAGE + 3, video_token_id=IMAGE + 6,
    ), processor  # fmt: skip


def _paligemma():
    text, images = tokenizer("<image>", image_token="<image>"), transformers.SiglipImageProcessor(size=_SQUARE)
    text.bos_token, text.chat_template, images.image_seq_length = "<s>", text.chat_template.replace("<s>", ""), 16
    processor = transformers.PaliGemmaProcessor(images, text)
    return transformers.PaliGemmaConfig(
        vision_config={**TOWER, "model_type": "siglip_vision_model", "vision_use_head": False},
        text_config={**TEXT, "model_type": "gemma", "vocab_size": len(text)}, image_token_index=IMAGE,
        projection_dim=32, hidden_size=32,
    ), processor  # fmt: skip


def _internvl():
    marks = {"start_image_token": "<img>", "end_image_token": "</img>", "video_token": "<video>"}
    text = tokenizer("<context>", context_image_token="<context>", **marks)
    images = getattr(transformers, "GotOcr2ImageProcessor" + ("" if TRANSFORMERS_5 else "Fast"))
    videos = transformers.InternVLVideoProcessor(size=_SQUARE)
    return transformers.InternVLConfig(
        vision_config={**TOWER, "image_size": [16, 16], "patch_size": [4, 4]}, image_token_id=IMAGE,
        text_config={**TEXT, "model_type": "qwen2"}, image_seq_length=4,
    ), transformers.InternVLProcessor(images(size=_SQUARE, max_patches=4), text, videos, 4)  # fmt: skip


def _idefics3():
    text = tokenizer("<image>", "<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>")
    images = transformers.Idefics3ImageProcessor(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    return transformers.Idefics3Config(
        vision_config=TOWER, text_config={**TEXT, "model_type": "llama"}, image_token_id=IMAGE, pad_token_id=PAD
    ), transformers.Idefics3Processor(images, text, 4)


def _mistral3():
    text = tokenizer("[IMG]", "[IMG_BREAK]", "[IMG_END]", image_token="[IMG]")
    images = transformers.PixtralImageProcessor(size={"longest_edge": 32}, patch_size={"height": 4, "width": 4})
    return transformers.Mistral3Config(
        vision_config={**TOWER, "model_type": "pixtral", "image_size": 32}, image_token_index=IMAGE,
        text_config={**TEXT, "model_type": "mistral"},
    ), transformers.PixtralProcessor(images, text, patch_size=4, spatial_merge_size=2)  # fmt: skip


BUILDERS = {
    builder.__name__[1:]: builder
    for builder in (
        _llava, _llava_next, _llava_onevision, _gemma3, _gemma4, _paligemma, _internvl, _idefics3, _mistral3
    )
}  # fmt: skip


def from_config(config):
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).float()
    with torch.no_grad():
        # Weights that start at 0 or 1, as Gemma 3's projector does, would hide the images.
        for weight in model.parameters():
            if weight.is_floating_point() and weight.numel() and bool((weight == weight.flatten()[0]).all()):
                weight.add_(0.2 * torch.randn_like(weight))
    return model


def build(kind, padding_side="right"):
    """The model and its processor."""
    config, processor = BUILDERS[kind]()
    processor.chat_template, processor.tokenizer.padding_side = processor.tokenizer.chat_template, padding_side
    model = from_config(config)
    model.generation_config.pad_token_id, model.generation_config.eos_token_id = PAD, EOS
    return model, processor
