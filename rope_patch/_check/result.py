"""What a check found, as data and as a short table."""

import textwrap
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from rope_patch._errors import RopePatchError

# Below this many nats, what rounding hides is no concern.
_NEGLIGIBLE = 0.02


class Unchecked(RopePatchError):
    """There is nothing to compare this batch with, which says nothing against it."""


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
    """How far one way of running a batch is from its samples alone."""

    samples_off: int = 0
    # In nats.
    largest: float = 0.0
    worst: Place | None = None
    # How much of the bound the worst sample takes. Above 1, it is off.
    share_of_bound: float = 0.0
    # Why there are no scores.
    failure: str | None = None

    @property
    def ok(self) -> bool:
        return not self.samples_off and self.failure is None


@dataclass(frozen=True)
class Finding:
    text: str
    # Its folders under patches/, with spaces between them.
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
    # Wrong whether patched or not.
    faults: tuple[Finding, ...] = ()
    # The known causes of stock's errors.
    causes: tuple[Finding, ...] = ()
    # Repairs of the data or the model, which stock's scores have had the benefit of.
    mended_earlier: tuple[Finding, ...] = ()
    notes: tuple[Finding, ...] = ()
    # The relative error of the patched run's gradients, if they were compared.
    gradient_error: float | None = None
    # Where its loss or gradients are off by more than rounding.
    mismatches: tuple[Finding, ...] = ()

    @property
    def ok(self) -> bool:
        return self.patched.ok and not self.faults and not self.mismatches

    @property
    def stock_ok(self) -> bool:
        return self.stock.ok and not self.faults and not self.mended_earlier

    def to_dict(self) -> dict[str, Any]:
        plain = {key: list(value) if isinstance(value, tuple) else value for key, value in asdict(self).items()}
        return {"ok": self.ok, "stock_ok": self.stock_ok, **plain}

    def __repr__(self) -> str:
        now, without = ("right" if ok else "WRONG" for ok in (self.ok, self.stock_ok))
        headline = f"rope_patch.check: this run is {now}. Without the plugin it would be {without}."
        leading = [_wrapped(str(finding)) for finding in (*self.faults, *self.mismatches)]
        table = [
            f"  {self.model} in {self.dtype}; batches {self.batches}, samples {self.samples}, tokens {self.tokens:,}",
            f"  {'':<9}{'samples off':<14}{'largest error':<16}at",
            self._row("patched", self.patched),
            self._row("stock", self.stock),
        ]
        # A table without a sample that is off would seem to contradict a fault that the samples have alone too.
        table = table[:1] if leading and self.patched.ok and self.stock.ok else table
        return "\n".join([headline, *leading, *table, *(_wrapped(str(sentence)) for sentence in self._sentences())])

    def _row(self, label: str, errors: Errors) -> str:
        if (worst := errors.worst) is None or errors.failure:
            return f"  {label:<9}{'fails' if errors.failure else 'not compared'}"
        place = f"batch {worst.batch}, sample {worst.sample}: row {worst.row}, column {worst.column}"
        place += "" if worst.token is None else f", token {worst.token}"
        return f"  {label:<9}{f'{errors.samples_off} of {self.samples}':<14}{f'{errors.largest:.2g} nats':<16}{place}"

    def _sentences(self) -> list[str | Finding]:
        said: list[str | Finding] = []
        for subject, errors in (("As it runs now", self.patched), ("Without the plugin", self.stock)):
            if errors.failure:
                said.append(f"{subject}, a batch fails: {errors.failure}")
            elif errors.samples_off:
                off = f"{errors.samples_off} of {self.samples} samples are off by up to {errors.largest:.2g} nats"
                said.append(f"{subject}, {off}.")
        lead = "Repaired, though stock's scores show no error above rounding" if self.stock.ok else "Cause"
        said += [f"{lead}: {cause}" for cause in self.causes]
        said += [f"Repaired earlier, also for stock's scores above: {each}" for each in self.mended_earlier]
        if self.gradient_error is not None and not self.mismatches:
            said.append(f"The loss and the gradients agree; the gradients differ by {self.gradient_error:.2%}.")
        if self.token_bound > _NEGLIGIBLE:
            said.append(
                f"Rounding could hide a fault of up to {self.token_bound:.2g} nats at one token, or "
                f"{self.mean_bound:.2g} at every token."
                + ("" if self.dtype == "float32" else " A check in float32 sees far smaller ones.")
            )
        return [*said, *self.notes]


def combined(results: Sequence[Result]) -> Result:
    """One result for several batches, which are numbered in this order."""

    def every(name: str) -> list[Any]:
        return [getattr(each, name) for each in results]

    fields: dict[str, Any] = {name: _worst_of(every(name)) for name in ("patched", "stock")}
    fields |= {name: sum(every(name)) for name in ("batches", "samples", "tokens")}
    fields |= {name: max(every(name)) for name in ("token_bound", "mean_bound")}
    fields["gradient_error"] = max((error for error in every("gradient_error") if error is not None), default=None)
    for name in ("faults", "causes", "mended_earlier", "notes", "mismatches"):
        fields[name] = tuple(dict.fromkeys(finding for each in every(name) for finding in each))
    return replace(results[0], **fields)


def _worst_of(batches: list[Errors]) -> Errors:
    number, worst = max(enumerate(batches), key=lambda pair: (pair[1].samples_off > 0, pair[1].largest))
    return Errors(
        sum(each.samples_off for each in batches),
        worst.largest,
        worst.worst and replace(worst.worst, batch=number),
        max(each.share_of_bound for each in batches),
        next((each.failure for each in batches if each.failure), None),
    )


def _wrapped(text: str) -> str:
    return textwrap.fill(text, 120, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False)
