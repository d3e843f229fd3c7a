import runpy

from tests.support.catalogue import ROOT


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"]


def test_the_custom_loop_crashes_on_an_even_split_and_gets_the_whole_gradient_with_the_helper(capsys):
    assert example("custom_loop")() < 1e-5
    printed = capsys.readouterr().out
    assert "no error" not in printed
    assert "RopePatchError" in printed


def test_the_demo_shows_stock_s_error_and_then_learns(capsys):
    rewards = example("demo_vision_grpo")()
    assert "shape mismatch" in capsys.readouterr().out
    assert sum(rewards[-5:]) > 2 * sum(rewards[:5])
