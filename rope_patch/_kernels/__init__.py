"""Triton kernels and their launchers. They know nothing of models and trust their inputs."""
