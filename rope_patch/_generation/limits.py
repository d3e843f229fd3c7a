"""Notices for calls of `generate` that go wrong in transformers, and that the plugin does not fix."""

import inspect
from typing import Any

from torch import Tensor

from rope_patch._models import backbones, releases
from rope_patch._reporting import notices
from rope_patch._rotary import sample_lengths
from rope_patch._rotary.settings import read_scaling


def warn_of_switching_frequencies(model: Any, options: Any, mask: Tensor | None) -> None:
    if mask is None or not options.use_cache or not any(map(sample_lengths.follows_length, backbones.inside(model))):
        return
    scaling, width = read_scaling(model.config), mask.shape[1]
    lengths, steps = {width, *(mask != 0).sum(1).tolist()}, max((options.max_length or 0) - width - 1, 0)
    is_padded = len(lengths) > 1
    switches = any(scaling.regime(length) != scaling.regime(length + steps) for length in lengths)
    if scaling.kind == "longrope" and switches and (is_padded or not _refills_cache_at_switch(model)):
        # A row's cached keys would keep the old frequencies, so the rows switch together, as in transformers.
        sample_lengths.enabled.set(False)
        if is_padded:
            sample_lengths.share_for_the_run()
        notices.say_once(
            "longrope_switch",
            f"this generation may pass {scaling.trained_length:,} tokens, where LongRoPE changes its frequencies. If "
            "it does, or another row is longer than that, the new tokens may be wrong. Stay below that length, pass "
            "use_cache=False, or give Phi-3 one unpadded prompt at a time on transformers 5.27.",
        )
    elif is_padded and scaling.regime(width + steps) and "static" in str(options.cache_implementation):
        if scaling.kind == "longrope":
            sample_lengths.share_for_the_run()
        notices.say_once(
            "static_frequencies",
            f"with a static cache and {scaling.kind} scaling, every row gets the rotary frequencies of the longest. "
            "Use the default cache.",
        )


def _refills_cache_at_switch(model: Any) -> bool:
    """Phi-3 drops its cache there, but earlier releases then still pass only the last token."""
    code = getattr(inspect.unwrap(type(model).prepare_inputs_for_generation), "__code__", None)
    return code is not None and {"original_max_position_embeddings", "next_sequence_length"} <= set(code.co_consts)


def warn_of_misplaced_images(mixin: Any, model: Any, options: Any, inputs: dict[str, Any], mask: Tensor | None) -> None:
    """For models like LLaVA. Later releases encode the images first, and the M-RoPE families have a fix."""
    pixels = inputs.get("pixel_values")
    if not isinstance(pixels, Tensor) or inputs.get("image_grid_thw") is not None or releases.chunks_keep_media(mixin):
        return
    is_repeated = max(options.num_return_sequences or 1, options.num_beams or 1) > 1
    expands_by_row = type(model)._expand_inputs_for_generation is mixin._expand_inputs_for_generation
    if is_repeated and expands_by_row and mask is not None and len(pixels) > len(mask):
        notices.say_once(
            "repeated_images",
            "with num_return_sequences or beams, this transformers version gives the wrong images to a prompt that "
            "has several images or tiles. Repeat the prompts yourself, or upgrade to transformers 5.27.",
        )
    if releases.past_length(inputs):
        notices.say_once(
            "images_after_cache",
            "this transformers version may leave out an image that comes after the tokens in a filled cache. If this "
            "prompt has one, generate without that cache, or upgrade to transformers 5.27.",
        )
