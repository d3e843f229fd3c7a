"""Works out the boundaries once, in the text model's forward, and chooses how attention will honour them."""

import functools
import inspect
import re
import sys
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from rope_patch._errors import RopePatchError
from rope_patch._integrations.transformers.boundaries import attention, batch, masks, upstream, varlen
from rope_patch._patching import Ledger, NotNeeded, Unsupported, origin, require
from rope_patch._patching.ledger import Function
from rope_patch._positions.tokens import tokens_of
from rope_patch._registry import Family

# Each causal mask builder, and whether it has a sliding window.
_CAUSAL_BUILDERS = {"create_causal_mask": False, "create_sliding_window_causal_mask": True}
_RECURRENT_BUILDER = "create_recurrent_attention_mask"
_RECURRENT_METHOD = "_update_linear_attn_mask"
_TABLE = "ALL_ATTENTION_FUNCTIONS"

# The varlen patches that are on, by module and patch name. They outlive a reinstall of `packing`.
_varlen_patches: dict[tuple[str, str], tuple[varlen.Varlen, Ledger]] = {}


def install(family: Family, module: ModuleType, ledger: Ledger) -> None:
    inputs = ("input_ids", "attention_mask", "position_ids", "inputs_embeds")
    forward = upstream.Forward(module, family.class_name(family.text_model), *inputs)
    forward.uses("create_causal_mask")
    forward.must_only_pass_on("attention_mask")
    forward.must_pass_kwargs_to("layer")
    builders = {name for name in forward.names if re.fullmatch(r"(create|_update|_prepare)_\w*mask\w*", name)}
    if unknown := builders.difference(_CAUSAL_BUILDERS, [_RECURRENT_BUILDER, _RECURRENT_METHOD]):
        raise Unsupported(f"{forward.label} builds a mask with {', '.join(sorted(unknown))}")
    if not hasattr(sys.modules["transformers.masking_utils"], "TransformGetItemToIndex"):
        raise Unsupported(f"transformers cannot build a mask for packed samples on torch {torch.__version__}")

    table = require(module, _TABLE)
    for name in builders.intersection(_CAUSAL_BUILDERS):
        if not {"and_mask_function", "kwargs"}.intersection(inspect.signature(require(module, name)).parameters):
            raise Unsupported(f"{name} no longer takes and_mask_function")
        ledger.wrap(module, name, functools.partial(masks.causal, sliding=_CAUSAL_BUILDERS[name]))
    if _RECURRENT_BUILDER in builders:
        ledger.wrap(module, _RECURRENT_BUILDER, masks.padding_only)
    if _RECURRENT_METHOD in builders:
        ledger.wrap(forward.owner, _RECURRENT_METHOD, masks.padding_only)
    ledger.replace(module, _TABLE, attention.routed(table))
    ledger.wrap(forward.owner, "forward", _Router(module, table, forward.parameters, ledger).wrap)


def install_varlen(name: str, family: Family, module: ModuleType, ledger: Ledger) -> None:
    forward = upstream.Forward(module, family.class_name(family.attention))
    forward.uses(_TABLE)
    forward.must_only_pass_on("attention_mask")
    kernel = varlen.Varlen()
    require_packing(module)
    _varlen_patches[module.__name__, name] = kernel, ledger
    ledger.on_undo(lambda: _varlen_patches.pop((module.__name__, name)))


def require_packing(module: ModuleType) -> None:
    if type(require(module, _TABLE)).__module__ != attention.__name__:
        raise NotNeeded("it takes its boundaries from the patch 'packing', which is not active")


