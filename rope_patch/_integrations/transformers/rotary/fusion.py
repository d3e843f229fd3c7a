"""Fuses the q and k norms with RoPE in one kernel.

Upstream's own `forward` runs on a view of the layer whose two norms do nothing. In place of cos it is given a
`Deferred`, which it passes on to ``apply_rotary_pos_emb``; there, the norms and the rotation happen together.
"""

import weakref
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from rope_patch._errors import RopePatchError
from rope_patch._integrations.transformers.rotary import probes
from rope_patch._integrations.transformers.rotary.functions import TEXT, check_fit, parse_call
from rope_patch._integrations.transformers.rotary.norms import Formula, KnownNorms
from rope_patch._integrations.transformers.rotary.pickling import keep_picklable
from rope_patch._models import Family
from rope_patch._models.releases import cache_of
from rope_patch._patching import Function, Ledger, NotNeeded, Unsupported, UpstreamChanged, origin, require
from rope_patch._patching.views import LayerView, View
from rope_patch.ops import _checks, _dispatch, _reference

# Other libraries' rotation functions that have been patched to accept a `Deferred`.
also_takes_deferred: set[Function] = set()


class _NotRotated(Exception):
    """A layer's norms were deferred, but the rotation did not follow them directly."""


class Deferred:
    """The deferred norms of one layer call. It is passed in place of cos, and applies them in `rotate`."""

    def __init__(self, fusion: "_Fusion", q_weight: Tensor, k_weight: Tensor, formula: Formula, cos: Tensor) -> None:
        self.fusion, self.weights, self.formula, self.cos = fusion, (q_weight, k_weight), formula, cos
        # The inputs of the q and k norms, until they are rotated.
        self.pending: list[Tensor | None] = [None, None]
        self.filled_cache = False

    def q_norm(self, heads: Tensor) -> Tensor:
        return self._defer_norm(0, heads)

    def k_norm(self, heads: Tensor) -> Tensor:
        return self._defer_norm(1, heads)

    def rotate(self, *args: Any, **kwargs: Any) -> Any:
        rotation = self.fusion.rotation
        if (call := parse_call(rotation, args, kwargs)) is None:
            raise _NotRotated
        q, k, _, sin, heads_first = call
        weights = (self._claim_weight(q),) * 2 if rotation.single else (self._claim_weight(q), self._claim_weight(k))
        factors = (*(weights if self.formula.promotes else ()), *((self.cos,) if rotation.promotes else ()))
        q, k = _dispatch.promoted(q, k, *factors)
        check_fit(q, k, self.cos, sin, rotation, heads_first)
        _checks.norm(q, *weights, self.formula.eps)
        arguments = (q, k, *weights, rotation.table(self.cos), rotation.table(sin), *self.formula[:2], heads_first)
        rotated = _dispatch.run(_reference.qk_norm_rope, _dispatch.are_plain(q, k), *arguments)
        return rotated[0] if rotation.single else rotated

    def check(self) -> None:
        if self.pending[0] is not None or self.pending[1] is not None:
            raise _NotRotated

    def guard(self, cache: Any) -> View:
        """A view of the cache that refuses keys whose norm is still pending."""

        def update(*args: Any, **kwargs: Any) -> Any:
            self.check()
            self.filled_cache = True
            return cache.update(*args, **kwargs)

        return View(cache, update=update)

    def _defer_norm(self, which: int, heads: Tensor) -> Tensor:
        if self.pending[which] is not None or heads.ndim != 4:
            raise _NotRotated
        self.pending[which] = heads
        return heads

    def _claim_weight(self, heads: Tensor) -> Tensor:
        """Return the weight of the pending norm whose input is `heads`, and mark that norm as applied."""
        for which, given in enumerate(self.pending):
            if given is not None and given.data_ptr() == heads.data_ptr() and given.numel() == heads.numel():
                self.pending[which] = None
                return self.weights[which]
        raise _NotRotated


def install(family: Family, module: ModuleType, ledger: Ledger) -> None:
    attention = require(module, family.class_name(family.attention))
    if (author := origin(attention.forward)) != module.__name__:
        raise Unsupported(f"{attention.__name__} runs the forward of {author}")
    fusion = _Fusion(module, ledger, probes.text(module, TEXT, family.source == "built in"))
    if fusion.rotation.interleaved:
        raise NotNeeded("the fused kernel does not rotate interleaved channels")
    # A swept model may first be seen while its weights are being sharded, when no other layer can be built.
    if family.source != "sweep":
        fusion.probe(attention, require(module, family.class_name(family.text_model)).config_class)
    ledger.wrap(attention, "forward", fusion.wrap_forward, checkpointed=True)
    keep_picklable(family, module, ledger)


