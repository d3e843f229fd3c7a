"""The allowlist for GRPO and RLOO: when the gradient of a step does not depend on which rows share a micro-batch."""

from collections.abc import Callable
from typing import Any

from rope_patch._models.code_origin import inspect_class, unknown_method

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
    unsloth_grpo_mini_batch unsloth_logit_chunk_multiplier unsloth_num_chunks
""".split()  # noqa: SIM905


def why_rows_must_stay(trainer: Any) -> str | None:
    code = unknown_method(trainer, _METHODS) or unknown_method(trainer.accelerator, ["backward"])
    for callback in trainer.callback_handler.callbacks:
        code = code or unknown_method(callback, ["on_substep_end"])
    reachable, names = inspect_class(type(trainer), _LOSS)
    if code := code or reachable or unknown_method(trainer, names & vars(trainer).keys() & set(dir(type(trainer)))):
        return f"the trainer runs {code}, which may depend on which rows share a micro-batch."
    if any(weight._backward_hooks or weight._post_accumulate_grad_hooks for weight in trainer.model.parameters()):
        return "a weight has a gradient hook, which may depend on which rows share a micro-batch."
    for name in sorted(names.intersection(SAFE_VALUES).union(REQUIRED)):
        if not hasattr(trainer, name):
            return f"this trainer has no attribute {name}, so it is not known to be safe."
        if name in SAFE_VALUES and not SAFE_VALUES[name](value := getattr(trainer, name)):
            return f"with {name}={value!r}, the gradient may depend on which rows share a micro-batch."
    if unknown := sorted(names & (vars(trainer).keys() | vars(trainer.args).keys()) - {*_SAFE, *SAFE_VALUES}):
        return f"this release's loss reads {', '.join(unknown)}, which rope_patch does not know. Upgrade rope_patch."
    return None
