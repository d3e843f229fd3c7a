"""A model's rotary settings in one format for all releases, and the context length that they cover."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from rope_patch._errors import RopePatchError
from rope_patch._rotary.spelling import kind_of, rope_type_for

# Angles are computed in fp32, which cannot tell larger consecutive positions apart.
LONGEST = 2**24

# Keys that do not belong to a scaling, and are kept when it changes.
KEPT_KEYS = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
_ORIGINAL = "original_max_position_embeddings"


def check_length(length: object) -> None:
    if isinstance(length, bool) or not isinstance(length, Integral) or not 0 < int(length) <= LONGEST:
        raise RopePatchError(f"max_seq_length must be an integer from 1 to {LONGEST:,}, not {length!r}.")


@dataclass(frozen=True)
class Scaling:
    """`parameters` has the format of transformers 5's ``rope_parameters``. `limit` is ``max_position_embeddings``."""

    parameters: Mapping[str, Any]
    limit: int

    @classmethod
    def merged(cls, limit: int, *sources: Mapping[str, Any] | None) -> "Scaling":
        """Read the dicts in which a config may keep its settings. Later ones win."""
        parameters: dict[str, Any] = {"rope_type": "default"}
        for source in filter(None, sources):
            parameters.update({key: value for key, value in source.items() if value is not None and key != "type"})
            parameters["rope_type"] = rope_type_for(kind_of(source) or parameters["rope_type"])
        if parameters["rope_type"] in ("yarn", "longrope", "llama3"):
            parameters[_ORIGINAL] = int(_positive(_ORIGINAL, parameters.get(_ORIGINAL, limit)))
        if parameters["rope_type"] in ("yarn", "longrope"):
            parameters.setdefault("factor", limit / parameters[_ORIGINAL])
        if "factor" in parameters:
            parameters["factor"] = _positive("factor", parameters["factor"])
        return cls(parameters, limit)

    @property
    def kind(self) -> str:
        return self.parameters["rope_type"]

    @property
    def factor(self) -> float:
        return self.parameters.get("factor", 1.0)

    @property
    def trained_length(self) -> int:
        return self.parameters.get(_ORIGINAL, self.limit)

    @property
    def covered_length(self) -> int:
        # Model cards tell people to add these scalings without raising max_position_embeddings.
        stretches = self.kind in ("linear", "dynamic", "yarn")
        return max(self.limit, round(self.factor * self.trained_length) if stretches else 0)

    @property
    def follows_length(self) -> bool:
        """Whether the frequencies depend on the sequence length."""
        return self.kind in ("dynamic", "longrope")

    def regime(self, length: int) -> int | None:
        """A key that is equal for lengths with the same frequencies. None stands for the initial frequencies."""
        if self.kind == "dynamic" and length > self.limit:
            return length
        if self.kind == "longrope" and length > self.trained_length:
            return self.trained_length + 1
        return None

    def replaced_by(self, scaling: Mapping[str, Any]) -> "Scaling":
        kept = {key: self.parameters.get(key) for key in (*KEPT_KEYS, _ORIGINAL)}
        return Scaling.merged(self.limit, kept, scaling)

    def yarn_for(self, length: int) -> "Scaling | None":
        """The YaRN settings that cover `length`, unless the model was trained with a scaling that they would undo."""
        # DeepSeek's attention layers take their softmax scale from the factor, once, when they are built.
        if self.kind not in ("default", "yarn") or self.parameters.get("mscale_all_dim"):
            return None
        yarn = {"rope_type": "yarn", "factor": length / self.trained_length, _ORIGINAL: self.trained_length}
        return Scaling.merged(length, self.parameters, yarn)

    def __str__(self) -> str:
        return str({key: self.parameters[key] for key in ("rope_type", "factor", _ORIGINAL) if key in self.parameters})


def _positive(key: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise RopePatchError(f"The config's rotary setting {key!r} must be a positive number, not {value!r}.")
    return float(value)
