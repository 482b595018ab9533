"""Transforms of a loaded model. Each has an off switch and must pass the self-check."""
