"""The public functions. They validate their arguments, and the patch engine does the work."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from numbers import Real
from typing import Literal, TypeVar

import torch

from rope_patch._errors import RopePatchError
from rope_patch._forward import context, support
from rope_patch._integrations import all_patches, unsloth
from rope_patch._integrations.transformers import architectures
from rope_patch._kernels import availability
from rope_patch._models import FAMILIES, FOUND, PROVED, all_families, known_names, register
from rope_patch._patching import Patch
from rope_patch._patching.engine import Settings, engine
from rope_patch._reporting import coverage, notices, optimisations, versions
from rope_patch._reporting.report import Report
from rope_patch._rotary import embedding
from rope_patch._rotary.scaling import check_length

_Module = TypeVar("_Module", bound=torch.nn.Module)


def apply(
    model: torch.nn.Module | None = None,
    *,
    max_seq_length: int | None = None,
    scaling: Literal["yarn"] | None = None,
    families: Iterable[str] | None = None,
    skip: Iterable[str] | None = None,
    strict: bool | None = None,
    merge_budget: float | None = None,
) -> Report:
    """Patch every supported library, now or when it is imported, and return the report.

    Calling it again is harmless. An argument that is left out keeps its earlier value until `revert`.

    Args:
        model: An already loaded model, to prepare and report on now. It is patched even if it is not passed.
        max_seq_length: The longest sequence that will be used, from 1 to 16,777,216.
        scaling: ``"yarn"`` extends `model` to `max_seq_length`, in its config too. `revert` does not undo that.
        families: Patch only these model families.
        skip: Names of patches to leave out.
        strict: Raise `RopePatchError` instead of warning when a patch cannot be installed.
        merge_budget: How much activation memory merged GRPO and RLOO micro-batches may take, as a multiple of the
            largest unpatched micro-batch. The default is 1, and 0 turns merging off.
    """
    if model is not None and not isinstance(model, torch.nn.Module):
        raise RopePatchError(f"model must be a loaded torch.nn.Module, not {type(model).__name__}.")
    if max_seq_length is not None:
        check_length(max_seq_length)
    if scaling is not None:
        if scaling != "yarn":
            raise RopePatchError(f'scaling must be "yarn", not {scaling!r}. Set other types in the model\'s config.')
        if model is None or (max_seq_length or engine.settings.max_seq_length) is None:
            raise RopePatchError('scaling= needs a model and a length: apply(model, max_seq_length=N, scaling="yarn").')
    if merge_budget is not None and not (isinstance(merge_budget, Real) and merge_budget >= 0):
        raise RopePatchError(
            f"merge_budget must be a number from 0 up, such as 2 for twice the memory, not {merge_budget!r}."
        )
    availability.requested()
    earlier = engine.settings
    settings = Settings(
        families=earlier.families if families is None else known_names("family", families, PROVED.union(FAMILIES)),
        skip=earlier.skip if skip is None else known_names("patch", skip, {patch.name for patch in _patches()}),
        strict=earlier.strict if strict is None else strict,
        max_seq_length=earlier.max_seq_length if max_seq_length is None else int(max_seq_length),
        merge_budget=earlier.merge_budget if merge_budget is None else float(merge_budget),
    )
    versions.say_if_unsupported("torch")
    try:
        engine.apply(_patches, settings)
    except RopePatchError:
        revert()
        raise
    if model is not None:
        architectures.register_all(model)
        unsloth.correct_scaling(model, yarn=scaling is not None)
        embedding.prepare(model, yarn=scaling is not None)
        unsloth.prepare(model)
        coverage.report_on(model)
    return status()


def _patches() -> list[Patch]:
    return all_patches(all_families())


def revert() -> None:
    """Undo every patch, also for models that are already built."""
    engine.revert()
    FOUND.clear()
    coverage.forget()
    notices.reset()
    optimisations.reset()


def status() -> Report:
    """Report what is covered for the model, what was repaired, which optimisations ran, and what is patched."""
    return Report(
        engine.applied,
        availability.describe(),
        engine.entries(),
        notices.repair_counts(),
        coverage.reported(),
        optimisations.summary(),
    )


def each_token_once() -> AbstractContextManager[None]:
    """Within this block, a prefix that rows share is computed once, and padding is not computed.

    Use it in a custom training loop; TRL's trainers do not need it. Hidden states at padded positions are zeros, and
    no cache is returned.
    """
    if not engine.applied:
        raise RopePatchError("each_token_once() needs the patches to be active. Call rope_patch.apply() first.")
    return _saving_tokens()


@contextmanager
def _saving_tokens() -> Iterator[None]:
    with context.updated(savings=context.BOTH_SAVINGS):
        yield
    optimisations.announce()


def register_module(cls: type[_Module]) -> type[_Module]:
    """Declare that a module class of your own treats each token independently, so that tokens may be rearranged.

    Its forward must not mix tokens, read their row or column, or keep its inputs for a loss. The declaration also
    covers the torch.nn layers that it holds. `check` tests it on a batch. Returns the class, so it can be a decorator.
    """
    if not (isinstance(cls, type) and issubclass(cls, torch.nn.Module)):
        raise RopePatchError(f"register_module takes a subclass of torch.nn.Module, not {cls!r:.60}. Pass its class.")
    support.declared[cls] = cls.forward
    return cls


def register_family(name: str, *, like: str, prefix: str, module: str | None = None) -> None:
    """Register a model family whose modeling code has the same structure as a built-in family's.

    Each patch is first checked against the family's code, and is skipped if it would change the results.

    Args:
        name: The family's name in `families=` and in the report.
        like: The built-in family that it resembles.
        prefix: What its class names start with, as ``"Qwen3"`` in ``Qwen3Attention``.
        module: The module that defines them; by default ``transformers.models.<name>.modeling_<name>``.
    """
    register(name, like, prefix, module)
    if engine.applied:
        apply()
