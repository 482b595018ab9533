"""What the kernels and the code that lays out their weights agree on."""

GROUP = 64
"""The integer weights that share one scale. `cpu/linear.h` has the same number."""
