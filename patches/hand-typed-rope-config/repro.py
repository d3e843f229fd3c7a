"""Add YaRN by hand at the top of a vision model's config.json."""

import json
import tempfile
from pathlib import Path

from transformers import AutoConfig

saved = {"model_type": "qwen3_vl", "text_config": {"rope_theta": 5e6, "rope_scaling": {"rope_type": "default"}}}
added = {"rope_scaling": {"type": "YaRN", "factor": "4.0", "original_max_position_embeddings": 32000}}
with tempfile.TemporaryDirectory() as folder:
    Path(folder, "config.json").write_text(json.dumps(saved | added))
    scaling = AutoConfig.from_pretrained(folder).text_config.rope_scaling

assert (scaling["rope_type"], scaling.get("factor")) == ("yarn", 4.0), f"the scaling was dropped: {scaling}"
