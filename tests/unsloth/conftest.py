import importlib.util

if importlib.util.find_spec("unsloth") is None:
    collect_ignore_glob = ["test_*.py"]


def pytest_collection_modifyitems(items):
    # Generating a vision model's code can replace classes that FastLanguageModel needs, for the rest of the process.
    items.sort(key=lambda item: item.path.name in ("test_generated_code.py", "test_vision_grpo.py"))
