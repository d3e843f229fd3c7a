"""Ask for YaRN and then for another theta, as was usual on transformers 4."""

import tempfile

from transformers import AutoConfig

yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}
with tempfile.TemporaryDirectory() as folder:
    AutoConfig.for_model("qwen3", rope_theta=1e6).save_pretrained(folder)
    scaled, edited = AutoConfig.from_pretrained(folder, rope_scaling=yarn), AutoConfig.from_pretrained(folder)
edited.rope_theta = 5e6

thetas = [config.rope_parameters.get("rope_theta") for config in (scaled, edited)]
assert thetas == [1e6, 5e6], f"the settings were lost: the thetas are {thetas}"
