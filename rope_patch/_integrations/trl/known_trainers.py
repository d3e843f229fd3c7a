"""The allowlist for GRPO and RLOO: when the gradient of a step does not depend on which rows share a micro-batch."""

import functools
import inspect
import re
from collections.abc import Callable
from itertools import repeat
from typing import Any

from rope_patch._models.code_origin import inspect_class, overridden_method, unknown_method
from rope_patch._patching.ledger import is_ours, layers

# Everything that runs between TRL's buffer of micro-batches and the optimiser.
_LOSS = ("compute_loss", "_compute_loss")
_METHODS = ("get_batch_samples", "training_step", "_prepare_inputs", *_LOSS)
# The attributes that regrouping itself reads.
REQUIRED = ("_buffered_inputs", "_metrics")

# Each of these is a sum over rows, divided by a number that is the same for every micro-batch.
_SUMS_OVER_ROWS = ("grpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo")
# Settings that are safe only with some values. With others, the loss is normalised within each micro-batch.
SAFE_VALUES: dict[str, Callable[[Any], bool]] = {
    "loss_type": _SUMS_OVER_ROWS.__contains__,
    "top_entropy_quantile": lambda quantile: quantile >= 1,
    **dict.fromkeys(
        ("_entropy_bonus_enabled", "aux_loss_enabled", "use_liger_loss", "use_liger_kernel"), lambda flag: not flag
    ),
}
# The other attributes that the tested releases' losses read. None of them makes a row's gradient depend on other rows.
_SAFE = """
    _entropy_window_stats _forward_redirection _last_world_entropy _metrics accelerator args
    average_tokens_across_devices beta compute_loss_func current_gradient_accumulation_steps delta entropy_coef
    entropy_coef_delta entropy_coef_max entropy_coef_min entropy_target epsilon_high epsilon_low hf_deepspeed_config
    importance_sampling_level is_deepspeed_enabled label_smoother liger_grpo_loss max_completion_length model
    model_accepts_loss_kwargs model_kwarg_keys n_gpu off_policy_mask_threshold past_index router_aux_loss_coef
    sapo_temperature_neg sapo_temperature_pos state steps_per_generation temperature use_adaptive_entropy
    use_bias_correction_kl use_vllm vespo_k_neg vespo_k_pos vespo_lambda_neg vespo_lambda_pos
    vllm_importance_sampling_clip_max vllm_importance_sampling_clip_min vllm_importance_sampling_correction
    vllm_importance_sampling_mode
    _autocast_dtype _autocast_enabled _autocast_force_float32 control num_generations num_iterations processing_class
    unsloth_grpo_mini_batch unsloth_logit_chunk_multiplier unsloth_num_chunks _unsloth_grpo_tool_mask_zoo_checked
    _unsloth_grpo_vision_zoo_checked _unsloth_grpo_zoo_checked _unsloth_truncated_support_refused
    _unsloth_vllm_sync_skip
""".split()  # noqa: SIM905


def has_a_fused_head(trainer_class: Any) -> bool:
    """TRL's fused head computes only the logits of scored tokens, in chunks, and gives zeros for all other tokens."""
    return _mentions_the_fused_head(inspect.unwrap(trainer_class._get_per_token_logps_and_entropies))


@functools.lru_cache(16)
def _mentions_the_fused_head(method: Callable[..., Any]) -> bool:
    return "fused_lm_head" in repr(method.__code__.co_consts)


def why_rows_must_stay(trainer: Any) -> str | None:
    reachable, names = inspect_class(type(trainer), _LOSS)
    methods = [name for name in {*_METHODS, *names} if callable(getattr(type(trainer), name, None))]
    hooked = next(cls for cls in type(trainer).__mro__ if any(map(is_ours, layers(vars(cls).get("_prepare_inputs")))))
    code = overridden_method(trainer, hooked, methods) or unknown_method(trainer, methods) or reachable
    for owner, method in (
        (trainer.accelerator, "backward"),
        *zip(trainer.callback_handler.callbacks, repeat("on_substep_end")),
    ):
        code = code or unknown_method(owner, [method])
    if code:
        return f"the trainer runs {code}, which may depend on which rows share a micro-batch."
    weights = (weight for group in getattr(trainer.optimizer, "param_groups", ()) for weight in group["params"])
    has_hooks = any(weight._backward_hooks or weight._post_accumulate_grad_hooks for weight in weights)
    # Optimisers that step inside the backward pass may not list their weights.
    if has_hooks or re.search("lomo|layerwise", str(trainer.args.optim), re.IGNORECASE):
        return "a gradient hook or the optimiser acts on each micro-batch's gradient."
    for name in sorted(names.intersection(SAFE_VALUES).union(REQUIRED)):
        if not hasattr(trainer, name):
            return f"this trainer has no attribute {name}, so it is not known to be safe."
        if name in SAFE_VALUES and not SAFE_VALUES[name](value := getattr(trainer, name)):
            setting = "an entropy bonus" if name == "_entropy_bonus_enabled" else f"{name}={value!r}"
            return f"with {setting}, the gradient may depend on which rows share a micro-batch."
    if unknown := sorted(names & (vars(trainer).keys() | vars(trainer.args).keys()) - {*_SAFE, *SAFE_VALUES}):
        return f"this release's loss reads {', '.join(unknown)}, which rope_patch does not know. Upgrade rope_patch."
    return None
