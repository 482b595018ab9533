"""Tensor parallelism: the serving process plans, and its child processes compute."""
