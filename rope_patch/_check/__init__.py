"""Tests a user's own model, batches and trainer.

`batch` checks one batch: `scores` compares its log-probs with those of each sample alone, and `gradients` its loss
and gradients with those of an unpatched run. `trainer_step` compares a trainer's own loss with and without the
optimisations. `watch` runs all of this on the first batches of a training run.
"""

from rope_patch._check.batch import check

__all__ = ["check"]
