"""Speed and memory on a GPU, beside the peers. Run a part with `python -m benchmarks.<name>`."""
