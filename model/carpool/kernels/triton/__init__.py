"""GPU kernels in Triton. In each, the order of a row's sums depends on that row alone."""
