"""Small batches of text, in the layouts that collators make."""

import torch

from rope_patch.testing._processors import PAD
from tests.forward.vision.reference import padded
from tests.support.stack import DEVICE


def texts(lengths):
    return [[(37 * row + 11 * column + 5) % 250 for column in range(length)] for row, length in enumerate(lengths)]


def in_rows(*lengths, side="right"):
    rows = texts(lengths)
    return {"input_ids": padded(rows, side, PAD), "attention_mask": padded([[1] * len(row) for row in rows], side)}


def packed(*lengths):
    """With the mask of ones under which unpatched code lets the samples see each other."""
    ids = torch.tensor([[token for row in texts(lengths) for token in row]], device=DEVICE)
    positions = torch.cat([torch.arange(length, device=DEVICE) for length in lengths])[None]
    return {"input_ids": ids, "position_ids": positions, "attention_mask": torch.ones_like(ids)}


def words(value):
    return " ".join(str(value).split())
