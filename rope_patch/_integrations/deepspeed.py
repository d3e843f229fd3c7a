"""DeepSpeed's Ulysses drops the attention mask, and only flash attention finds a row's samples without one."""

import sys
from collections.abc import Collection, Iterator
from types import ModuleType
from typing import Any

from rope_patch._batch.arguments import Arguments
from rope_patch._batch.samples import has_later_samples
from rope_patch._errors import RopePatchError
from rope_patch._models import Family, third_party
from rope_patch._patching import Ledger, Patch, origin, require
from rope_patch._patching.ledger import Function
from rope_patch._patching.views import LayerView

_MODULE = "deepspeed.runtime.sequence_parallel.ulysses_sp"


def patches(families: Collection[Family]) -> Iterator[Patch]:
    yield Patch("packing", _MODULE, _install)


def _install(module: ModuleType, ledger: Ledger) -> None:
    ledger.wrap(require(module, "UlyssesSPAttentionHF"), "forward", _checking_whole_rows)
    third_party.leave_packing_to(_has_part_of_a_row, ledger)


def _has_part_of_a_row(model: Any, arguments: Arguments) -> bool:
    function = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS.get(model.config._attn_implementation)
    return function is not None and origin(function) == _MODULE


def _checking_whole_rows(original: Function) -> Function:
    """Ulysses gathers every rank's position ids for the function that it calls, so all ranks refuse together."""

    def forward(ulysses: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
        def attend(*states: Any, **options: Any) -> Any:
            positions, kinds = options.get("position_ids"), getattr(layer.config, "layer_types", None) or ()
            finds_them = "flash" in layer.config._attn_implementation and "linear_attention" not in kinds
            if positions is not None and not (finds_them and len(positions) == 1) and has_later_samples(positions):
                raise RopePatchError(
                    "This batch packs several samples into a row, but DeepSpeed's Ulysses drops the attention mask, so "
                    "they would see each other. Use flash attention with one row in each batch, or turn packing and "
                    "padding_free off."
                )
            return ulysses.attn(*states, **options)

        kinds = [kind == "linear_attention" for kind in getattr(layer.config, "layer_types", None) or ()]
        is_first = getattr(layer, "layer_idx", 0) == [*kinds, False].index(False)
        return original(LayerView(ulysses, attn=attend) if is_first else ulysses, layer, *args, **kwargs)

    return forward
