"""Sequence parallelism: a rank's layers see its shard of each row, but attention sees whole rows of a few heads."""

from dataclasses import replace
from typing import Any

from rope_patch._batch.arguments import Arguments
from rope_patch._batch.record import Batch
from rope_patch._forward.backends import AttentionBackend, Usage
from rope_patch._forward.backends.dense import DenseBackend
from rope_patch._forward.backends.flash import FlashBackend
from rope_patch._forward.backends.varlen import VarlenBackend, VarlenMask
from rope_patch._models import releases
from rope_patch._patching import Function


class UlyssesBackend(AttentionBackend):
    """Runs the backend that one process would use, once Ulysses has exchanged shards for heads.

    `batch` and `arguments` describe the whole rows.
    """

    def __init__(self, model: Any, batch: Batch, arguments: Arguments, ranks: int) -> None:
        super().__init__(batch, arguments, None, Usage(is_required=True, can_report=True))
        # What the inner backend records is about a run in one process, and is not used.
        unused = Usage(is_required=False, can_report=False)
        self.inner: AttentionBackend
        if "flash" in model.config._attn_implementation:
            self.inner = FlashBackend(batch, arguments, None, unused)
        else:
            # A dense mask grows with the square of the length, so the kernel also takes rows of a single sample.
            as_packed = batch if batch.padding()[1] else replace(batch, packed=True)
            varlen = VarlenBackend.if_usable(model, as_packed, arguments, None, unused, ranks)
            self.inner = varlen or DenseBackend(batch, arguments, None, unused)

    def create_mask(self, build: Function, options: dict[str, Any], sliding: bool) -> Any:
        options = self._padding_only(options)
        releases.resize_for_mask(options, self.batch.rows, self.batch.length)
        return WholeRowMask(self, self.inner.create_mask(build, options, sliding))


class WholeRowMask:
    """What a layer gets in place of its shard's mask, which Ulysses would drop."""

    def __init__(self, backend: UlyssesBackend, mask: Any) -> None:
        self._backend, self._mask = backend, mask

    def attend(self, function: Function, module: Any, *args: Any, **kwargs: Any) -> Any:
        """Call transformers' attention `function`. The arguments begin with the whole rows' query, key and value."""
        self._backend.usage.record("attention")
        query, key, value = args[:3]
        if isinstance(self._mask, VarlenMask):
            return self._mask.backend.run_kernel(query, key, value, self._mask, kwargs.get("scaling")), None
        return self._backend.inner.attend(function, module, query, key, value, self._mask, *args[4:], **kwargs)
