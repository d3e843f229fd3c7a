"""One prompt, padded to a fixed length on the right."""

import logging.handlers

from rope_patch.testing import tiny_model, tiny_processor

inputs = tiny_processor("qwen3", "right")("abc", padding="max_length", max_length=8, return_tensors="pt")
loggers = [logging.getLogger("transformers"), logging.getLogger("rope_patch")]
heard = logging.handlers.BufferingHandler(100)
for logger in loggers:
    logger.addHandler(heard)
tiny_model("qwen3").generate(inputs.input_ids, attention_mask=inputs.attention_mask, max_new_tokens=1)
for logger in loggers:
    logger.removeHandler(heard)

assert any("padding_side" in record.getMessage() for record in heard.buffer), "nothing was said of the padding"
