"""Models of real shapes with random weights, on the GPU."""

from typing import Any

import peft
import torch
import transformers

_GROUPED = {"num_key_value_heads": 8, "head_dim": 128, "use_cache": False}


def smollm2() -> Any:
    return transformers.LlamaConfig(
        hidden_size=576, intermediate_size=1536, num_hidden_layers=30, num_attention_heads=9, num_key_value_heads=3,
        vocab_size=49152, tie_word_embeddings=True, rope_parameters={"rope_type": "default", "rope_theta": 1e5},
    )  # fmt: skip


def qwen3_small(layers: int = 28) -> Any:
    """Qwen3-0.6B."""
    return transformers.Qwen3Config(
        hidden_size=1024, intermediate_size=3072, num_attention_heads=16, num_hidden_layers=layers, **_GROUPED
    )


def qwen3_medium() -> Any:
    """Qwen3-1.7B."""
    return transformers.Qwen3Config(
        hidden_size=2048, intermediate_size=6144, num_attention_heads=16, num_hidden_layers=28,
        num_key_value_heads=8, head_dim=128, tie_word_embeddings=True,
    )  # fmt: skip


def qwen3_large(layers: int) -> Any:
    """Qwen3-8B."""
    return transformers.Qwen3Config(
        hidden_size=4096, intermediate_size=12288, num_attention_heads=32, num_hidden_layers=layers, **_GROUPED
    )


def qwen3_5(layers: int) -> Any:
    """Qwen3.5-0.8B's text model, in which three layers of four have linear attention."""
    return transformers.Qwen3_5TextConfig(
        hidden_size=1024, intermediate_size=3584, num_attention_heads=8, num_key_value_heads=2,
        linear_num_value_heads=16, num_hidden_layers=layers, use_cache=False,
    )  # fmt: skip


def qwen2_5_vl() -> Any:
    """Qwen2.5-VL-3B."""
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
    text = {"hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36, "num_key_value_heads": 2}
    return transformers.Qwen2_5_VLConfig(
        text_config={**text, "num_attention_heads": 16, "vocab_size": 151936, "rope_parameters": rope},
        vision_config={"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 2048},
    )


def qwen3_vl(layers: int = 28, depth: int = 24, **changes: Any) -> Any:
    """Qwen3-VL-2B."""
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
    text = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": layers, "num_key_value_heads": 8}
    vision = {"depth": depth, "hidden_size": 1024, "intermediate_size": 4096, "out_hidden_size": 2048}
    return transformers.Qwen3VLConfig(
        text_config={**text, "num_attention_heads": 16, "rope_parameters": rope, **changes},
        vision_config={**vision, "deepstack_visual_indexes": [depth * quarter // 4 - 1 for quarter in (1, 2, 3)]},
    )


def qwen3_vl_large() -> Any:
    """Qwen3-VL-8B."""
    config = qwen3_vl(36, 27)
    config.text_config.update({"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32})
    config.vision_config.update({"hidden_size": 1152, "intermediate_size": 4304, "out_hidden_size": 4096})
    return config


def gemma3() -> Any:
    """Gemma-3-4B."""
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024}
    vision = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
    return transformers.Gemma3Config(
        text_config={**text, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256},
        vision_config={**vision, "image_size": 896, "patch_size": 14, "vision_use_head": False},
    )


def llama_large(layers: int) -> Any:
    """Llama-3.1-8B."""
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "vocab_size": 128256}
    return transformers.LlamaConfig(num_hidden_layers=layers, **sizes, **_GROUPED)


def build(config: Any, dtype: torch.dtype = torch.bfloat16, **options: Any) -> Any:
    vision = hasattr(config, "vision_config")
    loader = transformers.AutoModelForImageTextToText if vision else transformers.AutoModelForCausalLM
    with torch.device("cuda"):
        return loader.from_config(config, dtype=dtype, **options)


def with_lora(model: Any, fp32_adapters: bool = False, **options: Any) -> Any:
    config = peft.LoraConfig(r=16, target_modules="all-linear", **options)
    with torch.device("cuda"):
        return peft.get_peft_model(model, config, autocast_adapter_dtype=fp32_adapters).train()
