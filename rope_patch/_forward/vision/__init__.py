"""The forward pass of vision models: M-RoPE positions, input checks and repeated images."""
