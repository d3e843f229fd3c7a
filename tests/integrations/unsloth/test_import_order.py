"""Unsloth fixes transformers as it does alone, though the plugin came first."""

from tests.integrations.unsloth import session
from tests.support import process

# Unsloth has to be imported first.
from transformers import ChameleonConfig, LlamaConfig  # isort: skip


def rescaled(config_class):
    config = config_class(rope_theta=123_456.0)
    config.rope_scaling = {"rope_type": "linear", "factor": 2.0}
    return config.rope_scaling


def test_unsloth_still_finds_the_faults_that_it_probes_for():
    done = process.script(f"""
        import rope_patch
        rope_patch.apply(strict=True)
        import {session.__name__}
        from {__name__} import ChameleonConfig, LlamaConfig, rescaled
        uncovered = rescaled(ChameleonConfig)
        rope_patch.revert()
        print([uncovered, rescaled(LlamaConfig)])
    """)
    assert done.stdout.splitlines()[-1] == str([rescaled(ChameleonConfig), rescaled(LlamaConfig)])
    assert "config_keys" not in done.stderr
