"""Finds and loads checkpoints, and holds the forward passes that take packed tokens."""