class _Fusion:
    def __init__(self, module: ModuleType, ledger: Ledger, rotation: probes.Rotation) -> None:
        self._module, self._ledger, self.rotation = module, ledger, rotation
        self._norms = KnownNorms(module)
        self._site = ledger.wrap(module, TEXT, _accept_deferred)
        self._site.equivalents = also_takes_deferred
        # For each layer that has run: whether it rotates its norms' outputs directly.
        self._rotates: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()

    def wrap_forward(self, original: Function) -> Function:
        def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
            tables = args[1] if len(args) > 1 else kwargs.get("position_embeddings")
            if (
                torch.compiler.is_compiling()
                or type(tables) is not tuple
                or (deferred := self._defer(layer, *tables)) is None
            ):
                return original(layer, *args, **kwargs)
            rotates, cache = self._rotates.get(layer), cache_of(kwargs)
            if rotates is False:
                return original(layer, *args, **kwargs)
            guarded = kwargs
            if rotates is None and cache is not None:
                guarded = {name: deferred.guard(cache) if value is cache else value for name, value in kwargs.items()}
            try:
                output = _run_deferred(original, layer, deferred, tables, args, guarded)
            except _NotRotated:
                self._rotates[layer] = False
                self._ledger.note("the norms are not fused in a layer that does not apply RoPE right after them")
                if deferred.filled_cache or (rotates and cache is not None):
                    raise RopePatchError(
                        f"{type(layer).__name__} did not rotate q and k straight after their norms, and has already "
                        'filled its cache. Start again with a new cache, or pass skip=["qk_norm_rope"].'
                    ) from None
                return original(layer, *args, **kwargs)
            if rotates is None:
                self._rotates[layer] = True
            return output

        return forward

    def probe(self, attention: Any, config_class: Any) -> None:
        """Check on a tiny layer that the norms are RMSNorms, that RoPE follows them, and that nothing else uses cos."""
        config_class = config_class.sub_configs.get("text_config", config_class)
        config = config_class(hidden_size=8, num_attention_heads=2, num_key_value_heads=1, num_hidden_layers=1)
        config.head_dim, config._attn_implementation = 4, "eager"
        layer = attention(config, 0).float()
        if (norms := self._norms.of(layer)) is None:
            raise Unsupported(f"the norms of {attention.__name__} are not the RMSNorm that the kernel computes")
        deferred, tables = Deferred(self, *norms, probes.noise(1, 3, 4)), (probes.noise(1, 3, 4),) * 2
        vars(deferred)["rotate"] = lambda *args, **_: _claim_without_rotating(
            deferred, args[: 2 - self.rotation.single]
        )
        try:
            with torch.no_grad():
                _run_deferred(
                    attention.forward, layer, deferred, tables, (probes.noise(1, 3, 8),), {"attention_mask": None}
                )
        except _NotRotated:
            raise UpstreamChanged(
                f"{attention.__name__} no longer rotates q and k straight after their norms"
            ) from None

    def _defer(self, layer: Any, cos: Tensor, sin: Tensor) -> Deferred | None:
        norms = self._norms.of(layer)
        if norms is not None and _dispatch.can_use_kernels(cos, sin, *norms[:2]):
            is_ours = getattr(self._module, TEXT) is self._site.ours or self._site.has_an_equivalent()
            return Deferred(self, *norms, cos) if is_ours else None
        if _dispatch.can_use_kernels(cos, sin):
            self._ledger.note("q and k norms that are hooked, wrapped or of another class are not fused with RoPE")
        return None


def _claim_without_rotating(deferred: Deferred, heads: tuple[Tensor, ...]) -> Any:
    for tensor in heads:
        deferred._claim_weight(tensor)
    return heads if len(heads) == 2 else heads[0]


def _run_deferred(
    forward: Function, layer: Any, deferred: Deferred, tables: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    swapped: dict[str, Any] = {"q_norm": deferred.q_norm, "k_norm": deferred.k_norm}
    if (indexer := layer._modules.get("indexer")) is not None:
        swapped["indexer"] = partial(_index, indexer, tables)
    if len(args) > 1:
        args = (args[0], (deferred, tables[1]), *args[2:])
    else:
        kwargs = {**kwargs, "position_embeddings": (deferred, tables[1])}
    output = forward(LayerView(layer, **swapped), *args, **kwargs)
    deferred.check()
    return output


def _index(indexer: Any, tables: Any, *by_position: Any, **inputs: Any) -> Any:
    """Give the sparse indexer the real tables. Releases that call it positionally slice cos, so they cannot fuse."""
    if by_position:
        raise _NotRotated
    return indexer(**{**inputs, "position_embeddings": tables})


def _accept_deferred(original: Function) -> Function:
    def rotate(*args: Any, **kwargs: Any) -> Any:
        for argument in args[1:3]:
            if type(argument) is Deferred:
                return argument.rotate(*args, **kwargs)
        return original(*args, **kwargs)

    return rotate
