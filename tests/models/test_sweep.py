"""Every causal architecture: a packed sample scores as it does alone, and the fast paths change nothing."""

import pytest

import rope_patch
from rope_patch._models import PACK_BY_MASKS, PROVED
from tests.forward.samples import assert_same, pack, random_samples, together
from tests.models import table, trial
from tests.models.models import ARCHITECTURES, build
from tests.support.kernels import count_launches
from tests.support.stack import DEVICE, STACK

pytestmark = pytest.mark.filterwarnings("ignore")

# The fast paths that these must have.
PROMISED = {
    "qwen2_moe": ["RoPE", "varlen"], "qwen3_next": ["QK-norm", "varlen"], "qwen4_text": ["QK-norm"],
    "qwen4_moe_text": ["QK-norm"], "mixtral": ["RoPE", "varlen"], "ministral3": ["RoPE", "varlen"], "gemma2": ["RoPE"],
    "gemma3_text": ["QK-norm", "varlen"], "gemma4_text": ["QK-norm", "varlen"], "phi3": ["RoPE", "varlen"],
    "smollm3": ["RoPE", "varlen"], "olmo2": ["RoPE", "varlen"], "olmo3": ["RoPE", "varlen"],
    "granite": ["RoPE", "varlen"], "glm4": ["RoPE", "varlen"], "gpt_oss": ["RoPE"],
}  # fmt: skip
# A convolution, a recurrence with no position ids, a wrapper that builds the masks, and learned positions.
SAMPLE = {*PROMISED, "lfm2", "mamba", "gemma3", "gpt2"}
ON_OLDER_STACKS = {"mixtral", "gemma3_text", "phi3", "gpt_oss", "lfm2"}


def marks(name):
    return [pytest.mark.stacks] if name in ON_OLDER_STACKS else [] if name in SAMPLE else [pytest.mark.sweep]


@pytest.mark.parametrize("name", [pytest.param(name, marks=marks(name)) for name in ARCHITECTURES])
def test_architecture(name):
    finding = trial.run(name)
    assert not finding.wrong
    assert name not in SAMPLE or finding.packing in ("masks", "unpacked")
    if STACK == "newest":
        assert set(finding.fast_paths) >= set(PROMISED.get(name, ()))
        assert DEVICE != "cpu" or table.row_of(finding) == table.published()[name]


@pytest.mark.skipif(STACK != "newest", reason="the table is that of the newest transformers")
def test_the_table_is_whole_and_the_registry_claims_no_more():
    import transformers
    from transformers.models.auto.configuration_auto import model_type_to_module_name

    rows = table.published()
    assert sorted(rows) == ARCHITECTURES

    def folders(*kinds):
        names = [name for name, (packing, _) in rows.items() if packing in kinds]
        return {
            model_type_to_module_name(transformers.AutoConfig.for_model(name).get_text_config().model_type)
            for name in names
        }

    assert len(folders("In their row", "Unpacked")) >= 100
    assert folders("In their row") >= PACK_BY_MASKS
    assert folders("In their row", "Unpacked") >= PROVED


@pytest.mark.skipif(STACK != "newest", reason="built from the newest release's architectures")
@pytest.mark.parametrize(
    ("name", "kernel"), [("gemma4_text", "norm_rope"), ("gpt_oss", "rope"), ("glm4", "rope"), ("cohere2", "rope")]
)
def test_each_form_of_rotation_on_the_real_kernels(name, kernel, triton_backend):
    """One tensor at a time, a table of half the width, and neighbouring channels under two kinds of table."""
    model, batch = build(name).to(DEVICE), pack(random_samples(4))
    expected = together(model, batch)
    rope_patch.apply(strict=True)
    with count_launches() as launches:
        assert_same(together(model, batch), expected, trial.BOUND)
    assert launches[kernel]
