"""Makes each family's attention use the RoPE kernels, without copying any upstream `forward`."""
