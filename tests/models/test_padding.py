"""Every causal architecture: left padding in a trainer, and a cache whose prefill ended in padding."""

import pytest
import torch

import rope_patch
from rope_patch._forward import context
from tests.models.models import ARCHITECTURES, build

pytestmark = pytest.mark.filterwarnings("ignore")

SAMPLE = {"gpt2", "bart", "roberta", "lfm2", "mamba", "nemotron_h"}
# Their results change with any padding, or with the ties of a top-k over the row's width.
DEPEND_ON_WIDTH = {"prophetnet", "deepseek_v32"}
IDS = torch.tensor([[0, 0, 0, 0, 0, 5, 6, 7, 8, 9, 10], list(range(12, 23))])
MASK = (IDS != 0).long()


def distance(found, expected):
    return float((found - expected).abs().max() / expected.abs().max())


@torch.no_grad()
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in SAMPLE else [pytest.mark.sweep]) for name in ARCHITECTURES]
)
def test_architecture(name):
    try:
        model = build(name)
    except Exception as error:
        pytest.skip(f"it cannot be built at this size: {type(error).__name__}")
    padding = getattr(model.config.get_text_config(), "pad_token_id", None)
    ids = IDS.masked_fill(MASK == 0, padding if padding in range(5) else 0)
    expected = model(input_ids=ids[:1, 5:], use_cache=False).logits[0]
    has_state = "LinearAttention" in str([type(layer) for layer in getattr(prefill(model, ids)[1], "layers", ())])
    rope_patch.apply(strict=True)
    with context.updated(trainer_model=model):
        found = model(input_ids=ids, attention_mask=MASK, use_cache=False).logits[0, 5:]
    assert name in DEPEND_ON_WIDTH or distance(found, expected) < 2e-3
    if has_state:
        step = {"input_ids": ids[:, -1:], "attention_mask": torch.nn.functional.pad(MASK, (0, 1), value=1)}
        model(**step, **dict([prefill(model, ids)]))
        right_padded = prefill(model, ids.flip(1), MASK.flip(1))
        with pytest.raises(rope_patch.RopePatchError, match="does not match its tokens"):
            model(**step, **dict([right_padded]))


def prefill(model, ids, mask=MASK):
    """The cache's name and the cache."""
    try:
        output = model(input_ids=ids, attention_mask=mask, use_cache=True)
    except (IndexError, RuntimeError) as error:  # Some tiny configs cannot fill a cache.
        assert not isinstance(error, rope_patch.RopePatchError)
        return None, None
    return next(((name, value) for name, value in output.items() if "cache" in name or "past" in name), (None, None))
