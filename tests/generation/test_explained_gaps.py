"""GRPO is as on-policy as it is unpatched, and `check=True` does not stop it for a gap that is no fault."""

import datasets
import pytest

import rope_patch
from rope_patch.testing import tiny_processor
from tests.generation.rollouts import needs_recent_loop
from tests.integrations.trl import runs
from tests.support.small_models import DYNAMIC, LONGROPE, OPT, small_model

pytestmark = [needs_recent_loop, pytest.mark.filterwarnings("ignore")]


def checked_gap(model, folder, **generation_kwargs):
    dataset = datasets.Dataset.from_list([{"prompt": "abcdefghijklmn"}, {"prompt": "a long question " * 2}] * 2)
    options = {"per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 6, "max_steps": 1}
    options |= {"steps_per_generation": 2, "generation_kwargs": generation_kwargs}
    arguments = {"callbacks": [rope_patch.RopePatchCallback(check=True)]}
    trainer = runs.trainer_for("GRPO", model, tiny_processor("llama", "left"), dataset, folder, arguments, **options)
    trainer.train()
    return trainer.state.log_history[0]["rope_patch/logprob_gap"]


def test_rollouts_that_may_pass_the_longrope_switch_are_scored_as_they_were_sampled(tmp_path, caplog):
    model = small_model("llama", rope_parameters=LONGROPE, max_position_embeddings=64)
    # These rows end at once, so the short ones stay below the switch that their limit would let them pass.
    assert checked_gap(model, tmp_path, sequence_bias=[[[258], 99.0]]) < 1e-4
    assert "To stay on-policy" in caplog.text and "compared no batch" in caplog.text


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("opt", OPT, "random numbers"),
        ("mixtral", {"num_local_experts": 4, "router_jitter_noise": 0.3}, "random numbers"),
        ("llama", {"rope_parameters": DYNAMIC, "max_position_embeddings": 16}, "Past the trained length"),
    ],
)
def test_a_gap_with_another_cause_does_not_stop_the_run(name, options, cause, tmp_path, caplog):
    assert checked_gap(small_model(name, **options), tmp_path) > 0.01
    assert cause in caplog.text and "different positions" not in caplog.text
