"""All that differs between releases of transformers. Each difference is found by looking, never by version number."""

import contextlib
import functools
import inspect
from collections.abc import Mapping
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from rope_patch._batch.arguments import TYPES, Arguments
from rope_patch._batch.host import to_host
from rope_patch._batch.media import IMAGE, SECONDS, VIDEO, Modality, Scheme, blocks_of
from rope_patch._batch.mrope import mrope_positions
from rope_patch._batch.slots import Tokens, place
from rope_patch._patching import Unsupported, parameter_names, require
from rope_patch._registry import MediaSpec

# Linear attention's padding mask comes from a function, or before 5.17 from a method of the text model.
RECURRENT_MASK_FUNCTION, RECURRENT_MASK_METHOD = "create_recurrent_attention_mask", "_update_linear_attn_mask"
# Before 5.17, Qwen2-VL's layers each merge the tables of time, height and width.
SECTIONED_ROPE = "apply_multimodal_rotary_pos_emb"
# From 5.2, `generate` asks once for positions. From 5.27, it runs the tower before the first forward.
NUMBER_THE_PROMPT = "_prepare_position_ids_for_generation"
ENCODE_AHEAD = "_prepare_multimodal_encoder_kwargs_for_generation"
# The first releases of Qwen3.5 have a cache class of their own.
OWN_CACHE = "{}DynamicCache"


def cache_of(values: Mapping[str, Any] | tuple[Any, ...]) -> Any:
    """The cache among a call's arguments or outputs."""
    if isinstance(values, tuple):
        return next((value for value in values if hasattr(value, "get_seq_length")), None)
    # Not by key: an output warns when it is asked for the older name.
    for name, value in values.items():
        if name in ("cache", "past_key_values", "cache_params") and value is not None:
            return value
    return None


def past_length(arguments: Arguments) -> Any:
    """How many tokens came before this call's, as a number or a tensor."""
    cache = cache_of(arguments)
    past = cache.get_seq_length() if hasattr(cache, "get_seq_length") else 0
    if (isinstance(past, Tensor) or past) and arguments.get("cache_position") is not None:
        # Up to 5.3 this is what counts: it outlasts eviction, and a static cache mistakes padding for empty slots.
        return arguments["cache_position"][0]
    # A static cache updates its count in place, and some give it an axis.
    return past.reshape(()).clone() if isinstance(past, Tensor) else past


def resize_for_mask(arguments: dict[str, Any], rows: int, length: int) -> None:
    """Make a mask builder's arguments those of a batch of this shape, with no cache."""
    name = "inputs_embeds" if "inputs_embeds" in arguments else "input_embeds"
    arguments[name] = arguments[name].new_empty(rows, length, 0)
    if arguments.get("cache_position") is not None:
        arguments["cache_position"] = torch.arange(length, device=arguments[name].device)


def crop_leaves_state_behind(cache: Any) -> bool:
    """Before 5.27, cropping a cache does not take linear attention's recurrent state back."""
    layers = (layer for layer in getattr(cache, "layers", ()) if hasattr(layer, "recurrent_states"))
    return any(not hasattr(layer, "recurrent_states_history") for layer in layers)


def looks_up_eager(table: Any) -> bool:
    """Whether layers ask the table of attention functions for the eager one too."""
    return hasattr(table, "get_interface")


def keeps_kernels_on_the_layer(names_in_forward: frozenset[str]) -> bool:
    """Before 5.17, linear attention holds its convolution and recurrence as attributes, and takes no keywords.

    Those releases also start from no state whenever a call has more than one token.
    """
    return "chunk_gated_delta_rule" in names_in_forward


def kernel_takes(function: Any, parameter: str, device: torch.device) -> bool:
    """Whether the kernel that a package has bound to one of linear attention's functions has this parameter."""
    if isinstance(function, torch.nn.Module):
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func")
    with contextlib.suppress(TypeError, ValueError):
        bound = inspect.getclosurevars(function).nonlocals
        if device.type in (bound.get("supported_devices") or (device.type,)):
            return parameter in inspect.signature(bound.get("implementation", function)).parameters
    return False


