"""Triton kernels and their launchers. They do not validate their inputs; `rope_patch.ops` does that.

In argument names, the suffixes _b, _s, _h and _d are the strides of the batch, sequence, head and channel axes, and
"table" is cos and sin. PAIRS means that the rotary channels are interleaved pairs instead of two halves.
"""
