"""Asks for shared prefixes and dropped padding around the trainers' scoring passes, where their losses allow it.

Sharing leaves every output as it was. Dropping the padding leaves zeros there, which no loss or metric may read.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType
from typing import Any

import torch

from rope_patch._batch.arguments import IGNORED_LABEL, Arguments
from rope_patch._forward import context, support
from rope_patch._forward.context import BOTH_SAVINGS, DROPPED_PADDING
from rope_patch._integrations.transformers.trainer import announcing
from rope_patch._integrations.trl.known_trainers import has_a_fused_head
from rope_patch._models import backbones
from rope_patch._models.code_origin import overridden_method, unknown_method
from rope_patch._patching import Ledger, NotNeeded, Patch, origin, require
from rope_patch._reporting import optimisations

# Given a trainer and its batch, returns the `ForwardContext` fields that say which outputs the loss reads, or the
# reason why the padding must stay.
OutputsRead = Callable[[Any, Any], dict[str, Any] | str]


def _masked_tokens(trainer: Any, inputs: Any) -> dict[str, Any]:
    """The loss applies the attention mask itself."""
    return {}


def _labelled_tokens(trainer: Any, inputs: Any) -> dict[str, Any] | str:
    if inputs.get("labels") is None:
        return "the batch has no labels, so it is not known which outputs the loss reads."
    if getattr(trainer, "compute_loss_func", None) is not None:
        return "the trainer's compute_loss_func may read the logits of the padding."
    return context.labels_in(inputs)


def _pooled_tokens(trainer: Any, inputs: Any) -> dict[str, Any] | str:
    """A classifier reads each row's last token whose id is not the config's padding id, whatever the mask says."""
    model, ids = _base_model(trainer), inputs.get("input_ids")
    if ids is None or not _is_generic_classifier(model):
        return f"it is not known which token {type(model).__name__} pools."
    padding_id = model.config.get_text_config().pad_token_id
    columns = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
    pooled = (columns if padding_id is None else columns * (ids != padding_id)).argmax(1, keepdim=True)
    return {"labels": torch.full_like(ids, IGNORED_LABEL).scatter(1, pooled, 0), "label_shift": 0}


def _distilled_tokens(trainer: Any, inputs: Any) -> dict[str, Any] | str:
    """The labels are checked here and not passed on, since a teacher may get rows of its own, padded on the right."""
    if getattr(trainer, "use_liger_gkd_loss", False) or getattr(trainer, "use_liger_loss", False):
        return "some releases of Liger's distillation loss count the padding. Set use_liger_kernel=False."
    if getattr(trainer, "xtoken_loss_fn", None) is not None:
        return "the X-Token loss picks its vocabulary from all of the teacher's logits, the padding's too."
    # The allowlist sees a transformers model when it is called, but not what wraps it.
    teacher = getattr(trainer, "teacher_model", None)
    is_wrapped = isinstance(teacher, torch.nn.Module) and not backbones.is_model(teacher)
    if is_wrapped and (reason := support.unknown_code(teacher, towers=False)):
        return f"in the teacher, {reason}"
    if ((inputs["labels"][:, 1:] != IGNORED_LABEL) & (inputs["attention_mask"][:, :-1] == 0)).any():
        return "the padding, or the first token after it, has a label. Give those the label -100."
    return {}


def _logged_padding(metrics: str) -> OutputsRead:
    return lambda trainer, _: f"this release's {type(trainer).__name__} includes the padding in {metrics}."


@dataclass(frozen=True)
class Scoring:
    """How one trainer scores its rows. Methods that a release of TRL lacks are passed over."""

    trainer: str
    # Where old and new releases keep the trainer.
    modules: tuple[str, ...]
    # The methods that call a model, and which of its outputs are then read.
    methods: Mapping[str, OutputsRead]
    # The methods that are given per-token outputs. The padding stays if any of them is not TRL's own.
    consumers: tuple[str, ...] = ()
    savings: frozenset[str] = BOTH_SAVINGS
    # The class itself, once it has been imported.
    base: type = object


def _stable(name: str) -> tuple[str, ...]:
    return (f"trl.trainer.{name}_trainer",)


def _experimental(name: str) -> tuple[str, ...]:
    return (f"trl.experimental.{name}.{name}_trainer",)


def _either(name: str) -> tuple[str, ...]:
    return _stable(name) + _experimental(name)


_GROUPS = dict.fromkeys(("_get_per_token_logps_and_entropies", "_get_last_hidden_state"), _masked_tokens)
_GROUP_LOSSES = ("compute_loss", "_compute_loss", "compute_liger_loss", "_generate_and_score_completions", *_GROUPS)
_REFERENCE_PASSES = ("compute_ref_log_probs", "compute_reference_log_probs", "_compute_kl_logps")
_PAIRS = dict.fromkeys(("_compute_loss", "concatenated_forward", *_REFERENCE_PASSES), _masked_tokens)
# A pairwise loss returns one number, so a subclass that calls it through `super` sees nothing of the padding.
_PAIR_LOSSES = ("compute_liger_loss", "get_batch_logps")
_LOGGED_LOGITS = _logged_padding("the logged logits/chosen and logits/rejected")
_LOGGED_KL = _logged_padding("the logged objective/kl and objective/entropy")
_LABELS, _TEACHER = {"compute_loss": _labelled_tokens}, {"compute_loss": _distilled_tokens}
_DIVERGENCES = (
    "generalized_jsd_loss", "uld_loss_fn", "_get_teacher_logits", "_reduce_divergence_loss",
    "_get_reverse_kl_top_1_tokens", "_compute_sparse_top_1_divergence_loss", "_compute_server_forward_kl_loss",
    "_compute_local_sparse_top_1_divergence_loss", "_compute_server_sparse_top_1_divergence_loss",
)  # fmt: skip

_GRPO = Scoring("GRPOTrainer", _stable("grpo"), _GROUPS, _GROUP_LOSSES)
TRAINERS = (
    Scoring("Trainer", ("transformers.trainer",), _LABELS, ("label_smoother",), frozenset({DROPPED_PADDING})),
    Scoring("SFTTrainer", _stable("sft"), _LABELS, ("label_smoother",)),
    _GRPO,
    Scoring("RLOOTrainer", _stable("rloo"), _GROUPS, _GROUP_LOSSES),
    Scoring("DPOTrainer", _stable("dpo"), _PAIRS, _PAIR_LOSSES),
    Scoring("KTOTrainer", _either("kto"), {**_PAIRS, "forward": _LOGGED_LOGITS}, _PAIR_LOSSES),
    Scoring("RewardTrainer", _stable("reward"), {"compute_loss": _pooled_tokens}),
    Scoring("ORPOTrainer", _either("orpo"), {"concatenated_forward": _LOGGED_LOGITS}),
    Scoring("CPOTrainer", _either("cpo"), {"concatenated_forward": _LOGGED_LOGITS}),
    Scoring("OnlineDPOTrainer", _either("online_dpo"), {"_forward": _LOGGED_KL}),
    Scoring("DistillationTrainer", _stable("distillation"), _GROUPS, ("_compute_loss",)),
    Scoring("DistillationTrainer", _experimental("distillation"), _TEACHER, _DIVERGENCES),
    Scoring("GKDTrainer", _either("gkd"), _TEACHER, _DIVERGENCES),
    Scoring("GOLDTrainer", _experimental("gold"), _TEACHER, _DIVERGENCES),
)


def patches() -> Iterator[Patch]:
    for scoring in TRAINERS:
        for module in scoring.modules:
            yield Patch("trainer_switches", module, partial(_install, scoring))


def install_for_unsloth(unsloth: ModuleType, ledger: Ledger) -> None:
    # Unsloth's copy calls the model from its loss too.
    methods = dict.fromkeys(("compute_loss", "_get_per_token_logps_and_entropies"), _masked_tokens)
    _wrap_methods(replace(_GRPO, methods=methods), unsloths_grpo_trainer(ledger), ledger)


def unsloths_grpo_trainer(ledger: Ledger) -> Any:
    trainer = getattr(module := sys.modules.get(_GRPO.modules[0]), "GRPOTrainer", None)
    if not getattr(trainer, "__name__", "").startswith("Unsloth"):
        raise NotNeeded("Unsloth has not replaced TRL's GRPOTrainer")
    # This changes nothing, but lets the engine see when a later load has generated the trainer anew.
    ledger.replace(module, "GRPOTrainer", trainer)
    return trainer


def _install(scoring: Scoring, module: ModuleType, ledger: Ledger) -> None:
    if (trainer := require(module, scoring.trainer)).__name__ != scoring.trainer:
        raise NotNeeded("Unsloth has its own copy of this trainer")
    if "compute_loss" in scoring.methods and origin(trainer.compute_loss).startswith("unsloth"):
        raise NotNeeded("Unsloth has its own loss, and its own way to drop padding")
    _wrap_methods(scoring, trainer, ledger)
    # OnlineDPOTrainer replaces this method without calling Trainer's, which prints the lines on optimisations.
    if scoring.trainer != "Trainer" and "_maybe_log_save_evaluate" in vars(trainer):
        ledger.around(trainer, "_maybe_log_save_evaluate", announcing)


def _wrap_methods(scoring: Scoring, trainer: Any, ledger: Ledger) -> None:
    if not (methods := [method for method in scoring.methods if hasattr(trainer, method)]):
        raise NotNeeded(f"this release's {scoring.trainer} scores its rows in another way, so each is computed whole")
    # Whatever a subclass does with the scores of a fused head, those of the padding are zeros already.
    if scoring.consumers is _GROUP_LOSSES and "compute_loss" not in methods and has_a_fused_head(trainer):
        scoring = replace(scoring, consumers=())
    scoring = replace(scoring, base=trainer)
    for method in methods:
        needed = ("inputs", "return_outputs") if method == "compute_loss" else ()
        ledger.around(trainer, method, partial(_requesting, scoring, scoring.methods[method]), *needed)


def _requesting(
    scoring: Scoring, outputs_read: OutputsRead, trainer: Any, arguments: Arguments
) -> AbstractContextManager[None]:
    model = _base_model(trainer)
    if not (backbones.is_model(model) and (outputs_read is _pooled_tokens or model.can_generate())):
        for name in scoring.savings:
            reason = f"{type(model).__name__} is not a language model of transformers, so its head may read any token."
            optimisations.record_off(name, reason)
        return contextlib.nullcontext()
    fields = None if arguments.get("return_outputs") else _droppable(scoring, outputs_read, trainer, arguments)
    if arguments.get("return_outputs") and model.training and context.current().trainer_model is None:
        optimisations.record_off(
            DROPPED_PADDING, "the loss is asked for the model's outputs, with return_outputs=True."
        )
    # With nothing to ask for, an outer request stays in force: old SFTTrainers ask Trainer's loss for its outputs.
    if not (savings := scoring.savings - {DROPPED_PADDING} if fields is None else scoring.savings):
        return contextlib.nullcontext()
    # The caller may have asked for shared prefixes too, with `each_token_once`.
    savings |= context.current().savings - {DROPPED_PADDING}
    given = (arguments.get("model"), arguments.get("unwrapped_model"), trainer.model)
    called = next(model for model in given if isinstance(model, torch.nn.Module))
    return context.updated(savings=savings, approved=False, trainer_model=called, **fields or {})


def _droppable(
    scoring: Scoring, outputs_read: OutputsRead, trainer: Any, arguments: Arguments
) -> dict[str, Any] | None:
    """The context's fields for dropping the padding, or None after recording why it must stay."""
    if code := unknown_method(trainer, scoring.consumers) or overridden_method(
        trainer, scoring.base, scoring.consumers
    ):
        found: dict[str, Any] | str = f"the trainer runs {code}, which may read the scores of the padding."
    else:
        found = outputs_read(trainer, arguments.get("inputs"))
    if isinstance(found, str):
        optimisations.record_off(DROPPED_PADDING, found)
        return None
    return found


def _base_model(trainer: Any) -> Any:
    return trainer.model.get_base_model() if hasattr(trainer.model, "get_base_model") else trainer.model


def _is_generic_classifier(model: Any) -> bool:
    generic = getattr(sys.modules.get("transformers.modeling_layers"), "GenericForSequenceClassification", None)
    return generic is not None and type(model).forward is generic.forward