@functools.cache
def loses_dynamic_length(rope_utils: ModuleType) -> bool:
    """From 5.0 to 5.5, dynamic NTK notes its length under a name that it never reads, and so never goes back."""
    return 'setattr(self, f"{layer_type}_max_seq_len_cached"' in inspect.getsource(rope_utils.dynamic_rope_update)


def config_base(configuration_utils: ModuleType) -> Any:
    return getattr(configuration_utils, "PreTrainedConfig", None) or require(configuration_utils, "PretrainedConfig")


def has_rope_parameters(config_class: type) -> bool:
    """Whether this release reads ``rope_parameters``. Before transformers 5 the key is kept but has no effect."""
    return hasattr(config_class, "standardize_rope_params")


class RopeIndexRules:
    """What the installed `get_rope_index` does, found by calling it on a few tokens."""

    def __init__(self, model_class: type, spec: MediaSpec) -> None:
        self._class, self.spec = model_class, spec
        self._stock = require(model_class, "get_rope_index")
        self.parameters = parameter_names(self._stock, "input_ids", "image_grid_thw", "attention_mask")
        self.reads_types = TYPES in self.parameters
        # Where this is False, a text-only forward numbers the columns and ignores the mask.
        self.text_skips_padding = not hasattr(model_class, "compute_3d_position_ids")
        self._is_right = functools.lru_cache(256)(self._agrees)

        positions, delta, expected, expected_delta = self._compare(IMAGE, (1, 4, 6), 1.0, tokens_per_second=1)
        if not torch.equal(positions[..., 1:], expected[..., 1:]) or delta not in (expected_delta, expected_delta - 1):
            raise Unsupported("its get_rope_index places an image in a way that is not known")
        self.pad = int(positions[0, 0, 0])
        self.deltas_count_padding = delta != expected_delta

    def misplaces(self, modality: Modality, grid: tuple[int, ...], seconds: float, rate: float) -> bool:
        """Whether stock gets the time of such an image or video wrong. A release that gets time right is not asked."""
        mended = all(self._is_right(VIDEO, (5, 2, 2), each, 2) for each in (0.75, 2.0))
        return not mended and not self._is_right(modality, grid, seconds, rate)

    def _agrees(self, modality: Modality, grid: tuple[int, ...], seconds: float, rate: float) -> bool:
        try:
            positions, _, expected, _ = self._compare(modality, grid, seconds, rate)
        except Exception:  # the answer only decides on a notice, so it must never stop a run
            return False
        return torch.equal(positions[..., 1:], expected[..., 1:])

    def _compare(
        self, modality: Modality, grid: tuple[int, ...], seconds: float, tokens_per_second: float
    ) -> tuple[Tensor, int, Tensor, int]:
        """Stock's positions and delta, then ours, for a row of one pad, some text and one image or video."""
        scheme = Scheme(1, 2, 3, 4, 2, self.spec.video_time, tokens_per_second)
        grids, times = torch.tensor([grid], device="cpu"), torch.tensor([seconds], device="cpu")
        blocks = blocks_of(modality, grids.numpy(), scheme, times.numpy())
        row = [0, 5] + [token for size in blocks.sizes for token in (3, *[modality.token_type] * size, 4)]
        ids = torch.tensor([row], device="cpu")
        tokens = Tokens(*to_host([ids, ids != 0]))
        expected, expected_delta = mrope_positions(tokens, [place(tokens, blocks, scheme)], ids.device)

        model: Any = object.__new__(self._class)
        tower = SimpleNamespace(spatial_merge_size=2, tokens_per_second=tokens_per_second)
        vars(model)["config"] = SimpleNamespace(
            vision_config=tower, **dict(zip(self.spec.token_keys, scheme, strict=False))
        )
        arguments = {"attention_mask": (ids != 0).long(), modality.grids: grids, TYPES: ids * (ids < 3)}
        if modality is not IMAGE:
            arguments[SECONDS] = times
        known = {name: value for name, value in arguments.items() if name in self.parameters}
        positions, delta = self._stock(model, input_ids=ids, **known)
        return positions, int(delta), expected[1:], int(expected_delta[0, 0])
