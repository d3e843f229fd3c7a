"""Add YaRN to a config.json that transformers 5 has saved, as Qwen's model card says, and load it."""

import json
import tempfile
from pathlib import Path

from transformers import AutoConfig

saved = {"model_type": "qwen3", "rope_parameters": {"rope_type": "default", "rope_theta": 1_000_000.0}}
added = {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}}
with tempfile.TemporaryDirectory() as folder:
    Path(folder, "config.json").write_text(json.dumps(saved | added))
    config = AutoConfig.from_pretrained(folder)

theta = config.rope_scaling.get("rope_theta") or config.rope_theta
assert theta == 1_000_000, f"the config lost rope_theta, which is now {theta}"
assert config.rope_scaling["rope_type"] == "yarn"
