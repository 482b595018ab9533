"""Tensor parallelism with DeepSpeed. The serving process schedules, and its ranks compute."""
