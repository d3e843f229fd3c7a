"""Reads a call's ids, mask, positions and grids into one frozen `Batch`, and computes with it on the host."""
