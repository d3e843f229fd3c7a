"""Every kind of repair. Its key is both the topic of its notice and its name in `status().repairs`."""

from typing import NamedTuple


class Repair(NamedTuple):
    # The names for skip= that turn it off.
    patches: tuple[str, ...]
    # The folders under patches/ that describe the bug, separated by spaces.
    pages: str = ""
    # The repair changes the data or the model itself, so a forward pass with the patches suspended hides the bug.
    outside_forward: bool = False
    # On such a batch the unpatched code reads out of bounds, which is an unrecoverable CUDA error.
    fatal: bool = False


_POSITIONS, _PACKING, _TABLE = ("multimodal_positions",), ("packing",), ("unsloth_rotary_table",)
_ADAPTERS = ("vision_adapters",)

REPAIRS = {
    "token_types": Repair(_POSITIONS, "drifted-token-types missing-token-types"),
    "flat_positions": Repair(_POSITIONS, "images-with-2d-position-ids embeddings-with-images"),
    "stray_placeholders": Repair(_POSITIONS, "placeholder-in-completion"),
    "image_time": Repair(_POSITIONS, "video-time-positions"),
    "video_time": Repair(_POSITIONS, "video-time-positions"),
    "stale_deltas": Repair(_POSITIONS, "stale-rope-deltas"),
    "no_images": Repair(_POSITIONS, "rows-without-images"),
    "idle_tower": Repair(_POSITIONS, "rank-without-images", outside_forward=True),
    "text_only_rows": Repair(("trl_vision", "vision_processor"), "rows-without-images", outside_forward=True),
    "images_per_row": Repair(("trl_vision",), "unsloth-vision-grpo", outside_forward=True),
    "packed samples": Repair(_PACKING, "packed-samples-see-each-other"),
    "unpacked samples": Repair(_PACKING, "packed-samples-see-each-other"),
    "false boundary": Repair(_PACKING, "positions-mistaken-for-packing"),
    "flash attention": Repair(_PACKING, "qwen3-5-flash-attention-nan", fatal=True),
    "packed linear attention": Repair(("linear_attention_packing",), "packed-linear-attention-leaks"),
    "padded linear attention": Repair(("linear_attention_padding",), "single-row-padding-in-linear-attention"),
    "holes in linear attention": Repair(("linear_attention_packing",), "padding-between-tokens"),
    "config_keys": Repair(("config_keys",), "mixed-rope-config-keys", outside_forward=True),
    "dynamic_ntk": Repair(("dynamic_ntk",), "dynamic-ntk-history", outside_forward=True),
    "sample_frequencies": Repair(("dynamic_ntk",), "frequencies-of-the-longest-row"),
    "left_padding": Repair(("left_padding",), "left-padding-as-positions"),
    "fp32_frequencies": Repair(("fp32_frequencies",), "rounded-inv-freq", outside_forward=True),
    "ulysses_mask": Repair(("sequence_parallel",)),
    "ulysses_frequencies": Repair(("sequence_parallel",)),
    "unsloth_table": Repair(_TABLE, "unsloth-short-rotary-table unsloth-positions-past-table", outside_forward=True),
    "unsloth_scaling": Repair(_TABLE, "unsloth-dropped-scaling unsloth-dynamic-ntk", outside_forward=True),
    "unsloth_scaling_argument": Repair(_TABLE, "unsloth-dropped-scaling", outside_forward=True),
    "unsloth_native_scaling": Repair(_TABLE, "unsloth-linear-replaces-yarn", outside_forward=True),
    "unsloth_positions": Repair(("unsloth_positions",), "unsloth-ignored-position-ids"),
    "unsloth_packing": Repair(("unsloth_rows",), "unsloth-padding-and-packing"),
    "unsloth_padding": Repair(("unsloth_rows",), "unsloth-padding-and-packing"),
    "unset_frequencies": Repair(("config_frequencies",), "unset-inv-freq", outside_forward=True),
    "generate_checkpointing": Repair(("generation_guards",), "generate-while-checkpointing", outside_forward=True),
    "unseen_media": Repair(("trl_vision",), "trained-without-pixels", outside_forward=True),
    "videos": Repair(("trl_vision",), "trained-without-pixels", outside_forward=True),
    "reference_scaling": Repair(("trainer_scaling",), "reference-without-scaling", outside_forward=True),
    "vllm_scaling": Repair(("trainer_scaling",), "reference-without-scaling", outside_forward=True),
    "written_placeholders": Repair(_ADAPTERS, "placeholder-in-completion"),
    "bidirectional_images": Repair(_ADAPTERS, "bidirectional-spans"),
    "answer_in_prefix": Repair(_ADAPTERS, "bidirectional-spans"),
    "padded_prompts": Repair(("trl_vision",), outside_forward=True),
    "separate_completions": Repair(("trl_vision",), outside_forward=True),
    "empty_pixels": Repair(_ADAPTERS, "rows-without-images"),
    "images_and_videos": Repair(_POSITIONS),
    "repeated_media": Repair(_POSITIONS),
    "audio_in_video": Repair(_POSITIONS),
    "unsloth_causal_attention": Repair(("unsloth_causal_attention",), "unsloth-non-causal-attention"),
}
