"""Checks that a vision model's code behaves as its family's `MediaSpec` says, since class names do not prove it."""

import ast
import inspect
from types import ModuleType
from typing import Any

import torch

from rope_patch._batch.media import IMAGE, VIDEO
from rope_patch._models import Family, code_origin, source
from rope_patch._models.rope_index_rules import COMPUTE_POSITIONS, POSITION_METHODS, RopeIndexRules
from rope_patch._patching import Unsupported
from rope_patch._patching.ledger import layers
from rope_patch._patching.patch import home

# Two video grids: in one the width determines the next position, and in the other the duration does.
_VIDEOS = ((2, 4, 6), (5, 2, 2))
_OPTIONS_OF_PLAIN_ATTENTION = frozenset({
    "attention_mask", "scaling", "dropout", "is_causal",
    "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k",
})  # fmt: skip


def check(family: Family, module: ModuleType, model_class: Any, rules: RopeIndexRules) -> None:
    """Raise `Unsupported`, with the reason, unless `multimodal_positions` preserves this model's results."""
    if family.source == "user":
        _check_config(model_class.config_class(), rules)
    if rules.spec.audio and not rules.computes_positions_apart:
        raise Unsupported("this release's thinker discards the position ids that generate computes")
    _check_placeholders(rules)
    if not all(rules.is_correct_for(VIDEO, grid, seconds, 2) for grid in _VIDEOS for seconds in (0.75, 2.0)):
        raise Unsupported("its get_rope_index computes video positions in an unknown way")
    _require_attributes(model_class, "visual", "rope_deltas")
    if family.source == "user" and rules.computes_positions_apart:
        _check_forward(source.Forward(module, model_class.__name__), rules)
    # A text model from another module is checked with that module's family.
    if family.attention is not None:
        forward = source.Forward(module, family.class_name(family.text_model), "position_ids")
        comparisons = (ast.unparse(node) for node in forward.nodes if isinstance(node, ast.Compare))
        if not any(text.startswith("position_ids") and text.endswith("== 4") for text in comparisons):
            raise Unsupported(f"{forward.label} does not take a row of text positions beside time, height and width")
    methods = (getattr(model_class, name) for name in POSITION_METHODS if hasattr(model_class, name))
    code_origin.vouched_for.update(
        layer for method in methods for layer in layers(method) if home(layer) == module.__name__
    )


def check_tower(forward: source.Forward) -> None:
    """Raise `Unsupported` if the vision tower's attention uses an option that the varlen kernel lacks."""
    _require_attributes(forward.owner, "config", "num_heads", "head_dim")
    if unknown := forward.keywords_to("attention_interface") - _OPTIONS_OF_PLAIN_ATTENTION:
        raise Unsupported(f"{forward.label} gives its attention {', '.join(sorted(unknown))}, which the kernel lacks")


def _check_config(config: Any, rules: RopeIndexRules) -> None:
    spec = rules.spec
    # An Omni thinker's vision markers have no default, and come with its checkpoint.
    keys = spec.token_keys[:2] if spec.audio else (*spec.token_keys, *spec.video_marker_keys)
    if missing := [key for key in keys if not hasattr(config, key)]:
        raise Unsupported(f"{type(config).__name__} has no {', '.join(missing)}")
    try:
        for modality in spec.scheme(config).modalities:
            spec.blank(config, modality, torch.device("cpu"))
    except AttributeError as error:
        raise Unsupported(f"its config lacks an expected key: {error}") from error


def _check_forward(forward: source.Forward, rules: RopeIndexRules) -> None:
    writes = [node for node in forward.nodes if isinstance(getattr(node, "ctx", None), ast.Store)]
    is_set_once = sum(ast.unparse(node).startswith("position_ids") for node in writes) == 1
    if not (is_set_once and forward.calls_to(COMPUTE_POSITIONS) and rules.forward_uses_rope_index_unchanged()):
        raise Unsupported(f"{forward.label} does not use the positions of get_rope_index as they are")


def _check_placeholders(rules: RopeIndexRules) -> None:
    model = rules.bare_model()
    scheme, ids = rules.spec.scheme(model.config), torch.arange(10)[None]
    masks = model.get_placeholder_mask(ids, torch.zeros(1, 10, 1))
    if not isinstance(masks, tuple) or len(masks) != len(scheme.modalities):
        raise Unsupported("its get_placeholder_mask handles a different set of modalities")
    for modality, mask in zip((IMAGE, VIDEO), masks, strict=False):
        if ids[mask[..., 0]].tolist() != [scheme.token(IMAGE if scheme.video_markers else modality)]:
            raise Unsupported(f"its {modality.name}s use a different placeholder token")


def _require_attributes(owner: Any, *attributes: str) -> None:
    constructors = (vars(base)["__init__"] for base in owner.__mro__[:-1] if "__init__" in vars(base))
    if missing := set(attributes).difference(*(inspect.unwrap(init).__code__.co_names for init in constructors)):
        raise Unsupported(f"{owner.__name__} has no {', '.join(sorted(missing))}")
