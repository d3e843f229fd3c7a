"""Which releases have each fault in the catalogue, and which patches mend it.

A range runs up to the first tested release without the fault, so it may take in untested ones that were mended.
"""

from collections.abc import Mapping
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.version import Version

NEWEST_TESTED = {"transformers": "5.27.1", "trl": "1.20.0", "unsloth": "2026.10.9", "megatron-core": "0.16.1"}


class Fault(NamedTuple):
    # Its folder under patches/.
    name: str
    patches: tuple[str, ...]
    # All of these must be installed.
    releases: tuple[str, ...]


_POSITIONS, _TABLE = "multimodal_positions", "unsloth_rotary_table"
_ANY, _WITH_TOKEN_TYPES = "transformers", "transformers>=5.3"

FAULTS = (
    Fault("drifted-token-types", (_POSITIONS,), (_WITH_TOKEN_TYPES,)),
    Fault("dynamic-ntk-history", ("dynamic_ntk",), (_ANY,)),
    Fault("embeddings-with-images", (_POSITIONS,), (_ANY,)),
    Fault("grpo-right-padding", (_POSITIONS,), (_WITH_TOKEN_TYPES, "trl>0.24")),
    Fault("images-with-2d-position-ids", (_POSITIONS,), (_ANY,)),
    Fault("megatron-mla-head-count", ("megatron_mla_heads",), ("megatron-core",)),
    Fault("megatron-mla-narrow-table", ("megatron_mla_table",), ("megatron-core",)),
    Fault("missing-token-types", (_POSITIONS,), (_WITH_TOKEN_TYPES,)),
    Fault("mixed-rope-config-keys", ("config_keys",), (_ANY,)),
    Fault("old-trl-token-types", ("trl_vision", _POSITIONS), (_WITH_TOKEN_TYPES, "trl<1")),
    Fault("packed-linear-attention-leaks", ("linear_attention_packing", "packing"), ("transformers>=5.2",)),
    Fault("packed-samples-see-each-other", ("packing",), (_ANY,)),
    Fault("pixels-split-evenly", (_POSITIONS,), (_ANY,)),
    Fault("placeholder-in-completion", (_POSITIONS, "trl_vision"), (_ANY, "trl")),
    Fault("positions-mistaken-for-packing", ("packing",), (_ANY,)),
    Fault("qwen3-5-flash-attention-nan", ("packing",), ("transformers>=5.2,<5.5",)),
    Fault("rank-without-images", (_POSITIONS,), (_ANY,)),
    Fault("rounded-inv-freq", ("fp32_frequencies",), (_ANY,)),
    Fault("rows-without-images", (_POSITIONS, "vision_processor", "trl_vision"), (_ANY, "trl")),
    Fault("single-row-padding-in-linear-attention", ("linear_attention_padding",), ("transformers>=5.2,<5.17",)),
    Fault("stale-rope-deltas", (_POSITIONS,), (_ANY,)),
    Fault("truncation-cuts-image", (_POSITIONS, "vision_processor"), (_ANY,)),
    Fault("unsloth-dropped-scaling", (_TABLE,), ("unsloth<2026.10.9",)),
    Fault("unsloth-dynamic-ntk", (_TABLE,), ("unsloth",)),
    Fault("unsloth-ignored-position-ids", ("unsloth_positions",), ("unsloth<2026.4.8",)),
    Fault("unsloth-linear-replaces-yarn", (_TABLE,), ("unsloth",)),
    Fault("unsloth-non-causal-attention", ("unsloth_causal_attention",), ("unsloth<2026.4.8",)),
    Fault("unsloth-positions-past-table", (_TABLE,), ("unsloth>2025.8.9",)),
    Fault("unsloth-short-rotary-table", (_TABLE,), ("unsloth<2026.4.8",)),
    Fault("unsloth-vision-grpo", (_POSITIONS, "trl_vision"), ("unsloth>2025.8.9,<2026.10.9", _WITH_TOKEN_TYPES)),
    Fault("video-time-positions", (_POSITIONS,), ("transformers<5.27.1",)),
)


def of_stack(installed: Mapping[str, str]) -> list[Fault]:
    def has(release: Requirement) -> bool:
        return release.name in installed and release.specifier.contains(installed[release.name], prereleases=True)

    return [fault for fault in FAULTS if all(has(Requirement(release)) for release in fault.releases)]


def newer_than_tested(installed: Mapping[str, str]) -> list[str]:
    return [name for name, newest in NEWEST_TESTED.items() if Version(installed.get(name, newest)) > Version(newest)]
