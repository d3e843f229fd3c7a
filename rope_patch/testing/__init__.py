"""Tiny random models with real processors, for trying a training script offline in seconds."""

from rope_patch.testing._models import tiny_model
from rope_patch.testing._processors import tiny_image, tiny_processor

__all__ = ["tiny_image", "tiny_model", "tiny_processor"]
