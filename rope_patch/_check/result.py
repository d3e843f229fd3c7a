"""What a check found, as data and as a short table."""

import textwrap
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from rope_patch._errors import RopePatchError

# Below this many nats, what rounding hides is no concern.
_NEGLIGIBLE = 0.02


class Unchecked(RopePatchError):
    """The comparison cannot be made. This does not mean that the run is wrong."""


def describe_error(error: Exception) -> str:
    text = " ".join(str(error).split())[:400]
    return text if isinstance(error, Unchecked) else f"{type(error).__name__}: {text}"


@dataclass(frozen=True)
class Place:
    batch: int
    sample: int
    row: int
    # The token that was predicted, and its id if the batch has ids.
    column: int
    token: int | None


@dataclass(frozen=True)
class Errors:
    """How far the patched or the unpatched log-probs of a batch are from those of its samples alone."""

    samples_off: int = 0
    # In nats.
    largest: float = 0.0
    worst: Place | None = None
    # The worst sample's error, relative to the tolerance for rounding. Above 1, the sample is wrong.
    share_of_bound: float = 0.0
    # The error that the model raised, if any.
    failure: str | None = None

    @property
    def ok(self) -> bool:
        return not self.samples_off and self.failure is None


@dataclass(frozen=True)
class Finding:
    text: str
    # The folders under patches/ that describe it, separated by spaces.
    pages: str = ""

    def __str__(self) -> str:
        links = " and ".join(f"patches/{page}" for page in self.pages.split())
        return f"{self.text} See {links}." if links else self.text


@dataclass(frozen=True, repr=False)
class Result:
    model: str
    dtype: str
    patched: Errors
    stock: Errors
    batches: int = 1
    samples: int = 0
    tokens: int = 0
    # The error that rounding could hide, in nats: at one token, and at every token of a sample.
    token_bound: float = 0.0
    mean_bound: float = 0.0
    # What is wrong both patched and unpatched.
    faults: tuple[Finding, ...] = ()
    # The known causes of the unpatched errors.
    causes: tuple[Finding, ...] = ()
    # Earlier fixes to the data or the model. They cannot be suspended, so the unpatched pass had them too.
    mended_earlier: tuple[Finding, ...] = ()
    notes: tuple[Finding, ...] = ()
    # The relative error of the patched run's gradients, if they were compared.
    gradient_error: float | None = None
    # How its loss, gradients or predictions differ by more than rounding explains.
    mismatches: tuple[Finding, ...] = ()

    @property
    def ok(self) -> bool:
        return self.patched.ok and not self.faults and not self.mismatches

    @property
    def stock_ok(self) -> bool:
        return self.stock.ok and not self.faults and not self.mended_earlier

    def to_dict(self) -> dict[str, Any]:
        plain = {key: list(value) if isinstance(value, tuple) else value for key, value in asdict(self).items()}
        return {"ok": self.ok, "stock_ok": self.stock_ok if self.batches else None, **plain}

    def __repr__(self) -> str:
        now, without = ("right" if ok else "WRONG" for ok in (self.ok, self.stock_ok))
        headline = f"rope_patch.check: this run is {now}."
        leading = [_wrapped(str(finding)) for finding in (*self.faults, *self.mismatches)]
        if not self.batches:  # Only the trainer's step was compared, which says nothing of the unpatched run.
            return "\n".join([headline, *leading, *(_wrapped(str(note)) for note in self.notes)])
        headline += f" Without the plugin it would be {without}."
        counts = f"batches: {self.batches}, samples: {self.samples}, tokens: {self.tokens:,}"
        table = [
            f"  {self.model} in {self.dtype}; {counts}",
            "  Each sample's log-probs in the batch were compared with those that it gets alone.",
            f"  {'':<11}{'wrong samples':<16}{'largest error':<16}where",
            self._row("patched", self.patched),
            self._row("unpatched", self.stock),
        ]
        # A table with no wrong sample would seem to contradict a fault that was found in another way.
        table = table[:1] if leading and self.patched.ok and self.stock.ok else table
        return "\n".join([headline, *leading, *table, *(_wrapped(str(sentence)) for sentence in self._sentences())])

    def _row(self, label: str, errors: Errors) -> str:
        if (worst := errors.worst) is None or errors.failure:
            return f"  {label:<11}{'fails' if errors.failure else 'not compared'}"
        place = f"batch {worst.batch}, sample {worst.sample}: row {worst.row}, column {worst.column}"
        place += "" if worst.token is None else f", token {worst.token}"
        return f"  {label:<11}{f'{errors.samples_off} of {self.samples}':<16}{f'{errors.largest:.2g} nats':<16}{place}"

    def _sentences(self) -> list[str | Finding]:
        sentences: list[str | Finding] = []
        for subject, errors in (("As it runs now", self.patched), ("Without the plugin", self.stock)):
            if errors.failure:
                sentences.append(f"{subject}, a batch fails: {errors.failure}")
            elif errors.samples_off:
                off = f"{errors.samples_off} of {self.samples} samples are off by up to {errors.largest:.2g} nats"
                sentences.append(f"{subject}, {off}.")
        lead = "Fixed, though the unpatched error was too small to see" if self.stock.ok else "Cause"
        sentences += [f"{lead}: {cause}" for cause in self.causes]
        sentences += [
            f"Fixed before the check, so the unpatched row does not show it: {fix}" for fix in self.mended_earlier
        ]
        if self.gradient_error is not None and not self.mismatches:
            sentences.append(
                f"The model's loss and gradients are right too (gradient error: {self.gradient_error:.2%})."
            )
        if self.token_bound > _NEGLIGIBLE:
            sentences.append(
                f"Rounding could hide a fault of up to {self.token_bound:.2g} nats at one token, or "
                f"{self.mean_bound:.2g} nats at every token."
                + ("" if self.dtype == "float32" else " A check in float32 sees far smaller ones.")
            )
        return [*sentences, *self.notes]


def combined(results: Sequence[Result]) -> Result:
    """One result for several batches, which are numbered in this order."""

    def every(name: str) -> list[Any]:
        return [getattr(result, name) for result in results]

    fields: dict[str, Any] = {name: _worst_of(every(name)) for name in ("patched", "stock")}
    fields |= {name: sum(every(name)) for name in ("batches", "samples", "tokens")}
    fields |= {name: max(every(name)) for name in ("token_bound", "mean_bound")}
    fields["gradient_error"] = max((error for error in every("gradient_error") if error is not None), default=None)
    for name in ("faults", "causes", "mended_earlier", "notes", "mismatches"):
        fields[name] = tuple(dict.fromkeys(finding for findings in every(name) for finding in findings))
    return replace(results[0], **fields)


def _worst_of(batches: list[Errors]) -> Errors:
    number, worst = max(enumerate(batches), key=lambda pair: (pair[1].samples_off > 0, pair[1].largest))
    return Errors(
        sum(batch.samples_off for batch in batches),
        worst.largest,
        worst.worst and replace(worst.worst, batch=number),
        max(batch.share_of_bound for batch in batches),
        next((batch.failure for batch in batches if batch.failure), None),
    )


def _wrapped(text: str) -> str:
    return textwrap.fill(text, 120, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False)
