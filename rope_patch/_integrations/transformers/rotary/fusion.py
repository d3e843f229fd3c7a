"""The q and k norms and RoPE in one kernel.

Upstream's own `forward` runs on a view of the layer whose two norms do nothing. In place of cos it is given a
`Deferred`, which it passes on to ``apply_rotary_pos_emb``; there, the norms and the rotation happen together.
"""

import weakref
from types import ModuleType
from typing import Any

import torch

from rope_patch._errors import RopePatchError
from rope_patch._integrations.transformers.releases import cache_of
from rope_patch._integrations.transformers.rotary import probes
from rope_patch._integrations.transformers.rotary.functions import TEXT
from rope_patch._integrations.transformers.rotary.norms import KnownNorms
from rope_patch._integrations.transformers.rotary.pickling import keep_picklable
from rope_patch._patching import Ledger, Unsupported, origin, require
from rope_patch._patching.ledger import Function
from rope_patch._patching.views import LayerView, View
from rope_patch._registry import Family
from rope_patch.ops import _checks, _dispatch, _reference
from rope_patch.ops._dtypes import in_stock_dtype

# Other libraries' rotations that have been taught to finish a `Deferred`.
also_takes_deferred: set[Function] = set()


class Deferred:
    """Stands in for cos, and is called with q, k and sin."""

    def __init__(self, finish: Function, *known: Any) -> None:
        self._finish, self._known, self.calls = finish, known, 0

    def __call__(self, q: torch.Tensor, k: torch.Tensor, sin: torch.Tensor) -> Any:
        self.calls += 1
        return self._finish(*self._known, q, k, sin)

    def check(self) -> None:
        if self.calls != 1:
            raise _NotRotated


class _NotRotated(Exception):
    """A layer's norms were put off until a rotation that never came."""


def _unchanged(x: torch.Tensor) -> torch.Tensor:
    return x


def install(family: Family, module: ModuleType, ledger: Ledger) -> None:
    attention = require(module, family.class_name(family.attention))
    if (author := origin(attention.forward)) != module.__name__:
        raise Unsupported(f"{attention.__name__} runs the forward of {author}")
    probes.text(module, TEXT, family.partial_rotary)
    fusion = _Fusion(family, module, ledger)
    _check_call_order(require(module, family.class_name(family.text_model)).config_class, attention)
    ledger.wrap(attention, "forward", fusion.wrap_forward, checkpointed=True)
    keep_picklable(family, module, ledger)


class _Fusion:
    def __init__(self, family: Family, module: ModuleType, ledger: Ledger) -> None:
        self._family, self._module, self._ledger = family, module, ledger
        self._norms = KnownNorms(family, module)
        self._site = ledger.wrap(module, TEXT, _accept_deferred)
        self._site.equivalents = also_takes_deferred
        # For each layer that has run: whether it rotates what its norms give.
        self._rotates: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()

    def wrap_forward(self, original: Function) -> Function:
        def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
            tables = kwargs.get("position_embeddings")
            if torch.compiler.is_compiling() or tables is None or (deferred := self._defer(layer, *tables)) is None:
                return original(layer, *args, **kwargs)
            rotates = self._rotates.get(layer)
            changes: dict[str, Any] = {"position_embeddings": (deferred, tables[1])}
            if rotates is False:
                return original(layer, *args, **kwargs)
            if rotates is None and (cache := cache_of(kwargs)) is not None:
                changes.update({name: _guarded(cache, deferred) for name, value in kwargs.items() if value is cache})
            try:
                output = original(
                    LayerView(layer, q_norm=_unchanged, k_norm=_unchanged), *args, **{**kwargs, **changes}
                )
                deferred.check()
            except _NotRotated:
                self._rotates[layer] = False
                self._ledger.note("the norms of a layer that does not rotate run apart from the kernel")
                if rotates and cache_of(kwargs) is not None:
                    raise RopePatchError(
                        f"{type(layer).__name__} has stopped rotating q and k, so its cache got keys without their "
                        'norm. Start again with a new cache, or pass skip=["qk_norm_rope"].'
                    ) from None
                return original(layer, *args, **kwargs)
            if rotates is None:
                self._rotates[layer] = True
            return output

        return forward

    def _defer(self, layer: Any, cos: torch.Tensor, sin: torch.Tensor) -> Deferred | None:
        norms = self._norms.of(layer)
        if norms is not None and _dispatch.kernels_serve(cos, sin, *norms[:2]):
            is_ours = getattr(self._module, TEXT) is self._site.ours or self._site.stood_in_for()
            return Deferred(self._norm_and_rotate, *norms, cos) if is_ours else None
        if _dispatch.kernels_serve(cos, sin):
            self._ledger.note("q and k norms that are hooked, wrapped or of another class run apart from the kernel")
        return None

    def _norm_and_rotate(
        self, q_weight: Any, k_weight: Any, eps: float, offset: float, cos: Any, q: Any, k: Any, sin: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        # The `1 + w` norms cast back to their input's dtype; the others let the weight widen it.
        q, k = in_stock_dtype(q, k, cos) if offset else in_stock_dtype(q, k, cos, q_weight, k_weight)
        _checks.rotation(q, k, cos, sin, cos.shape[-1] if self._family.partial_rotary else None, heads_first=True)
        _checks.norm(q, q_weight, k_weight, eps)
        arguments = (q, k, q_weight, k_weight, cos, sin, eps, offset, True)
        return _dispatch.run(_reference.qk_norm_rope, _dispatch.are_plain(q, k), *arguments)


def _guarded(cache: Any, deferred: Deferred) -> View:
    """The cache, which takes no keys that have missed their norm."""

    def update(*args: Any, **kwargs: Any) -> Any:
        deferred.check()
        return cache.update(*args, **kwargs)

    return View(cache, update=update)


def _accept_deferred(original: Function) -> Function:
    def rotate(q: Any, k: Any, cos: Any, sin: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(cos, Deferred):
            return cos(q, k, sin, *args, **kwargs)
        return original(q, k, cos, sin, *args, **kwargs)

    return rotate


def _check_call_order(config_class: Any, attention: Any) -> None:
    """The norms' results must go straight into one rotation, and nothing else may use cos."""
    config_class = config_class.sub_configs.get("text_config", config_class)
    config = config_class(hidden_size=8, num_attention_heads=2, num_key_value_heads=1, num_hidden_layers=1)
    config.head_dim, config._attn_implementation = 4, "eager"
    layer = attention(config, 0).float()
    normed: list[torch.Tensor] = []
    rotated: list[torch.Tensor] = []

    def norm(x: torch.Tensor) -> torch.Tensor:
        normed.append(probes.noise(*x.shape))
        return normed[-1]

    def rotation(q: torch.Tensor, k: torch.Tensor, sin: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        rotated.extend((q.transpose(1, 2), k.transpose(1, 2)))
        return q, k

    view, tables = LayerView(layer, q_norm=norm, k_norm=norm), (Deferred(rotation), probes.noise(1, 3, 4))
    with torch.no_grad():
        attention.forward(view, probes.noise(1, 3, 8), position_embeddings=tables, attention_mask=None)
    if len(normed) != 2 or not probes.agree(rotated, normed):
        raise Unsupported(f"{attention.__name__} no longer rotates q and k straight after their norms")
