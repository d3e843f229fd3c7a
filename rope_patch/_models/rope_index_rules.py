"""Finds out how the installed `get_rope_index` behaves by calling it on a few tokens."""

import functools
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from rope_patch._batch.arguments import TYPES
from rope_patch._batch.host import to_host
from rope_patch._batch.media import AUDIO_KEYS, IMAGE, SECONDS, VIDEO, MediaSpec, Modality, blocks_of
from rope_patch._batch.placement import Tokens, place
from rope_patch._batch.positions import positions_from_zero
from rope_patch._patching import Unsupported, parameter_names, require

# The Omni families' name for the `second_per_grid_ts` parameter of `get_rope_index`.
SECONDS_PARAMETER = "second_per_grids"
COMPUTE_POSITIONS = "compute_3d_position_ids"
POSITION_METHODS = ("get_rope_index", COMPUTE_POSITIONS, "get_vision_position_ids")
_TEXT_TOKEN = 20


def rules_of(model_class: type, spec: MediaSpec) -> "RopeIndexRules":
    """Return a class's rules. They are cached until its methods change, because patches are reinstalled often."""
    return _rules(model_class, spec, *(getattr(model_class, name, None) for name in POSITION_METHODS))


@functools.lru_cache(64)
def _rules(model_class: type, spec: MediaSpec, *methods: Any) -> "RopeIndexRules":
    return RopeIndexRules(model_class, spec)


class RopeIndexRules:
    """How one model class computes M-RoPE position ids without the patches."""

    def __init__(self, model_class: type, spec: MediaSpec) -> None:
        self._class, self.spec = model_class, spec
        self._unpatched = require(model_class, "get_rope_index")
        self.parameters = parameter_names(self._unpatched, "input_ids", "image_grid_thw", "attention_mask")
        self.reads_types = TYPES in self.parameters
        self.computes_positions_apart = hasattr(model_class, COMPUTE_POSITIONS)
        # If this is False, a text-only forward pass uses the column indices as positions and ignores the mask.
        self.text_skips_padding = not self.computes_positions_apart or spec.audio is not None
        self.is_correct_for = functools.lru_cache(256)(self._agrees)

        positions, delta, expected, expected_delta = self._compare(IMAGE, (1, 4, 6), 1.0, tokens_per_second=1)
        # The delta may count the padding, and Qwen2-VL on transformers 5.2 also clamps it at 0.
        known_deltas = (expected_delta, expected_delta - 1, 0)
        if not torch.equal(positions[..., 1:], expected[..., 1:]) or delta not in known_deltas:
            raise Unsupported("its get_rope_index computes image positions in an unknown way")
        self.pad = int(positions[0, 0, 0])
        self.deltas_count_padding = delta != expected_delta

    def misplaces(self, modality: Modality, grid: tuple[int, ...], seconds: float, rate: float) -> bool:
        """Whether transformers gives such an image or video wrong time ids. Fixed releases are not probed again."""
        is_fixed = all(self.is_correct_for(VIDEO, (5, 2, 2), interval, 2) for interval in (0.75, 2.0))
        return not is_fixed and not self.is_correct_for(modality, grid, seconds, rate)

    def forward_uses_rope_index_unchanged(self) -> bool:
        """Whether `compute_3d_position_ids` returns the result of `get_rope_index` unchanged."""
        model, marked = self.bare_model(), torch.arange(12, device="cpu").view(3, 1, 4)
        vars(model).update(rope_deltas=None, get_rope_index=lambda *_, **__: (marked.clone(), marked[0, :, :1]))
        ids, grids = torch.ones_like(marked[0]), torch.tensor([[1, 4, 4]], device="cpu")
        known = {"input_ids": ids, "inputs_embeds": ids[..., None], "attention_mask": ids, TYPES: ids}
        known[IMAGE.grids], compute = grids, getattr(self._class, COMPUTE_POSITIONS)
        positions = compute(model, **{name: known.get(name) for name in parameter_names(compute) if name != "kwargs"})
        return positions is not None and torch.equal(positions, marked)

    def bare_model(self, tokens_per_second: float = 1) -> Any:
        """An instance without weights, whose config has only the keys that the spec names. Token ids start at 1."""
        keys = (*self.spec.token_keys, *self.spec.video_marker_keys, *(AUDIO_KEYS if self.spec.audio else ()))
        config = SimpleNamespace(**{key: token for token, key in enumerate(keys, 1)})
        config.vision_config = SimpleNamespace(spatial_merge_size=2, tokens_per_second=tokens_per_second)
        if self.spec.audio:
            config.audio_config = SimpleNamespace(n_window=50)
            config.position_id_per_seconds, config.seconds_per_chunk = tokens_per_second, 2
        model: Any = object.__new__(self._class)
        vars(model).update(config=config, spatial_merge_size=2)
        return model

    def _agrees(self, modality: Modality, grid: tuple[int, ...], seconds: float, rate: float) -> bool:
        try:
            positions, _, expected, _ = self._compare(modality, grid, seconds, rate)
        except Exception:  # during training the answer only decides on a notice, so it must never raise
            return False
        return torch.equal(positions[..., 1:], expected[..., 1:])

    def _compare(
        self, modality: Modality, grid: tuple[int, ...], seconds: float, tokens_per_second: float
    ) -> tuple[Tensor, float, Tensor, float]:
        """Return transformers' position ids and RoPE delta, then ours, for padding, text and one image or video."""
        model = self.bare_model(tokens_per_second)
        scheme = self.spec.scheme(model.config)
        grids, times = torch.tensor([grid], device="cpu"), torch.tensor([seconds], device="cpu")
        blocks, placeholder = blocks_of(modality, grids.numpy(), scheme, times.numpy()), scheme.token(modality)
        row = [
            token for size in blocks.sizes for token in (scheme.start_token, *[placeholder] * size, scheme.end_token)
        ]
        framed = scheme.video_markers if modality is VIDEO else None
        ids = torch.tensor([[0, _TEXT_TOKEN, *([framed[0], *row, framed[1]] if framed else row)]], device="cpu")
        tokens = Tokens(*to_host([ids, ids != 0]))
        expected, expected_delta = positions_from_zero(
            tokens, [place(tokens, blocks, scheme)], scheme, ids.device, None, 0
        )

        arguments = {
            "attention_mask": (ids != 0).long(),
            modality.grids: grids,
            TYPES: (ids == placeholder) * placeholder,
        }
        if modality is not IMAGE:
            arguments[SECONDS] = arguments[SECONDS_PARAMETER] = times
        known = {name: value for name, value in arguments.items() if name in self.parameters}
        written = ids.masked_fill(ids == placeholder, scheme.image_token) if framed else ids
        try:
            positions, delta = self._unpatched(model, input_ids=written, **known)
        except (AttributeError, TypeError, RuntimeError, IndexError) as error:
            raise Unsupported(f"its get_rope_index needs settings or tokens that are not known ({error})") from error
        return positions, float(delta), expected[1:], float(expected_delta[0, 0])