class _Router:
    def __init__(self, module: ModuleType, table: Any, parameters: tuple[str, ...], ledger: Ledger) -> None:
        self.module = module
        self.table = table
        self.parameters = parameters
        self.ledger = ledger
        self.helpers = [site for site in ledger.sites if site.owner is module]

    def wrap(self, original: Function) -> Function:
        def forward(model: Any, *args: Any, **kwargs: Any) -> Any:
            arguments = {**dict(zip(self.parameters, args, strict=False)), **kwargs}
            changes = self._changes(model, arguments)
            return original(model, **{**arguments, **changes}) if changes else original(model, *args, **kwargs)

        return forward

    def _changes(self, model: Any, arguments: dict[str, Any]) -> dict[str, Any]:
        tokens = tokens_of(arguments)
        mask, cache = arguments.get("attention_mask"), batch.cache_of(arguments)
        told = arguments.get("cu_seq_lens_q") is not None
        if tokens is None or tokens.ndim < 2 or tokens.numel() == 0 or (tokens.shape[1] == 1 and not told):
            return {}
        implementation = model.config._attn_implementation or ""
        if not self._is_ours(implementation, arguments):
            return {}
        plain_mask = mask is None or (isinstance(mask, Tensor) and mask.ndim == 2)
        may_be_packed = told or arguments.get("position_ids") is not None
        if not plain_mask:
            # Attention follows the user's mask. Linear attention cannot, and still needs the boundaries.
            hybrid = "linear_attention" in (getattr(model.config, "layer_types", None) or ())
            boundaries = batch.read(arguments, tokens, None) if hybrid and may_be_packed and cache is None else None
            return {} if boundaries is None else {batch.KEYWORD: boundaries}

        traced, flash = batch.is_traced(tokens), "flash" in implementation
        # Generation brings a cache, and keeps sdpa.
        may_use_varlen = implementation == "sdpa" and cache is None
        if not may_be_packed:
            may_unpad = may_use_varlen and tokens.is_cuda and not traced and varlen.pays_for_padding(*tokens.shape[:2])
            if mask is None or not may_unpad or mask.all():
                return {}
        # With a cache, cu_seq_lens describe the cached keys as well: the caller is steering the kernel.
        if flash and cache is not None and (traced or (told and cache.get_seq_length() > 0)):
            return {}
        boundaries = batch.read(arguments, tokens, mask)
        if boundaries is None:
            return {}
        if flash and boundaries.packed:
            if boundaries.past > 0:
                raise RopePatchError(
                    f"The position ids restart within a row, and the cache already holds {int(boundaries.past)} "
                    "tokens. Flash attention cannot keep packed samples apart behind a cache or a tuned prefix. Use "
                    'attn_implementation="sdpa", or one sample to a row.'
                )
            boundaries.lay_end_to_end()
        kernel = self._varlen_kernel(model, arguments, tokens, boundaries) if may_use_varlen else None
        return {"attention_mask": masks.MaskRequest(mask, boundaries, kernel), batch.KEYWORD: boundaries}

    def _is_ours(self, implementation: str, arguments: dict[str, Any]) -> bool:
        """False where other code decides what the positions mean, or would be handed a request it cannot read."""
        cache = batch.cache_of(arguments)
        # Continuous batching packs requests itself, over a cache that has no single length.
        paged = "paged" in implementation or (cache is not None and not hasattr(cache, "get_seq_length"))
        packed_by_unsloth = arguments.get("packed_seq_lengths") is not None
        if paged or packed_by_unsloth or torch.jit.is_tracing():
            return False
        known = implementation in ("sdpa", "eager", "flex_attention") or "flash" in implementation
        if torch.compiler.is_compiling():
            return known and all(getattr(self.module, site.name) is site.ours for site in self.helpers)
        if not known or ("flash" in implementation and not attention.is_stock_flash(self.table.get(implementation))):
            self.ledger.note(f"left to other code under attn_implementation={implementation!r}")
            return False
        return all(site.in_effect() for site in self.helpers)

    def _varlen_kernel(
        self, model: Any, arguments: dict[str, Any], tokens: Tensor, boundaries: batch.Boundaries
    ) -> varlen.Varlen | None:
        patch = _varlen_patches.get((self.module.__name__, "varlen_packing" if boundaries.packed else "varlen_padding"))
        if patch is None or boundaries.count == 0 or (boundaries.traced and boundaries.segments is None):
            return None
        if not boundaries.packed and (boundaries.real is None or not varlen.pays_for_padding(*tokens.shape[:2])):
            return None
        kernel, ledger = patch
        obstacle = self._obstacle(model, arguments, tokens, boundaries.count)
        if obstacle is not None and not boundaries.traced:
            ledger.note(f"sdpa is kept {obstacle}")
        return kernel if obstacle is None else None

    def _obstacle(self, model: Any, arguments: dict[str, Any], tokens: Tensor, count: int) -> str | None:
        dtype = tokens.dtype if tokens.is_floating_point() else model.dtype
        if obstacle := varlen.hardware_obstacle(tokens.device, dtype):
            return obstacle
        if arguments.get("output_attentions") or model.config.output_attentions:
            return "with output_attentions"
        if not upstream.is_stock(self.table["sdpa"]):
            return "where another library has replaced it"
        layers = [layer.self_attn for layer in model.layers if hasattr(layer, "self_attn")]
        forwards = {type(layer).forward for layer in layers}
        foreign = any(origin(forward) != self.module.__name__ for forward in forwards)
        if foreign or any(map(_may_read_its_mask, layers)):
            return "where other code sees the attention mask"
        causal = all(getattr(owner, "is_causal", True) for owner in (model.config, *layers))
        if not causal or arguments.get("is_causal") is False:
            return "for attention that is not causal"
        return next(filter(None, (varlen.layer_obstacle(layer, count) for layer in layers)), None)


def _may_read_its_mask(layer: Any) -> bool:
    # Context parallelism is one user of such hooks. Accelerate's own forward only moves tensors.
    hooked = layer._forward_pre_hooks_with_kwargs or layer._forward_hooks_with_kwargs
    own_forward = "forward" in vars(layer) and origin(layer.forward) != origin(type(layer).forward)
    return bool(hooked) or own_forward
