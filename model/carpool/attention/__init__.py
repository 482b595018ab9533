"""Paged attention: one interface, its back ends, and the KV cache."""
