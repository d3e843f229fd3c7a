"""A reward model on a dataset with images."""

import logging.handlers
import tempfile

from datasets import Dataset
from transformers import AutoModelForSequenceClassification
from trl import RewardConfig, RewardTrainer

from rope_patch.testing import tiny_image, tiny_model, tiny_processor

said = logging.handlers.BufferingHandler(100)
logging.getLogger().addHandler(said)
RewardTrainer(
    model=AutoModelForSequenceClassification.from_config(tiny_model("qwen3", num_labels=1).config),
    processing_class=tiny_processor("qwen3"),
    args=RewardConfig(tempfile.mkdtemp(), use_cpu=True, bf16=False, report_to=[]),
    train_dataset=Dataset.from_list(
        [{"chosen": "A cat.", "rejected": "A dog.", "image": tiny_image("qwen3_vl", 1, 1)}]
    ),
)
logging.getLogger().removeHandler(said)
assert any("images" in record.getMessage() for record in said.buffer), "nothing says that the images are left out"
