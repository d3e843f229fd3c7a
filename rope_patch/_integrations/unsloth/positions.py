"""Applies `position_ids` in early Unsloth releases, which accept them but rotate by each token's index."""

import inspect
import sys
from types import ModuleType
from typing import Any

import torch

from rope_patch import ops
from rope_patch._integrations.unsloth.kernels import Pair, rows_for
from rope_patch._integrations.unsloth.takeover import has_taken_over
from rope_patch._models import Family
from rope_patch._patching import Function, Ledger, NotNeeded, require

_LLAMA = "unsloth.models.llama"


def install(family: Family, module: ModuleType, ledger: Ledger) -> None:
    # A family without an attention of its own runs Llama's, which looks the rotation up in Llama's module.
    home = module if hasattr(module, family.class_name("{}Attention_fast_forward")) else sys.modules[_LLAMA]
    if len(inspect.signature(require(home, "fast_rope_embedding")).parameters) > 4:
        raise NotNeeded("this release rotates by position_ids")
    modeling = sys.modules[family.module]
    ledger.wrap(home, "fast_rope_embedding", lambda _: _rotate)
    # Wrap `__call__`, because Unsloth replaces `forward` again whenever it loads a model.
    ledger.wrap(require(modeling, family.class_name(family.attention)), "__call__", _look_up_positions)


def _rotate(q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> Pair:
    q, k = q.transpose(1, 2), k.transpose(1, 2)
    q, k = ops.rope(q, k, *rows_for(q, cos, sin))
    return q.transpose(1, 2), k.transpose(1, 2)


def _look_up_positions(call: Function) -> Function:
    def attend(self: Any, *args: Any, **kwargs: Any) -> Any:
        positions, tables = kwargs.get("position_ids"), kwargs.get("position_embeddings")
        if positions is not None and tables is not None and has_taken_over(type(self)):
            kwargs["position_embeddings"] = tuple(table[positions.to(table.device)] for table in tables)
        return call(self, *args, **kwargs)

    return attend
