"""Guards against faults of `generate`, such as gradient checkpointing, chunked prefill, and right padding."""

from types import ModuleType
from typing import Any

from torch import Tensor

from rope_patch._batch.arguments import has_features, has_mrope_ids
from rope_patch._batch.host import is_traced
from rope_patch._generation import limits, recurrent_cache
from rope_patch._models import backbones, releases
from rope_patch._patching import Function, Ledger, argument_binder, require
from rope_patch._reporting import coverage, notices
from rope_patch._rotary import sample_lengths


def install(utils: ModuleType, ledger: Ledger) -> None:
    mixin = require(utils, "GenerationMixin")
    # This is the last method before the prefill that receives both the final generation config and the inputs.
    bind = argument_binder(require(mixin, "_prepare_cache_for_generation"), "generation_config", "model_kwargs")

    def build(prepare_cache: Function) -> Function:
        def prepare(self: Any, *args: Any, **kwargs: Any) -> Any:
            arguments = bind(args, kwargs)
            _check_prompt(mixin, self, arguments["generation_config"], arguments["model_kwargs"])
            return prepare_cache(self, *args, **kwargs)

        return prepare

    ledger.wrap(mixin, "_prepare_cache_for_generation", build)
    ledger.wrap(mixin, "generate", _without_checkpointing)
    ledger.around(mixin, "generate", sample_lengths.within_generate)


def _is_patched_decoder(model: Any) -> bool:
    # Encoder-decoder models are left alone, since their prompts may be padded on either side.
    return not model.config.is_encoder_decoder and any(map(coverage.is_wanted, backbones.inside(model)))


def _without_checkpointing(generate: Function) -> Function:
    def generate_with_cache(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (self.training and releases.checkpoints_without_gradients() and _is_patched_decoder(self)):
            return generate(self, *args, **kwargs)
        checkpointed = {
            module: flag for module in self.modules() if (flag := getattr(module, "gradient_checkpointing", False))
        }
        options = kwargs.get("generation_config") or self.generation_config
        if checkpointed and kwargs.get("use_cache", options.use_cache) is not False:
            notices.repaired(
                "generate_checkpointing",
                "in train mode with gradient checkpointing, this transformers would generate without its cache and "
                "lose the prompt. Checkpointing is off while generate() runs.",
            )
        try:
            for module in checkpointed:
                module.gradient_checkpointing = False
            return generate(self, *args, **kwargs)
        finally:
            for module, flag in checkpointed.items():
                module.gradient_checkpointing = flag

    return generate_with_cache


def _check_prompt(mixin: type, model: Any, options: Any, inputs: dict[str, Any]) -> None:
    mask = inputs.get("attention_mask")
    if not isinstance(mask, Tensor) or mask.ndim != 2 or not mask.numel() or is_traced(mask):
        mask = None
    if mask is not None and not mask[:, -1].all() and _is_patched_decoder(model):
        notices.say_once(
            "right_padded_generate",
            "generate() was given a prompt that ends in padding. That row continues from a pad token, so its new "
            'tokens are wrong. Set tokenizer.padding_side = "left".',
        )
    if _is_patched_decoder(model):
        limits.warn_of_switching_frequencies(model, options, mask)
        limits.warn_of_misplaced_images(mixin, model, options, inputs, mask)
    if getattr(options, "prefill_chunk_size", None) is None or not _is_patched_decoder(model):
        return
    if cause := _what_chunking_loses(mixin, model, inputs, mask):
        options.prefill_chunk_size = None  # This is generate's own copy of the config.
        notices.say_once(
            "prefill_chunks",
            f"this transformers does not reliably cut a prompt with {cause} into chunks. prefill_chunk_size is "
            "ignored for such prompts, and they run whole, which takes more memory.",
        )
    elif _has_other_recurrent_layers(model):
        notices.say_once(
            "recurrent_chunks",
            f"{type(model).__name__} has recurrent layers, and some of those lose their state between the chunks of a "
            "prefill. rope_patch does not check these. Leave out prefill_chunk_size to be sure of the tokens.",
        )


def _linear_attention(model: Any) -> list[Any]:
    return [module for name, module in model.named_modules() if name.endswith(".linear_attn")]


def _has_other_recurrent_layers(model: Any) -> bool:
    return recurrent_cache.has_recurrent_layers(model) and not _linear_attention(model)


def _what_chunking_loses(mixin: type, model: Any, inputs: dict[str, Any], mask: Tensor | None) -> str | None:
    if inputs.get("inputs_embeds") is not None:
        return "inputs_embeds"
    if any(map(releases.restarts_linear_attention, _linear_attention(model))):
        return "linear attention"
    if releases.chunks_keep_media(mixin):
        return None
    if has_features(inputs) or has_mrope_ids(inputs):
        return "images, videos or M-RoPE positions"
    if releases.past_length(inputs):
        return "a cache that is filled already"
    if releases.chunks_keep_positions(mixin):
        return None
    if inputs.get("position_ids") is not None or (mask is not None and not mask.all()):
        return "padding or position_ids"
    return None
