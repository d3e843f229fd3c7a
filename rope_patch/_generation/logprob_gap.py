"""Compares the log-probs of tokens as they were sampled with those that the training pass then gives them.

Both come from the same weights, so they differ by rounding alone unless one side has wrong positions or inputs,
the model is random, or its rotary frequencies follow the length.
"""

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rope_patch._batch.host import Array, to_host
from rope_patch._generation import eligibility
from rope_patch._reporting import notices
from rope_patch._rotary.settings import read_scaling

# The mean gap that rounding explains at temperature 1, with a wide margin: in 16 bits or fewer, and in fp32 or TF32.
HALF_PRECISION_LIMIT, FULL_PRECISION_LIMIT = 0.1, 0.01

# For each model that is in the middle of an optimiser step. The callback or `check` owns the comparison.
_running: "weakref.WeakValueDictionary[int, LogProbGap]" = weakref.WeakValueDictionary()


def running_for(model: Any) -> "LogProbGap | None":
    return _running.get(id(_generating_model(model))) if _running else None


def _generating_model(model: Any) -> Any:
    """The model whose `generate` runs, beneath torch.compile and PEFT."""
    model = getattr(model, "_orig_mod", model)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _random_state(device: torch.device) -> Tensor:
    own = [] if device.type == "cpu" else [getattr(torch, device.type).get_rng_state(device)]
    return torch.cat([torch.get_rng_state(), *own])


class LogProbGap:
    def __init__(self, model: Any, args: Any) -> None:
        self._model, self._is_mixed_precision = _generating_model(model), args.bf16 or args.fp16
        self._has_noise = bool(args.neftune_noise_alpha)
        self._is_random = self._is_rescaled = False
        self.temperature: float = getattr(args, "temperature", None) or 1.0
        # Each completion's tokens and log-probs, by the length and the bytes of its unpadded prompt.
        self._completions: dict[int, dict[bytes, list[tuple[Array, Array]]]] = {}
        self._total, self._count = 0.0, 0

    def begin_step(self) -> None:
        _running[id(self._model)] = self

    def end_step(self) -> None:
        """Once the weights have changed, a gap means nothing."""
        _running.pop(id(self._model), None)
        self._completions.clear()

    def add_rollouts(self, sequences: Tensor, mask: Tensor | None, log_probs: Tensor, stop_tokens: Any) -> None:
        sequences_on_host, mask_on_host, log_probs_on_host = to_host([sequences, mask, log_probs])
        start = sequences.shape[1] - log_probs.shape[1]
        for row, (ids, scores) in enumerate(zip(sequences_on_host, log_probs_on_host, strict=True)):
            prompt = ids[:start] if mask is None else ids[:start][mask_on_host[row] != 0]
            stops = np.flatnonzero(np.isin(ids[start:], [] if stop_tokens is None else stop_tokens))
            length = stops[0] + 1 if len(stops) else len(scores)
            by_prompt = self._completions.setdefault(len(prompt), defaultdict(list))
            by_prompt[prompt.astype(np.int64).tobytes()].append((ids[start : start + length], scores[:length]))

    @contextlib.contextmanager
    def training_pass(self, input_ids: Tensor) -> Iterator[None]:
        """Note what else explains a gap. Anything random, such as dropout or a router's jitter, moves a generator."""
        before = _random_state(input_ids.device)
        yield
        self._is_random |= not torch.equal(before, _random_state(input_ids.device))
        if eligibility.scales_with_length(self._model):
            self._is_rescaled |= bool(read_scaling(self._model.config).regime(input_ids.shape[1]))

    def compare(self, input_ids: Tensor, mask: Tensor, log_probs: Tensor) -> None:
        """Take in a training pass, whose ``log_probs`` are those of the last columns. Its rows may be in any order."""
        if not self._completions:
            return
        for ids, is_real, scores in zip(*to_host([input_ids, mask != 0, log_probs.detach()]), strict=True):
            ids, scores = ids[is_real], np.pad(scores, (len(ids) - len(scores), 0), constant_values=np.nan)[is_real]
            # A row with tool calls holds several rollouts, each of which had all that came before it as its prompt.
            for start, by_prompt in self._completions.items():
                gaps = [
                    np.abs(scores[start : start + length] - sampled[:length])
                    for tokens, sampled in by_prompt.get(ids[:start].astype(np.int64).tobytes(), ())
                    if (length := min(len(tokens), len(ids) - start)) > 0
                    and np.array_equal(tokens[:length], ids[start : start + length])
                ]
                # Rows with equal tokens can have different images, and then the nearest is this row's own.
                gap = min(gaps, key=np.mean, default=np.empty(0))
                self._total += float(np.nansum(gap))
                self._count += int(np.count_nonzero(~np.isnan(gap)))

    def verdict(self) -> tuple[str, bool] | None:
        """A sentence on the gap since the last log and whether it shows a fault, or None if no token was compared."""
        if not self._count:
            return None
        mean, limit = self._total / self._count, self._limit()
        text = f"sampled tokens' log-probs differ by {mean:.2g} on average between generate() and the training pass"
        if mean <= limit:
            return f"{text}, which is rounding.", False
        text = f"{text}, and rounding explains at most {limit:.2f}."
        if self._has_noise or eligibility.has_dropout(self._model.modules()):
            return (
                f"{text} Dropout or NEFTune's noise is on, which may be all there is to it. Turn it off to find out.",
                False,
            )
        if self._is_random:
            cause = "The training pass draws random numbers, as for dropout or routing"
            return f"{text} {cause}, which may be all there is to it.", False
        if self._is_rescaled:
            cause = "Past the trained length, this scaling changes its frequencies as a row grows, also unpatched"
            return f"{text} {cause}, which may be all there is to it.", False
        return f"{text} The two may see different positions or inputs.", True

    def take_mean(self) -> float | None:
        """The mean absolute gap since the last call, if any token was compared. It warns of one that is too large."""
        if (verdict := self.verdict()) is None:
            return None
        mean, self._total, self._count = self._total / self._count, 0.0, 0
        if mean > self._limit():
            notices.say_once("logprob_gap", f"the {verdict[0]}")
        return mean

    def _limit(self) -> float:
        is_half = self._is_mixed_precision or any(weight.element_size() < 4 for weight in self._model.parameters())
        return (HALF_PRECISION_LIMIT if is_half else FULL_PRECISION_LIMIT) / min(self.temperature, 1.0)


class Recorder:
    """Reads the sampled tokens' log-probs in one call of `generate`, without a host sync."""

    def __init__(self, temperature: float) -> None:
        self._temperature, self._distribution = temperature, torch.empty(0)
        self.log_probs: list[Tensor] = []

    def before_sampling(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        """The first logits processor, since the training pass applies none of the others, such as top-k."""
        self._distribution = (logits / self._temperature).log_softmax(-1)
        return logits

    def after_sampling(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        """A stopping criterion that never stops."""
        self.log_probs.append(self._distribution.gather(1, input_ids[:, -1:]))
        return torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)
