import pytest

from rope_patch._generation import cuda_graph, preallocated_cache, shared_prefill
from tests.generation import graph_stand_in
from tests.support.stack import DEVICE


@pytest.fixture
def graphs(monkeypatch):
    """Real CUDA graphs on a GPU, and the stand-in without one. Counts the captures and the replays."""
    if DEVICE == "cpu":
        graph_stand_in.install(monkeypatch)
    counts, capture = {"captures": 0, "replays": 0}, cuda_graph.capture

    def counting_capture(*args):
        replay = capture(*args)
        counts["captures"] += 1

        def counting_replay():
            counts["replays"] += 1
            return replay()

        return counting_replay

    monkeypatch.setattr(cuda_graph, "capture", counting_capture)
    return counts


@pytest.fixture
def small_steps(monkeypatch):
    """The cache grows every eight tokens or so."""
    monkeypatch.setattr(preallocated_cache, "MOST_TOKENS", 6)
    monkeypatch.setattr(preallocated_cache, "MULTIPLE", 4)


@pytest.fixture
def free_second_pass(monkeypatch):
    """Prefixes are shared even in models too small for it to pay."""
    monkeypatch.setattr(shared_prefill, "SECOND_PASS_COST", {"cpu": 0, "accelerator": 0})
