"""Puts the kernels under each family's attention, without copying any of upstream's `forward`."""
